"""A training step of a model of 25 million parameters on two local ranks, beside Gloo.

python benchmarks/python/steps.py
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS, WARM_UP, ROUNDS = 1024, 24, 2, 9
BACKENDS = ("gloo", "multiworld")
FORK = multiprocessing.get_context("fork")
NEXT_TURN = FORK.Barrier(4, timeout=120)


def sharded(model: torch.nn.Sequential) -> torch.nn.Module:
    mesh = init_device_mesh("cpu", (2,))
    for layer in (*model, model):
        fully_shard(layer, mesh=mesh)
    return model


KINDS: dict[str, Callable[[torch.nn.Sequential], torch.nn.Module]] = {
    "DDP": DistributedDataParallel,
    "FSDP2": sharded,
}


def stepper(model: torch.nn.Module, rows: int) -> Callable[[], float]:
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(rows, WIDTH)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def measure(backend: str, rank: int, folder: str, kind: str, rows: int) -> float:
    """The median milliseconds of a step. The backends take turns.

    Each has processes of its own. Two models on one heap make one of them pay for all the page
    faults, which hides a difference as large as the backends'.
    """
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/{backend}{kind}", rank=rank, world_size=2)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    step = stepper(KINDS[kind](model), rows)
    times = []
    for turn in BACKENDS * (WARM_UP + ROUNDS):
        NEXT_TURN.wait()
        if turn == backend:
            times.append(step())
    dist.destroy_process_group()
    return statistics.median(times[WARM_UP:]) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32, help="the batch of one rank")
    rows = parser.parse_args().rows
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder, FORK.Pool(4) as pool:
            ranks = [(name, rank, folder, kind, rows) for name in BACKENDS for rank in (0, 1)]
            times = pool.starmap(measure, ranks, chunksize=1)
        gloo, ours = max(times[:2]), max(times[2:])
        print(f"{kind:<6} Gloo {gloo:.0f} ms, multiworld {ours:.0f} ms: {gloo / ours:.2f}x")


if __name__ == "__main__":
    main()
