"""Runs the workloads side by side, then checks their history."""

import collections
import contextlib
import dataclasses
import gc
import os
import time

from chaos import cuda, diloco, mirrors, pipeline, serving, training, weights, worlds
from chaos.checker import Checker
from chaos.history import History
from chaos.runner import FAULTS, Setting, Workload, WorkloadRunner

WORKLOADS = {
    "worlds": Workload(worlds.programs, worlds.MISTAKES),
    "pipeline": Workload(pipeline.programs, pipeline.MISTAKES),
    "serving": Workload(serving.programs, ()),
    "training": Workload(training.programs, training.MISTAKES, trains=True),
    "shards": Workload(training.sharded_programs, training.SHARDED_MISTAKES, 2, trains=True),
    "diloco": Workload(diloco.programs, (), trains=True),
    "diloco-8": Workload(diloco.sharded_programs, (), 2, trains=True),
    "mirrors": Workload(mirrors.programs, mirrors.MISTAKES, trains=True, copies=mirrors.COPIES),
    "weights": Workload(weights.programs, weights.MISTAKES),
}
DEFAULT_WORKLOADS = "worlds", "pipeline", "training", "shards"


@dataclasses.dataclass
class Outcome:
    counts: dict  # By workload.
    findings: list  # Pairs of a kind and a description.

    @property
    def faults(self):
        return _faults_in(self.counts.values())


def _faults_in(counters):
    return sum(counts[fault] for counts in counters for fault in FAULTS)


def run(
    folder,
    seed,
    *,
    faults=None,
    seconds=None,
    workloads=DEFAULT_WORKLOADS,
    timeout=30,
    device="cpu",
    store="tcp",
    mistakes=0,
    hosts=1,
):
    """Runs until `faults` faults, `seconds` seconds or the first finding. Writes to `folder`.

    The seed fixes each workload's sequence of faults, but not the state that a fault hits.
    """
    end = time.monotonic() + (seconds or float("inf"))
    findings = []
    with contextlib.ExitStack() as stack:
        history = stack.enter_context(contextlib.closing(History(folder / "history")))
        log = os.open(folder / "stderr", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        stack.callback(os.close, log)
        reports = cuda.Reports(folder / "stderr")
        gc.freeze()  # Otherwise each child's garbage collector would copy every page.
        stack.callback(gc.unfreeze)
        setting = Setting(
            seed, timeout, device, folder if store == "file" else None, mistakes, hosts
        )
        runners = [
            WorkloadRunner(name, WORKLOADS[name], setting, history, log) for name in workloads
        ]
        for runner in runners:
            stack.callback(runner.close)

        def wants_more():
            done = _faults_in(runner.counts for runner in runners)
            return time.monotonic() < end and (faults is None or done < faults)

        running = [runner.run(wants_more) for runner in runners]
        while running and not findings:
            time.sleep(0.002)
            running = [each for each in running if next(each, each) is not each]
            findings += [("misuse", line) for line in reports.new()]
            for event in history.read_new():
                if event.kind == "finding":
                    findings.append((event.what, f"process {event.pid}: {event.text}"))
                for runner in runners:
                    runner.on_event(event)

    counts = {}
    for runner in runners:
        checker = Checker(WORKLOADS[runner.name], _events_of(runner.name, history.events))
        findings += checker.findings()
        counts[runner.name] = collections.Counter(runner.counts + checker.counts)
    return Outcome(counts, findings)


def _events_of(name, events):
    pids = {each.victim for each in events if each.kind == "start" and each.workload == name}
    return [
        each
        for each in events
        if getattr(each, "workload", None) == name or getattr(each, "victim", each.pid) in pids
    ]
