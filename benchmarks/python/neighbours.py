"""How other worlds of a process slow a busy one: many idle worlds, or one huge transfer.

python benchmarks/python/neighbours.py
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import multiworld as mw


def round_trip(world: mw.World, tensor: torch.Tensor) -> float:
    start = time.perf_counter()
    for turn in range(2):
        (dist.send if turn == world.rank else dist.recv)(tensor, 1 - world.rank, world.group)
    return time.perf_counter() - start


def median_round_trip(world: mw.World) -> float:
    tensor = torch.zeros(1)
    return statistics.median(round_trip(world, tensor) for _ in range(20000))


def usage() -> tuple[int, int]:
    """Resident bytes, and descriptors."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize(), len(os.listdir("/proc/self/fd"))


def beside_idle_worlds(busy: mw.World, store: dist.Store, count: int) -> list[str]:
    alone, before = median_round_trip(busy), usage()
    idle = [mw.create_world(f"idle {index}", busy.rank, 2, store) for index in range(count)]
    made = usage()
    for world in idle:
        dist.barrier(world.group)
    used, beside = usage(), median_round_trip(busy)
    time.sleep(0.2)
    start = time.process_time()
    time.sleep(3)
    load = (time.process_time() - start) / 3
    for world in idle:
        world.destroy()
    alone = (alone + median_round_trip(busy)) / 2

    def each(now: tuple[int, int]) -> str:
        memory, descriptors = ((a - b) / count for a, b in zip(now, before, strict=True))
        return f"{memory / 1024:.0f} KiB and {descriptors:.1f} descriptors"

    return [
        f"round trip beside {count} idle worlds: {beside / alone:.3f} of its time alone",
        f"idle: {load:.2%} of a core",
        f"per world: {each(made)}; after a collective, {each(used)}",
    ]


def beside_a_transfer(busy: mw.World, store: dist.Store) -> list[str]:
    huge, going_on, times = torch.ones(2**28), torch.ones(1), []
    with mw.create_world("bulk", busy.rank, 2, store) as bulk:
        start = time.perf_counter()
        for _ in range(8):
            work = (dist.irecv if busy.rank else dist.isend)(huge, 1 - busy.rank, bulk.group)
            assert work is not None
            future = work.get_future()
            going_on.fill_(1)
            while going_on:
                going_on.fill_(not future.done())  # Rank 0 sends first, so its value decides.
                times.append(round_trip(busy, going_on))
            work.wait()
        rate = 8 * huge.nbytes / (time.perf_counter() - start) / 1e9
    middle, tail = statistics.median(times) * 1e3, statistics.quantiles(times, n=100)[98] * 1e3
    return [
        f"{len(times)} round trips beside transfers of 1 GiB at {rate:.1f} GB/s:"
        f" median {middle:.3f} ms, 99th percentile {tail:.3f} ms"
    ]


def measure(rank: int, path: str, count: int) -> list[str]:
    torch.set_num_threads(1)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    store = dist.FileStore(path, -1)
    with mw.create_world("busy", rank, 2, store) as busy:
        return beside_idle_worlds(busy, store, count) + beside_a_transfer(busy, store)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--idle", type=int, default=999)
    count = parser.parse_args().idle
    os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(2) as pool,
    ):
        lines = pool.starmap(measure, [(rank, f"{folder}/store", count) for rank in (0, 1)])
    print(*lines[0], sep="\n")


if __name__ == "__main__":
    main()
