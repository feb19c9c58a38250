"""Runs train_transformer.py under `multiworld run`, kills and freezes replicas, and plots loss.

python examples/train_with_failures.py [--shards 2] [--device cuda] [--compare] [--plot loss.png]

It needs matplotlib. Other options go to train_transformer.py.
"""

import argparse
import collections
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from devices import add_device_option, choose_devices
from matplotlib.figure import Figure

HEARTBEAT_TIMEOUT = 2
# Each fault, with the share of steps after which it is injected.
FAILURES = [(0.15, "killed"), (0.4, "frozen"), (0.65, "killed")]
TOLERANCE = 1e-6  # Between the losses of two runs in float64, which differ in the order of sums.
# `python -m multiworld`, without the working directory on the path: a checkout may not be built.
MULTIWORLD = "import sys; sys.path = [p for p in sys.path if p]; import multiworld.__main__"

Record = dict[str, Any]


def run(
    devices: list[torch.device], shards: int, options: list[str], planned: list[tuple[float, str]]
) -> tuple[list[Record], dict[float, str]]:
    """Starts one process for each device, in replicas of `shards` processes."""
    replicas, planned = len(devices) // shards, list(planned)
    script = Path(__file__).with_name("train_transformer.py")
    command = [sys.executable, "-c", MULTIWORLD, "run", f"--replicas={replicas}"]
    command += [f"--procs-per-replica={shards}", str(script), f"--device={devices[0].type}"]
    if devices[0].type == "cuda":
        command += ["--gpus", *(str(each.index) for each in devices)]
    settings = {"MULTIWORLD_HEARTBEAT_TIMEOUT": str(HEARTBEAT_TIMEOUT), "OMP_NUM_THREADS": "1"}

    records: list[Record] = []
    failures: dict[float, str] = {}
    full_size_since = 0
    with subprocess.Popen(
        command + options, stdout=subprocess.PIPE, text=True, env=os.environ | settings
    ) as launcher:
        try:
            for line in launcher.stdout or ():
                records.append(record := json.loads(line.partition("] ")[2]))
                if record["replicas"] < replicas:
                    full_size_since = record["step"]
                is_stable = full_size_since + 10 < record["step"] < record["of"]
                if planned and is_stable and record["step"] >= planned[0][0] * record["of"]:
                    how, full_size_since = planned.pop(0)[1], record["step"]
                    failures[time.time()] = how
                    os.kill(record["pid"], signal.SIGKILL if how == "killed" else signal.SIGSTOP)
        except BaseException:
            launcher.terminate()
            raise
    if launcher.returncode != 0:
        sys.exit("The run did not finish.")
    return records, failures


def by_step(records: list[Record]) -> dict[int, list[Record]]:
    steps = collections.defaultdict(list)
    for record in records:
        steps[record["step"]].append(record)
    return dict(sorted(steps.items()))


def samples_of(step: list[Record]) -> int:
    return sum(each["samples"] for each in step)


def loss_of(step: list[Record]) -> float:
    return float(sum(each["loss"] * each["samples"] for each in step) / samples_of(step))


def compare(records: list[Record], reference: list[Record]) -> bool:
    """Leaves out a step that a replica committed but was killed before it could report."""
    expected = by_step(reference)
    differences = [
        abs(loss_of(step) - loss_of(expected[number]))
        for number, step in by_step(records).items()
        if samples_of(step) == samples_of(expected[number])
    ]
    equal = sum(each <= TOLERANCE for each in differences)
    print(
        f"{equal} of {len(differences)} fully reported losses equal those of a run without failures"
        f" (the largest difference is {max(differences, default=0):.1e})."
    )
    return 0 < equal == len(differences)


def plot(records: list[Record], failures: dict[float, str], path: Path) -> list[float]:
    steps, start = list(by_step(records).values()), records[0]["time"]
    times = [step[0]["time"] - start for step in steps]
    losses = [loss_of(step) for step in steps]
    figure = Figure((8, 4), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    above.plot(times, losses, ".", markersize=2)
    above.set_ylabel("loss of each committed step")
    sizes = [step[0]["replicas"] for step in steps]
    below.step(times, sizes)
    below.set(xlabel="seconds", ylabel="replicas", yticks=range(max(sizes) + 1))
    below.set_ylim(0, max(sizes) + 0.5)
    for moment, how in failures.items():
        for axes in above, below:
            axes.axvline(moment - start, color="tab:red", linestyle=":")
        above.text(moment - start, max(losses), f" replica {how}", color="tab:red", va="top")
    figure.savefig(path, dpi=100)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=3)
    parser.add_argument("--shards", type=int, default=1, help="processes in each replica")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    parser.add_argument(
        "--compare",
        action="store_true",
        help="train in float64, then again alone and without failures, and compare the losses",
    )
    add_device_option(parser)
    arguments, options = parser.parse_known_args()
    if min(arguments.replicas, arguments.shards) < 1:
        parser.error("--replicas and --shards must be at least 1")
    options += ["--float64"] * arguments.compare
    devices = choose_devices(arguments.device, range(arguments.replicas * arguments.shards))
    records, failures = run(devices, arguments.shards, options, FAILURES)
    losses = plot(records, failures, arguments.plot)
    restarts = len({record["pid"] for record in records}) - len(devices)
    print(
        f"{len(losses)} of {records[0]['of']} steps committed; failures: {len(failures)};"
        f" processes that rejoined: {restarts}."
    )
    print(f"Loss fell from {losses[0]:.4f} to {losses[-1]:.4f}. See {arguments.plot}.")
    if arguments.compare and not compare(records, run(devices[:1], 1, options, [])[0]):
        sys.exit("The failures changed the result.")


if __name__ == "__main__":
    main()
