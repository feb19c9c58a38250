"""Counts the worlds that break, with default settings and no fault, on an overloaded machine."""

import argparse
import contextlib
import itertools
import logging
import os
import re
import sys
import time

import conftest  # noqa: F401  (Importing it prepares this process for forking.)
import torch
import torch.distributed as dist

import multiworld as mw

from harness import HANG_TIMEOUT, Cluster, Flags, end_with_parent, free_address, results

_MEMBERS = 4


def _burn():
    end_with_parent()
    while True:
        pass


class _Alarms(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def _member(rank, address, seconds, finished):
    """Keeps one idle and two busy worlds, creates short-lived ones, and hogs the GIL."""
    logging.getLogger("multiworld").addHandler(alarms := _Alarms())
    worlds = [
        mw.create_world(name, rank, _MEMBERS, address, transport=transport)
        for name, transport in (("idle", "auto"), ("shm", "auto"), ("tcp", "tcp"))
    ]
    end, operations = time.monotonic() + seconds, 0
    with contextlib.suppress(mw.BrokenWorldError):
        for turn in itertools.count():
            for world, count in itertools.product(worlds[1:], (1, 2**10, 2**19)):
                dist.all_reduce(tensor := torch.full((count,), rank), group=world.group)
                assert torch.equal(tensor, torch.full((count,), sum(range(_MEMBERS))))
                operations += 1
            if turn % 10 == 0:
                with mw.create_world(f"brief{turn}", rank, _MEMBERS, address) as brief:
                    dist.barrier(brief.group)
            if turn % 50 == rank:
                re.fullmatch("(a*)*b", "a" * 21)  # One call that holds the GIL throughout.
            is_over = torch.tensor(time.monotonic() > end)
            dist.all_reduce(is_over, dist.ReduceOp.MAX, worlds[1].group)
            if is_over:
                break
    errors = [str(world.error) for world in worlds if world.error]
    finished.barrier(rank)
    return sorted({*errors, *alarms.lines}), operations


def run(seconds, load):
    """Returns every break and warning, and how many operations were checked."""
    address, finished = free_address(), Flags(_MEMBERS)
    with contextlib.closing(Cluster()) as cluster:
        for _ in range(load * len(os.sched_getaffinity(0))):
            cluster.start(_burn)
        members = cluster.start_ranks(lambda r: _member(r, address, seconds, finished), _MEMBERS)
        outcomes = results(members, seconds + HANG_TIMEOUT)
    return [line for lines, _ in outcomes for line in lines], sum(count for _, count in outcomes)


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos.false_alarms", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--load", type=int, default=4, help="busy processes per core")
    options = parser.parse_args()
    alarms, operations = run(options.seconds, options.load)
    for alarm in alarms:
        print(alarm)
    print(
        f"{len(alarms)} false alarms in {options.seconds:g} s and {operations:,} operations, beside"
        f" {options.load} busy processes on each of {len(os.sched_getaffinity(0))} cores"
    )
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main())
