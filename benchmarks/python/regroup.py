"""Times regroups of a local world, and creating a world against creating a Gloo group.

python benchmarks/python/regroup.py
"""

import argparse
import logging
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw

FORK = multiprocessing.get_context("fork")
Report = Callable[[float, float], None]  # Takes one member's start and end times.


def reduce_once(group: Any) -> None:
    dist.all_reduce(torch.ones(1), group=group)


def survive(rank: int, size: int, store: str, arbiter: str, report: Report) -> None:
    world = mw.create_world("w", rank, size, store, arbiter=arbiter)
    try:
        reduce_once(world.group)
        time.sleep(0.3 if rank == 0 else 0)
        if rank == 0:
            os._exit(1)
        reduce_once(world.group)
    except mw.BrokenWorldError:
        revoked = time.monotonic()
    world.regroup()
    reduce_once(world.group)
    report(revoked, time.monotonic())


def admit(rank: int, size: int, store: str, arbiter: str, report: Report) -> None:
    if rank == 0:
        time.sleep(0.3)
        return reduce_once(mw.join_world("w", store).group)
    world = mw.create_world("w", rank - 1, size - 1, store, arbiter=arbiter)
    while not world.waiting:
        time.sleep(0.01)
    reduce_once(world.group)
    paused = time.monotonic()
    world.regroup()
    reduce_once(world.group)
    return report(paused, time.monotonic())


def create(rank: int, size: int, store: str, backend: str, report: Report) -> None:
    host, port = store.split(":")
    dist.init_process_group(
        "gloo", store=dist.TCPStore(host, int(port)), rank=rank, world_size=size
    )
    reduce_once(dist.new_group(backend=backend))  # A warm-up.
    dist.barrier()
    began = time.monotonic()
    reduce_once(dist.new_group(backend=backend))
    report(began, time.monotonic())
    dist.barrier()


def serve(listener: socket.socket) -> None:
    host, port = listener.getsockname()
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    time.sleep(600)
    del store


def trial(member: Callable[[int, int, str, str, Report], None], size: int, variant: str) -> float:
    """Seconds from the earliest start to the latest end among the members."""
    times: SimpleQueue[tuple[float, float]] = FORK.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        store = f"127.0.0.1:{listener.getsockname()[1]}"
        server = FORK.Process(target=serve, args=(listener,))
        server.start()

    def run(rank: int) -> None:
        member(rank, size, store, variant, lambda began, ended: times.put((began, ended)))
        time.sleep(0.3)  # An exit would take CPU time from members that are still measuring.

    processes = [FORK.Process(target=run, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    server.kill()
    began, ended = zip(*iter(lambda: None if times.empty() else times.get(), None), strict=True)
    return float(max(ended) - min(began))


def main() -> None:
    logging.getLogger("multiworld").setLevel(logging.ERROR)  # Every trial breaks a world.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=7)
    trials = parser.parse_args().trials
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    mw.worlds(), mw.join_world

    print(
        f"Milliseconds until every member has finished an all_reduce: median (worst) of {trials}."
    )
    for title, member, sizes, variants in [
        ("from the revoke for rank 0's death", survive, (4, 32), ("store", "majority")),
        ("from regroup() for a newcomer", admit, (4,), ("store", "majority")),
        ("from new_group()", create, (4, 16), ("multiworld", "gloo")),
    ]:
        for size in sizes:
            rounds = [[trial(member, size, each) * 1e3 for each in variants] for _ in range(trials)]
            cells = [
                f"{variant}: {statistics.median(times):.1f} ({max(times):.1f})"
                for variant, times in zip(variants, zip(*rounds, strict=True), strict=True)
            ]
            print(f"{title:<36}{size:>3} members   {cells[0]:<26}{cells[1]}", flush=True)


if __name__ == "__main__":
    main()
