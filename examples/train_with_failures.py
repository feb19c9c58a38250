"""Runs train_transformer.py with one torchrun per replica, kills and freezes some, and plots loss.

python examples/train_with_failures.py [--shards 2] [--plot loss.png]     (needs matplotlib)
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

from matplotlib.figure import Figure

HEARTBEAT_TIMEOUT = 2
FAILURES = (0.15, "killed"), (0.4, "frozen"), (0.65, "killed")  # No earlier than this much is done.

Record = dict[str, Any]


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def fail(pid: int, how: str) -> None:
    """Its torchrun restarts it: a frozen one once it has woken and found that it is out."""
    os.kill(pid, signal.SIGKILL if how == "killed" else signal.SIGSTOP)

    def wake() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)

    if how == "frozen":
        threading.Timer(1.5 * HEARTBEAT_TIMEOUT, wake).start()


def run(arguments: argparse.Namespace, rest: list[str]) -> tuple[list[Record], dict[float, str]]:
    store, script = free_address(), Path(__file__).with_name("train_transformer.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=9"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun += [f"--nproc-per-node={arguments.shards}", "--", str(script), store]
    torchrun += [f"--replicas={arguments.replicas}", *rest]
    settings = {"MULTIWORLD_HEARTBEAT_TIMEOUT": str(HEARTBEAT_TIMEOUT), "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-m", "multiworld", "store", "--listen", store]]
    commands += [torchrun] * arguments.replicas

    records: list[Record] = []
    failures: dict[float, str] = {}
    planned, whole_from = list(FAILURES), 0
    reader, writer = os.pipe()
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            output = writer if command is torchrun else subprocess.DEVNULL
            processes.append(subprocess.Popen(command, stdout=output, env=os.environ | settings))
            stack.callback(stack.enter_context(processes[-1]).terminate)
        os.close(writer)
        for line in stack.enter_context(open(reader)):
            records.append(record := json.loads(line))
            if record["replicas"] < arguments.replicas:
                whole_from = record["step"]
            is_calm = record["step"] > whole_from + 10
            if planned and is_calm and record["step"] >= planned[0][0] * record["of"]:
                failures[time.time()], whole_from = (how := planned.pop(0)[1]), record["step"]
                fail(record["pid"], how)
            last = [each for each in records[-999:] if each["step"] == record["of"]]
            if len(last) == record["replicas"] * arguments.shards:
                break
        # One that is still restarting would find no run to join, and wait to found another.
        for process in processes[1:]:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
    return records, failures


def plot(records: list[Record], failures: dict[float, str], path: Path) -> list[float]:
    by_step = collections.defaultdict(list)
    for record in records:
        by_step[record["step"]].append(record)
    steps, start = [by_step[step] for step in sorted(by_step)], records[0]["time"]
    times = [step[0]["time"] - start for step in steps]
    losses = [
        sum(each["loss"] * each["samples"] for each in step) / sum(each["samples"] for each in step)
        for step in steps
    ]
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
    arguments, rest = parser.parse_known_args()
    records, failures = run(arguments, rest)
    if not records or records[-1]["step"] != records[-1]["of"]:
        sys.exit("The run did not finish.")
    losses = plot(records, failures, arguments.plot)
    print(f"{len(losses)} of {records[0]['of']} steps committed; failures: {len(failures)}.")
    print(f"Loss fell from {losses[0]:.4f} to {losses[-1]:.4f}. See {arguments.plot}.")


if __name__ == "__main__":
    main()
