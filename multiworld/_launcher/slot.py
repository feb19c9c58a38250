"""A place for one replica at a time, with the same `LOCAL_RANK`s and so the same GPUs."""

import math
from collections.abc import Iterable

from multiworld._launcher.arguments import Job
from multiworld._launcher.output import Console
from multiworld._launcher.process import describe_status
from multiworld._launcher.replica import Replica
from multiworld._launcher.restarts import Outcome, Restarts


class Slot:
    def __init__(self, job: Job, index: int) -> None:
        self.index = index
        self.replica: Replica | None = None
        self.starts = 0
        self.due = 0.0  # When its next replica may start. Infinite once its limit is reached.
        self.restarts = Restarts(job.max_restarts)
        # The first replica of the present series of errors, or without one the last to be killed.
        self.failed: Replica | None = None

    @property
    def is_exhausted(self) -> bool:
        return self.due == math.inf

    def schedule(self, ended: Replica, outcome: Outcome, now: float) -> None:
        is_founder = any(member.is_founder for member in ended.members())
        pause = self.restarts.record(outcome, now - ended.working_since, is_founder)
        self.due = math.inf if pause is None else now + pause
        errors = self.restarts.errors
        if (outcome, errors) in ((Outcome.ERROR, 1), (Outcome.KILLED, 0)):
            self.failed = ended


def report_first_failure(slots: Iterable[Slot], console: Console) -> int:
    """Repeats the first traceback in the timeline, and returns the launcher's exit status."""
    failures = [
        (not slot.restarts.errors, process.output.traceback(), process)
        for slot in slots
        if slot.failed is not None
        for process in slot.failed.culprits()
    ]
    if not failures:
        return 1
    _, traceback, process = min(failures, key=lambda each: (each[0], each[1].time))
    status = process.status or 1
    how = "was ended by the launcher" if process.was_ended else describe_status(status)
    colon = ":" if traceback.lines else ""
    console.event(f"the first to fail was {process.label}, which {how}{colon}", *traceback.lines)
    return 1 if process.was_ended else status if status > 0 else 128 - status
