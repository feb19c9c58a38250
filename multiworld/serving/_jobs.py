"""The queue of work between a replica's event loop and its function's thread. It forms batches."""

import asyncio
import collections
import dataclasses
import itertools
import threading
import time
from contextlib import AbstractContextManager
from typing import Any

import torch

import multiworld as mw
from multiworld.serving._function import Action, Outcome, Target


@dataclasses.dataclass(eq=False, slots=True)
class Job:
    action: Action
    target: Target
    payloads: list[Any] = dataclasses.field(default_factory=list)  # One, for a call.
    # Entered around the function, to tell the caller which request was running if this process
    # dies. A job that has one is never batched.
    report: AbstractContextManager[None] | None = None
    owner: object = None  # Who may recall the job, if it could as well run in another replica.
    work_done: float = 0.0  # The seconds of earlier work that another replica would have to repeat.
    queued_at: float = dataclasses.field(default_factory=time.monotonic)

    # The loop's thread owns these.
    waiter: asyncio.Future[None] | None = None
    is_done: bool = False
    is_abandoned: bool = False

    # The function's thread sets these.
    outcome: Outcome = None
    duration: float = 0.0
    completion: tuple[torch.device, torch.cuda.Event] | None = None
    epochs: dict[mw.World, int] | None = None  # Of each healthy world that it may have used.

    def may_share_batch(self) -> bool:
        return self.action == Action.CALL and self.report is None


class JobQueue:
    """Any thread may use it, but only one may call `take`."""

    def __init__(self, max_batch: int, max_wait: float) -> None:
        self._max_batch = max_batch
        self._max_wait = max_wait
        self._jobs: collections.deque[Job] = collections.deque()
        # These do the work of a `threading.Condition`, which takes several times as long.
        self._lock = threading.Lock()
        self._wakeup = threading.Lock()  # `put` releases it, and `take` waits for that.

    def put(self, job: Job, *, first: bool = False) -> None:
        with self._lock:
            (self._jobs.appendleft if first else self._jobs.append)(job)
            if self._wakeup.locked():
                self._wakeup.release()

    def remove(self, job: Job) -> bool:
        """Returns False if the job has been taken."""
        with self._lock:
            if is_queued := job in self._jobs:
                self._jobs.remove(job)
            return is_queued

    def remove_owned_by(self, owner: object, max_work_done: float) -> list[Job]:
        with self._lock:
            owned = (job for job in self._jobs if job.owner is owner)
            return self._without([job for job in owned if job.work_done <= max_work_done])

    def take(self, timeout: float) -> list[Job]:
        """Returns a job or a batch of calls, or nothing if neither was due within `timeout`."""
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                if (jobs := self._take_due()) or (now := time.monotonic()) >= deadline:
                    return jobs
                due = self._jobs[0].queued_at + self._max_wait if self._jobs else deadline
            self._wakeup.acquire(timeout=max(min(due, deadline) - now, 0))

    def _take_due(self) -> list[Job]:
        if not (jobs := self._jobs):
            return []
        if self._max_batch == 1 or not jobs[0].may_share_batch():
            return [jobs.popleft()]
        batch = list(itertools.islice(filter(Job.may_share_batch, jobs), self._max_batch))
        if len(batch) == self._max_batch or time.monotonic() >= jobs[0].queued_at + self._max_wait:
            return self._without(batch)
        # Streams go on while the batch fills.
        return self._without([job for job in jobs if not job.may_share_batch()][:1])

    def _without(self, jobs: list[Job]) -> list[Job]:
        for job in jobs:
            self._jobs.remove(job)
        return jobs
