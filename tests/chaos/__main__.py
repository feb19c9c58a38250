"""Injects random faults into worlds, a serving pipeline and training, and prints counts.

A run fails on a wrong result, a hang, a crash, a break or an eviction that no fault explains, two
views of one epoch, or a leak. Faults come in bursts, so that some hit the recovery from earlier
ones. The seed fixes the sequence of faults, but not the state that each one hits.

The checker has blind spots. During a burst it accepts any abort or leave among HSDP's shards, and
the loss of all replicas that held the state. Where it cannot identify a break's culprit, it
requires only a recent fault. It finds leaked memory only from 8 MiB.
"""

import argparse
import collections
import os
import shutil
import sys
import tempfile
from pathlib import Path

import conftest  # noqa: F401  (Importing it prepares this process for forking.)
import torch

from chaos import driver
from networks.hosts import can_pretend_hosts


def show(counts):
    rows = list(dict.fromkeys([*driver.FAULTS, *(row for each in counts.values() for row in each)]))
    print(" " * 44, *(f"{name:>9}" for name in [*counts, "all"]))
    for row in rows:
        cells = [each[row] for each in counts.values()]
        print(f"{row:44}", *(f"{cell:9,}" for cell in [*cells, sum(cells)]))


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="how many faults to inject")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seconds", type=float, default=80, help="how long each seed runs")
    parser.add_argument("--seeds", type=int, default=sys.maxsize, help="the most seeds to run")
    parser.add_argument(
        "--only", nargs="+", choices=driver.WORKLOADS, default=driver.DEFAULT_WORKLOADS
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="tensors' device")
    parser.add_argument("--store", choices=["tcp", "file"], default="tcp")
    parser.add_argument(
        "--mistakes",
        type=float,
        default=0,
        metavar="SHARE",
        help="the share of bursts with a misconfigured newcomer; above 0, also sends bad requests",
    )
    parser.add_argument(
        "--hosts", type=int, default=1, help="how many pretended hosts the processes start on"
    )
    options = parser.parse_args()
    if options.hosts < 1:
        parser.error("--hosts must be at least 1")
    if options.hosts > 1 and not can_pretend_hosts():
        parser.error("--hosts needs the right to make mount namespaces, which root has")
    if options.device == "cuda" and options.mistakes:
        parser.error("--mistakes needs --device cpu")
    if options.device == "cuda" and torch.cuda.device_count() == 0:
        parser.error("--device cuda needs a GPU, or tests/virtual_gpu/run")

    # Otherwise worlds that use a file store would listen on the address of the hostname.
    os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    total = driver.Outcome(collections.defaultdict(collections.Counter), [])
    for seed in range(options.seed, options.seed + options.seeds):
        folder = Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-"))
        outcome = driver.run(
            folder,
            seed,
            faults=options.faults - total.faults,
            seconds=options.seconds,
            workloads=options.only,
            device=options.device,
            store=options.store,
            mistakes=options.mistakes,
            hosts=options.hosts,
        )
        for name, counts in outcome.counts.items():
            total.counts[name].update(counts)
        print(f"Seed {seed}: {outcome.faults} faults, {len(outcome.findings)} findings", flush=True)
        for kind, text in outcome.findings[:20]:
            print(f"  {kind}: {text}")
        if outcome.findings:
            print(f"The history and the processes' output are in {folder}")
            break
        shutil.rmtree(folder)
        if total.faults >= options.faults:
            break
    show(total.counts)
    return bool(outcome.findings)


sys.exit(main())
