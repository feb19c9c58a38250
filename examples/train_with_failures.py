"""Runs train_transformer.py with one torchrun per replica, kills and freezes some, and plots loss.

python examples/train_with_failures.py [--shards 2] [--device cuda] [--compare] [--plot loss.png]

It needs matplotlib. Other options go to train_transformer.py.
"""

import argparse
import collections
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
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

Record = dict[str, Any]


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def fail(pid: int, how: str) -> None:
    """Kills or freezes a process. Torchrun restarts it, a frozen one after its eviction."""
    os.kill(pid, signal.SIGKILL if how == "killed" else signal.SIGSTOP)

    def wake() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)

    if how == "frozen":
        threading.Timer(1.5 * HEARTBEAT_TIMEOUT, wake).start()


def run(
    devices: list[torch.device], shards: int, options: list[str], planned: list[tuple[float, str]]
) -> tuple[list[Record], dict[float, str]]:
    """Starts one process for each device, in replicas of `shards` processes."""
    replicas, planned = len(devices) // shards, list(planned)
    store, script = free_address(), Path(__file__).with_name("train_transformer.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=9"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun += [f"--nproc-per-node={shards}", "--", str(script), store]
    torchrun += [f"--replicas={replicas}", f"--device={devices[0].type}", *options]
    settings = {"MULTIWORLD_HEARTBEAT_TIMEOUT": str(HEARTBEAT_TIMEOUT), "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-m", "multiworld", "store", "--listen", store]]
    for first in range(0, len(devices), shards):
        gpus = [str(each.index) for each in devices[first : first + shards] if each.type == "cuda"]
        commands.append([*torchrun, "--gpus", *gpus] if gpus else torchrun)

    records: list[Record] = []
    failures: dict[float, str] = {}
    full_size_since = 0
    reader, writer = os.pipe()
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            output = subprocess.DEVNULL if command is commands[0] else writer
            processes.append(subprocess.Popen(command, stdout=output, env=os.environ | settings))
            stack.callback(stack.enter_context(processes[-1]).terminate)
        os.close(writer)
        for line in stack.enter_context(open(reader)):
            records.append(record := json.loads(line))
            if record["replicas"] < replicas:
                full_size_since = record["step"]
            is_stable = record["step"] > full_size_since + 10
            if planned and is_stable and record["step"] >= planned[0][0] * record["of"]:
                failures[time.time()], full_size_since = (how := planned.pop(0)[1]), record["step"]
                fail(record["pid"], how)
            last = [each for each in records[-999:] if each["step"] == record["of"]]
            if len(last) == record["replicas"] * shards:
                break
        # The wait is bounded: a replica that is still restarting would wait to start a new run.
        for process in processes[1:]:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
    if not records or records[-1]["step"] != records[-1]["of"]:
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
    below.step(times, [step[0]["replicas"] for step in steps])
    below.set(xlabel="seconds", ylabel="replicas", yticks=range(records[0]["replicas"] + 1))
    for moment, how in failures.items():
        for axes in above, below:
            axes.axvline(moment - start, color="tab:red", linestyle=":")
        above.text(moment - start, max(losses), f" one {how}", color="tab:red", va="top")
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
