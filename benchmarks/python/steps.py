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
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS, ROUNDS = 1024, 24, 7


def replicated(model: torch.nn.Sequential, group: dist.ProcessGroup) -> torch.nn.Module:
    return DistributedDataParallel(model, process_group=group)


def sharded(model: torch.nn.Sequential, group: dist.ProcessGroup) -> torch.nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for layer in (*model, model):
        fully_shard(layer, mesh=mesh)
    return model


def stepper(model: torch.nn.Module, rows: int) -> Callable[[], float]:
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(rows, WIDTH)

    def step() -> float:
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def measure(rank: int, store: str, rows: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("multiworld", store, rank=rank, world_size=2)
    groups = [dist.new_group(backend=backend) for backend in ("gloo", "multiworld")]
    for title, wrap in ("DDP", replicated), ("FSDP2", sharded):
        steps = []
        for group in groups:
            model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
            steps.append(stepper(wrap(model, group), rows))
        rounds = [[step() for step in steps] for _ in range(2 + ROUNDS)][2:]
        gloo, ours = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        if rank == 0:
            print(f"{title:<6} Gloo {gloo:.0f} ms, multiworld {ours:.0f} ms: {gloo / ours:.2f}x")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32, help="the batch of one rank")
    rows = parser.parse_args().rows
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(2) as pool,
    ):
        pool.starmap(measure, [(rank, f"file://{folder}/store", rows) for rank in (0, 1)])


if __name__ == "__main__":
    main()
