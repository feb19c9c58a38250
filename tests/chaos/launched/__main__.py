"""Injects random faults into training under `multiworld run`, and prints counts.

A run fails if the weights after any commit differ from those of a fault-free run. It also fails on
a repeated step that was safe, an orphan, a wrong exit status, a hang whose stacks are not printed,
an eviction without a fault, or a job that does not return to its full size. The store is never hit,
and any exception is accepted from a sharded replica that a fault has hit.
"""

import argparse
import collections
import functools
import shutil
import sys
import tempfile
from pathlib import Path

import conftest  # noqa: F401  (Importing it prepares this process for forking.)

from chaos.launched import driver
from harness import Cluster, free_address


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos.launched", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=250, help="how many faults to inject into each run")
    add("--seeds", type=int, nargs="+", default=range(4), help="one run each, side by side")
    add("--shards", type=int, choices=[1, 2], default=1, help="the processes of a replica")
    add("--fresh", action="store_true", help="start each worker in a new interpreter, not by fork")
    add("--patience", type=float, default=120, help="the seconds after which a run is stuck")
    options = parser.parse_args()
    if options.faults < 0:
        parser.error("--faults must not be negative")

    run = functools.partial(
        driver.run, shards=options.shards, fresh=options.fresh, patience=options.patience
    )
    cluster, runs, total, has_failed = Cluster(), [], collections.Counter(), False
    for seed in options.seeds:
        folder = Path(tempfile.mkdtemp(prefix=f"chaos-launched-{seed}-"))
        bursts = driver.random_bursts(seed, options.faults)
        runs.append((seed, folder, cluster.start(run, folder, free_address(), seed, bursts)))
    for seed, folder, member in runs:
        outcome = member.result(None)
        total.update(outcome.counts)
        problems = outcome.findings + [f"no fault ended {each}" for each in outcome.false_alarms]
        faults = sum(outcome.counts[kind] for kind in driver.FAULTS)
        print(f"Seed {seed}: {faults} faults, {len(problems)} findings", *problems, sep="\n  ")
        if problems:
            has_failed = True
            print(f"The faults, the events and the launchers' output are in {folder}", flush=True)
        else:
            shutil.rmtree(folder)
    for row in dict.fromkeys([*driver.FAULTS, *total]):
        print(f"{row:38}{total[row]:9,}")
    return has_failed


sys.exit(main())
