"""Round trip and all_reduce between two local ranks, beside Gloo in the same run.

python benchmarks/python/speed.py [--transport tcp]
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import multiworld as mw

SIZES = {"4 B": 4, "64 KiB": 2**16, "1 MiB": 2**20, "16 MiB": 2**24}
ROUNDS = 7
SECONDS_PER_ROUND = 0.1


def round_trip(tensor: torch.Tensor, group: dist.ProcessGroup, rank: int) -> None:
    for turn in range(2):
        if turn == rank:
            dist.send(tensor, 1 - rank, group)
        else:
            dist.recv(tensor, 1 - rank, group)


def all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup, rank: int) -> None:
    dist.all_reduce(tensor, group=group)


def seconds_per_call(call: Callable[[], None], calls: int) -> float:
    dist.barrier()
    call()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    slowest = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def compare(contestants: list[Callable[[], None]]) -> list[float]:
    """Each one's median time. They take turns, so that a noisy moment hits them alike."""
    calls = [int(SECONDS_PER_ROUND / seconds_per_call(each, 3)) + 3 for each in contestants]
    rounds = [list(map(seconds_per_call, contestants, calls)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure(rank: int, store: str, transport: str) -> None:
    torch.set_num_threads(1)
    options = mw.Options(transport=transport)
    dist.init_process_group("multiworld", store, rank=rank, world_size=2, pg_options=options)
    groups = [dist.new_group(backend="gloo"), mw.world_of().group]
    if rank == 0:
        print(f"{'operation':<12}{'size':>8}{'Gloo, us':>12}{'multiworld, us':>16}{'ratio':>8}")
    for operation in (round_trip, all_reduce):
        for label, size in SIZES.items():
            tensor = torch.zeros(size // 4)
            gloo, ours = compare([functools.partial(operation, tensor, g, rank) for g in groups])
            if rank == 0:
                times = f"{gloo * 1e6:>12.1f}{ours * 1e6:>16.1f}{gloo / ours:>7.1f}x"
                print(f"{operation.__name__:<12}{label:>8}{times}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=["auto", "tcp"], default="auto")
    transport = parser.parse_args().transport
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(2) as pool,
    ):
        pool.starmap(measure, [(rank, f"file://{folder}/store", transport) for rank in (0, 1)])


if __name__ == "__main__":
    main()
