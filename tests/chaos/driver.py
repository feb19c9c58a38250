"""Runs the troupes side by side, and has their history judged."""

import collections
import contextlib
import dataclasses
import gc
import os
import time

from chaos import cuda, pipeline, training, worlds
from chaos.history import History
from chaos.judge import Judge
from chaos.troupe import FAULTS, Setting, Troupe, Workload

WORKLOADS = {
    "worlds": Workload(worlds.parts, worlds.MISTAKES),
    "pipeline": Workload(pipeline.parts, pipeline.MISTAKES),
    "training": Workload(training.parts, training.MISTAKES),
    "shards": Workload(training.sharded_parts, training.SHARDED_MISTAKES, replica_size=2),
}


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
    workloads=tuple(WORKLOADS),
    patience=30,
    device="cpu",
    store="tcp",
    mistakes=0,
):
    """Until that many faults or seconds, or the first finding. It writes its files to `folder`.

    The seed fixes each workload's sequence of faults. What they meet is up to the scheduler.
    """
    end = time.monotonic() + (seconds or float("inf"))
    findings = []
    with contextlib.ExitStack() as stack:
        history = stack.enter_context(contextlib.closing(History(folder / "history")))
        log = os.open(folder / "stderr", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        stack.callback(os.close, log)
        reports = cuda.Reports(folder / "stderr")
        gc.freeze()  # Or each child's collector would copy every page.
        stack.callback(gc.unfreeze)
        setting = Setting(seed, patience, device, folder if store == "file" else None, mistakes)
        troupes = [Troupe(name, WORKLOADS[name], setting, history, log) for name in workloads]
        for troupe in troupes:
            stack.callback(troupe.close)

        def wants_more():
            done = _faults_in(troupe.counts for troupe in troupes)
            return time.monotonic() < end and (faults is None or done < faults)

        running = [troupe.run(wants_more) for troupe in troupes]
        while running and not findings:
            time.sleep(0.002)
            running = [each for each in running if next(each, each) is not each]
            findings += [("misuse", line) for line in reports.new()]
            for event in history.catch_up():
                if event.kind == "finding":
                    findings.append((event.what, f"process {event.pid}: {event.text}"))
                for troupe in troupes:
                    troupe.hear(event)

    counts = {}
    for troupe in troupes:
        judge = Judge(troupe.name, _events_of(troupe.name, history.events))
        findings += judge.findings()
        counts[troupe.name] = collections.Counter(troupe.counts + judge.counts)
    return Outcome(counts, findings)


def _events_of(troupe, events):
    pids = {each.victim for each in events if each.kind == "start" and each.troupe == troupe}
    return [
        each
        for each in events
        if getattr(each, "troupe", None) == troupe or getattr(each, "victim", each.pid) in pids
    ]
