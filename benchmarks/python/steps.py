"""Times a training step of a 25-million-parameter model on two local ranks, against Gloo.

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


def measure(backend: str, rank: int, folder: str, kind: str, rows: int) -> float:
    """Returns the median milliseconds per step. The backends alternate, step by step.

    Each backend has its own processes. With two models on one heap, one pays for all the page
    faults, and that effect is as large as the difference between the backends.
    """
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/{backend}{kind}", rank=rank, world_size=2)
    layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model = KINDS[kind](layers)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(rows, WIDTH)
    times = []
    for turn in BACKENDS * (WARM_UP + ROUNDS):
        NEXT_TURN.wait()
        if turn == backend:
            start = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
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
