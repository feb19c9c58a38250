"""How soon members detect a failure, and how it delays the healthy worlds of their processes.

python benchmarks/python/failure.py
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import signal
import statistics
import tempfile
import threading
import time
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

import multiworld as mw

HEARTBEAT_TIMEOUT = 0.5


def member(rank: int, size: int, store: str, report: Connection) -> None:
    """Waits in the world that will break. Ranks 0 and 1 also keep a second world busy."""
    doomed = mw.create_world("doomed", rank, size, store, heartbeat_timeout=HEARTBEAT_TIMEOUT)
    completions: list[float] = []

    def keep_busy() -> None:
        with mw.create_world("healthy", rank, 2, store) as healthy:
            stop = torch.zeros(1)
            while not stop:
                stop += doomed not in mw.worlds()
                dist.all_reduce(stop, group=healthy.group)
                completions.append(time.monotonic())
                time.sleep(0.001)

    busy = threading.Thread(target=keep_busy if rank < 2 else None)
    busy.start()
    dist.barrier(doomed.group)
    report.send(None)
    try:
        dist.recv(torch.empty(1), size - 1 - (rank == size - 1), doomed.group)
    except mw.BrokenWorldError:
        noticed = time.monotonic()
    time.sleep(0.1)  # Leaving would take CPU time from members that have not noticed yet.
    doomed.destroy()
    busy.join()
    report.send((noticed, completions))


def trial(size: int, how: signal.Signals) -> tuple[float, float, float]:
    """The time until the first and the last member knew, and the healthy world's longest gap."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [fork.Pipe(duplex=False) for _ in range(size)]
        members = [
            fork.Process(target=member, args=(rank, size, f"file://{folder}/store", writer))
            for rank, (_, writer) in enumerate(pipes)
        ]
        for process in members:
            process.start()
        for reader, _ in pipes:
            reader.recv()
        time.sleep(0.3)
        signalled = time.monotonic()
        os.kill(members[-1].pid or 0, how)
        reports = [reader.recv() for reader, _ in pipes[:-1]]
        members[-1].kill()
        for process in members:
            process.join()
    noticed = [when - signalled for when, _ in reports]
    completions = reports[0][1]
    gaps = [
        after - before for before, after in itertools.pairwise(completions) if after > signalled
    ]
    return min(noticed), max(noticed), max(gaps)


def main() -> None:
    logging.getLogger("multiworld").setLevel(logging.ERROR)  # Every trial breaks a world.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=15)
    trials = parser.parse_args().trials
    os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    mw.worlds()  # Loads the extension once, before the forks.

    print(f"Milliseconds, median (worst) of {trials}; heartbeat_timeout is {HEARTBEAT_TIMEOUT} s.")
    columns = ("signal to last", "first to last", "healthy world's gap")
    print(f"{'signal':<9}{'members':>8}" + "".join(f"{column:>22}" for column in columns))
    for how in (signal.SIGKILL, signal.SIGSTOP):
        for size in (4, 16):
            rows = [trial(size, how) for _ in range(trials)]
            series = zip(*((last, last - first, gap) for first, last, gap in rows), strict=True)
            cells = [f"{statistics.median(s) * 1e3:.1f} ({max(s) * 1e3:.1f})" for s in series]
            print(f"{how.name:<9}{size:>8}" + "".join(f"{cell:>22}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
