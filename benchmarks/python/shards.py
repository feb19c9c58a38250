"""Measures what `Shards` costs a step and in memory, and how fast it recovers from a death.

python benchmarks/python/shards.py [--millions 100] [--batch 256] [--every 10] [--steps 10]
                                   [--no-recovery] [--folder DIR]

Four ranks train a stack of linear layers with FSDP2 and AdamW. Steps of `Shards` take turns with
plain steps of the same model. Then a rank is killed, and the time until the others begin their next
step is compared with that of four new processes, which load a checkpoint from the page cache.
"""

import argparse
import math
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import multiworld as mw
from multiworld.training import Shards

RANKS, LAYERS = 4, 24
MIB = 2**20


def build(mesh: DeviceMesh, width: int, is_first: bool) -> dict[str, Any]:
    """Holds no more than this rank's shards, and initializes them only if nothing is loaded."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for parameter in model.parameters() if is_first else ():
        shard = parameter.detach()
        assert isinstance(shard, DTensor)
        shard.to_local().normal_(std=width**-0.5)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-5)}


def train(state: Any, samples: torch.Tensor) -> None:
    state["optimizer"].zero_grad()
    state["model"](samples).square().mean().backward()
    state["optimizer"].step()


def snapshot_bytes() -> int:
    """Returns the snapshots' resident bytes. No other mapping here asks for huge pages."""
    total = resident = 0
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if line.startswith("Rss:"):
            resident = int(line.split()[1]) * 1024
        elif line.startswith("VmFlags:") and " hg" in line:
            total += resident
    return total


def measure_steps(world: mw.World, shards: Shards, arguments: argparse.Namespace) -> None:
    batch, every = torch.randn(arguments.batch, arguments.width), arguments.every
    own = batch.chunk(RANKS)[world.rank]
    first = 3 * every  # The first timed step. By then both snapshots have their memory.
    mirrored, plain, began = [], [], time.perf_counter()
    for step in shards.steps():
        with shards.attempt():
            if step in (0, first - 1) or step >= first:
                train(shards.state, batch[shards.share(len(batch))])
        if step % every == 0:
            shards._progress.mirrors.finish()  # Otherwise mirroring slows the plain step.
        if step >= first:
            mirrored.append(time.perf_counter() - began)
            if step % 2:
                began = time.perf_counter()
                train(shards.state, own)
                world.all_reduce(torch.zeros(1))
                plain.append(time.perf_counter() - began)
        if len(mirrored) == arguments.steps:
            break
        began = time.perf_counter()
    if world.rank == 0:
        size = 12 * sum(each.numel() for each in shards.state["model"].parameters()) / RANKS
        usual, held = statistics.mean(plain), snapshot_bytes()
        print(f"A rank's shards: {size / MIB:.0f} MiB. Its snapshots: {held / size:.2f} times that")
        print(f"A plain step: {usual:.3f} s ({min(plain):.3f} to {max(plain):.3f})")
        print(f"A step with a snapshot: {statistics.mean(mirrored[::every]) / usual - 1:+.1%}")
        print(
            f"All steps at every={every}: {statistics.mean(mirrored) / usual - 1:+.1%}", flush=True
        )


def run_rank(rank: int, arguments: argparse.Namespace, folder: Path, times: Any) -> None:
    world = mw.create_world("shards", rank, RANKS, f"file://{folder}/store")
    shards = Shards(
        world, lambda mesh: build(mesh, arguments.width, world.epoch == 0), every=arguments.every
    )
    measure_steps(world, shards, arguments)
    if not arguments.recovery:
        return
    mw.checkpoint.save(dict(shards.state), world, checkpoint_id=folder / "checkpoint")
    for _ in shards.steps():
        if world.epoch > 0:
            times[rank] = time.monotonic()
            return
        with shards.attempt():
            shards._progress.mirrors.finish()
            if rank == 0:
                times[rank] = time.monotonic()
                os.kill(os.getpid(), signal.SIGKILL)


def restart_rank(rank: int, width: int, folder: Path) -> None:
    """Does the least that a restart must do. Prints when its imports and its load were done."""
    imported = time.monotonic()
    with mw.create_world("restart", rank, RANKS, f"file://{folder}/store") as world:
        state = build(world.mesh("cpu"), width, is_first=False)
        for parameter in state["model"].parameters():
            moments = {key: torch.empty_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state["optimizer"].state[parameter] = {"step": torch.tensor(0.0), **moments}
        mw.checkpoint.load(state, world, checkpoint_id=folder / "checkpoint")
        print(imported, time.monotonic())


def measure_restart(arguments: argparse.Namespace, folder: Path) -> tuple[float, float]:
    """Returns the seconds of a restart, and those of them that follow the imports."""
    began = time.monotonic()
    command = [sys.executable, __file__, f"--millions={arguments.millions}", f"--folder={folder}"]
    processes = [
        subprocess.Popen([*command, f"--restart={rank}"], stdout=subprocess.PIPE)
        for rank in range(RANKS)
    ]
    times = [list(map(float, each.communicate()[0].split())) for each in processes]
    imported, loaded = map(max, zip(*times, strict=True))
    return loaded - began, loaded - imported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", type=float, default=100, help="of parameters")
    parser.add_argument("--batch", type=int, default=256, help="the samples of all ranks")
    parser.add_argument("--every", type=int, default=10)
    parser.add_argument("--steps", type=int, default=10, help="a multiple of --every, at least 2")
    parser.add_argument("--recovery", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--folder", type=Path, help="where to make a temporary folder")
    parser.add_argument("--restart", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < 2 or arguments.steps % arguments.every:
        parser.error("--steps must be a multiple of --every, and at least 2")
    arguments.width = round(math.sqrt(arguments.millions * 1e6 / LAYERS))
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    if arguments.restart is not None:
        restart_rank(arguments.restart, arguments.width, arguments.folder)
        return
    context = multiprocessing.get_context("fork")
    times = context.RawArray("d", RANKS)  # When rank 0 died, and when each other rank went on.
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        ranks = [
            context.Process(target=run_rank, args=(rank, arguments, Path(folder), times))
            for rank in range(RANKS)
        ]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        if any(each.exitcode for each in ranks[1:]):
            sys.exit("a rank has failed")
        if arguments.recovery:
            recovery = max(times[1:]) - times[0]
            restart, loading = measure_restart(arguments, Path(folder))
            print(
                f"Recovery: {recovery:.2f} s. Restart: {restart:.2f} s, {restart / recovery:.1f}"
                f" times as long, of which {loading:.2f} s follow the imports"
            )


if __name__ == "__main__":
    main()
