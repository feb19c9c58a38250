"""Measures what kills cost a supervised job of three replicas, whose steps take about 20 ms.

python benchmarks/python/recovery.py [spare] [pinned] [restart] [torchft] [torchrun]

spare and restart are `Replicas` under `multiworld run`, with and without a spare. pinned is spare,
but keeps one core for the processes that are starting, as a larger host would have idle ones.
torchft is an installed torchft-nightly, which the same launcher restarts. torchrun is plain DDP on
Gloo, which resumes from a checkpoint. Those two listen on every interface, so isolate them:
unshare -rn sh -c 'ip link set lo up && python benchmarks/python/recovery.py torchft torchrun'

Every process is a new interpreter. The steps mostly sleep, as they would for a GPU, and in
proportion to their samples, so a missing replica costs its capacity.
"""

import argparse
import contextlib
import itertools
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from training import Trainers, free_port, processes

RIVALS = "torchft", "torchrun"
WAYS = "spare", "pinned", "restart", *RIVALS
SIZE, BATCH, WIDTH = 3, 24, 128
SLEEP_PER_SAMPLE = 0.002
SAVE_EVERY = 100
START_TIMEOUT = 120
CORES = sorted(os.sched_getaffinity(0))


class Commit(NamedTuple):
    moment: float
    pid: int
    samples: int
    work: str  # Equal for commits that repeat the same work, after a return to a checkpoint.


def pin(pid: int, cores: list[int]) -> None:
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def work(model: nn.Module, samples: int) -> None:
    loss = model(torch.ones(samples, WIDTH)).mean()
    time.sleep(SLEEP_PER_SAMPLE * samples)
    loss.backward()


def steps_under_torchrun(trainers: Trainers, folder: Path) -> Iterator[tuple[int, str]]:
    model, optimizer = trainers.make_model()
    rank, path, first = int(os.environ["RANK"]), folder / "checkpoint", 0
    store = dist.TCPStore("127.0.0.1", trainers.store)
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=SIZE)
    if path.exists():
        first, of_model, of_optimizer = torch.load(path)
        model.load_state_dict(of_model)
        optimizer.load_state_dict(of_optimizer)
    ddp = DistributedDataParallel(model)
    for step in itertools.count(first + 1):
        optimizer.zero_grad()
        work(ddp, BATCH // SIZE)
        optimizer.step()
        if rank == 0 and step % SAVE_EVERY == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), folder / "draft")
            (folder / "draft").replace(path)
        yield BATCH // SIZE, f"{rank}/{step}"


def run_worker(way: str, folder: str, store: str, lighthouse: str, *cores: str) -> None:
    trainers = Trainers(SIZE, BATCH, WIDTH, work)
    trainers.store, trainers.lighthouse = int(store), int(lighthouse)
    if way == "torchrun":
        steps = steps_under_torchrun(trainers, Path(folder))
    else:
        loop = trainers.torchft() if way == "torchft" else trainers.ours()
        steps = ((samples, f"{os.getpid()}/{n}") for n, samples in enumerate(loop))
    with Path(folder, "commits").open("a", buffering=1) as log:
        for samples, name in steps:
            if samples:
                log.write(f"{time.monotonic()} {os.getpid()} {samples} {name}\n")
            if cores:
                pin(os.getpid(), list(map(int, cores)))
                cores = ()


def read_commits(folder: Path) -> list[Commit]:
    rows = map(str.split, (folder / "commits").read_text().split("\n")[:-1])
    return sorted(Commit(float(row[0]), int(row[1]), int(row[2]), row[3]) for row in rows)


def command_of(way: str, trainers: Trainers, folder: Path) -> list[str]:
    if way == "torchrun":
        words = ["torch.distributed.run", f"--nproc-per-node={SIZE}", "--master-addr=127.0.0.1"]
        words.append(f"--master-port={free_port()}")
    else:
        words = ["multiworld", "run", f"--replicas={SIZE}", f"--spares={int(way in WAYS[:2])}"]
        words.append(f"--store=127.0.0.1:{trainers.store}")
    cores = CORES[1:] if way == "pinned" else []
    worker = __file__, "worker", way, folder, trainers.store, trainers.lighthouse, *cores
    return [sys.executable, "-m", *words, "--max-restarts=1000", *map(str, worker)]


def wait_for_start(folder: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT
    while len({each.pid for each in read_commits(folder)}) < SIZE:
        if time.monotonic() > deadline:
            sys.exit(f"the job has not started:\n{(folder / 'output').read_text()}")
        time.sleep(0.2)


def inject_kills(folder: Path, count: int, period: float) -> list[float]:
    """Kills the oldest replica once per period, and returns the times."""
    kills: list[float] = []
    due = time.monotonic() + period / 5
    for _ in range(count):
        time.sleep(max(due - 0.1 - time.monotonic(), 0))
        commits = read_commits(folder)
        active = {each.pid for each in commits if each.moment > due - period / 5}
        if len(active) != SIZE:
            sys.exit(f"the job has not recovered in time:\n{(folder / 'output').read_text()}")
        victim = next(each.pid for each in commits if each.pid in active)
        time.sleep(max(due - time.monotonic(), 0))
        kills.append(time.monotonic())
        os.kill(victim, signal.SIGKILL)
        due += period
    time.sleep(max(kills[-1] + period - time.monotonic(), 0))
    return kills


def report(way: str, commits: list[Commit], kills: list[float], period: float) -> None:
    # Going backwards leaves the earliest commit of each key.
    useful = {each.work: each for each in reversed(commits)}.values()
    arrivals = {each.pid: each.moment for each in reversed(commits)}.values()

    def rate(counted: list[Commit], spans: list[tuple[float, float]]) -> float:
        samples = sum(each.samples for each in counted for a, b in spans if a <= each.moment < b)
        return samples / sum(b - a for a, b in spans)

    # The fault-free rate is sampled throughout the run, so that the machine's drift affects both.
    fault_free = rate(commits, [(kill + 0.8 * period, kill + period) for kill in kills])
    throughput = rate(list(useful), [(kills[0], kills[-1] + period)]) / fault_free
    # The launcher starts the next spare one second after a kill.
    early = (1 - rate(list(useful), [(kill, kill + 1) for kill in kills]) / fault_free) / period
    gaps = list(itertools.pairwise(each.moment for each in commits))
    pauses = [max(b - a for a, b in gaps if kill < b < kill + period) for kill in kills]
    delays = [
        max((each - kill for each in arrivals if kill < each < kill + period), default=float("inf"))
        for kill in kills
    ]
    if max(delays) > 0.8 * period:
        sys.exit(f"{way} recovers too slowly to show its fault-free rate: give a longer --period")
    print(
        f"{way:<9} step {BATCH / fault_free * 1e3:.1f} ms; longest pause"
        f" {statistics.median(pauses):.2f} s; full size after"
        f" {', '.join(f'{each:.2f}' for each in delays)} s; throughput {throughput:.1%};"
        f" lost in the second after a kill {early:.1%}",
        flush=True,
    )


def measure(way: str, count: int, period: float) -> None:
    trainers = Trainers(SIZE, BATCH, WIDTH, work)
    with processes() as start, tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("commits").touch()
        start(trainers.serve, way == "torchft")
        with (folder / "output").open("w") as output:
            job = subprocess.Popen(command_of(way, trainers, folder), stdout=output, stderr=output)
        try:
            wait_for_start(folder)
            if way == "pinned":
                pin(job.pid, CORES[:1])  # What it starts from now on inherits that.
            kills = inject_kills(folder, count, period)
        finally:
            job.terminate()
            job.wait()
        report(way, read_commits(folder), kills, period)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", default=WAYS[:3], help=", ".join(WAYS))
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--period", type=float, default=15, help="seconds between kills")
    arguments = parser.parse_args()
    if not set(arguments.ways) <= set(WAYS) or arguments.kills < 1:
        parser.error(f"give at least one kill, and ways out of {', '.join(WAYS)}")
    if set(arguments.ways) & set(RIVALS) and [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("torchft and torchrun need a network namespace that has only lo")
    if "pinned" in arguments.ways and len(CORES) < 2:
        parser.error("pinned needs two cores")
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    os.environ.update(OMP_NUM_THREADS="1", TORCHFT_USE_OTEL="false")
    for way in arguments.ways:
        measure(way, arguments.kills, arguments.period)


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        run_worker(*sys.argv[2:])
    else:
        main()
