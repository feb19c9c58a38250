"""Runs a stage's function on the thread that called `serve`, for an event loop on another thread.

The function thus keeps the user's thread-local state, such as `torch.no_grad()`, and the loop can
transfer the next request and the previous result while the function runs.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import multiworld as mw
from multiworld._aio.notifier import Notifier, running_notifier
from multiworld.serving import _streams
from multiworld.serving._errors import StageError
from multiworld.serving._function import Action, Failure, Outcome, Target, raised
from multiworld.serving._jobs import Job, JobQueue

# A signal delivered to another thread does not wake the main one, which therefore wakes this often.
# The other ranks of a replica wake with it, for an IDLE action.
_IDLE_PERIOD = 0.1

_NO_REPORT = contextlib.nullcontext()

Perform = Callable[[Action, list[Target], list[Any]], list[Outcome]]


class SuspectResultError(Exception):
    """A world on a GPU broke under the function. An aborted kernel leaves garbage, not an error."""


class RecalledError(Exception):
    """The job's owner has taken it back before it began."""


class Runner:
    """Only `run_jobs` runs on the function's thread."""

    def __init__(
        self, perform: Perform, stage: int, max_batch: int = 1, max_wait: float = 0.0
    ) -> None:
        self.transfer_stream = _streams.TransferStream()
        self._perform = perform
        self._stage = stage
        self._queue = JobQueue(max_batch, max_wait)
        self._running: tuple[float, list[Job]] | None = None  # Since when, and what.
        self._notifier: Notifier | None = None  # That of the loop, from the first `run` on.
        self._stopped = False

    async def run(self, job: Job) -> Any:
        """Returns the job's outcome, whose CUDA tensors are valid on every stream.

        If it is cancelled once the job has begun, it still waits for the job's end.
        """
        self.transfer_stream.activate_for(job.payloads)
        loop = asyncio.get_running_loop()
        job.waiter = loop.create_future()
        self._notifier = self._notifier or running_notifier()
        self._queue.put(job)
        try:
            await job.waiter
        except asyncio.CancelledError:
            job.is_abandoned = True
            if not (job.is_done or self._queue.remove(job)):
                job.waiter = loop.create_future()
                await job.waiter
            raise
        if job.epochs is None:  # It has not run.
            raise RecalledError
        if job.completion is not None:
            self.transfer_stream.activate_for(job.outcome)
            try:
                await self.transfer_stream.wait_for(*job.completion)
            except RuntimeError as error:  # One of the function's kernels has failed.
                job.outcome = Failure(raised(f"stage {self._stage}", error))
        if isinstance(job.outcome, Failure):
            raise StageError(job.outcome.text, self._stage)
        for world, epoch in job.epochs.items():
            on_gpu = world.device is not None and world.device.type == "cuda"
            if on_gpu and (world.error or world.epoch != epoch):
                raise SuspectResultError(f"world {world.name!r} broke while a result was computed")
        return job.outcome

    def close(self, action: Action, target: Target) -> None:
        """Closes a stream or a session that has no job waiting, before any other job begins."""
        self._queue.put(Job(action, target), first=True)

    def recall(self, owner: object) -> None:
        """Removes the owner's queued jobs, whose `run` then raises `RecalledError`.

        A job for which work has been done stays until the current run has lasted twice as long as
        that work. Otherwise replicas that are merely slow could pass it back and forth for ever.
        """
        seconds, _ = self.current_run()
        _wake(self._queue.remove_owned_by(owner, max_work_done=seconds / 2))

    def current_run(self) -> tuple[float, bool]:
        """How long the function has been running, and whether all its callers have given up.

        The kernels of a function that has returned count as a run, since they too can hang.
        """
        on_gpu = self.transfer_stream.seconds_waited()
        if (running := self._running) is None:
            return on_gpu, False
        since, jobs = running
        is_abandoned = bool(jobs) and all(job.is_abandoned for job in jobs)
        return max(time.monotonic() - since, on_gpu), is_abandoned

    def stop(self) -> None:
        """Any thread may call it."""
        self._stopped = True
        self._queue.put(Job(Action.IDLE, Target()), first=True)

    def run_jobs(self) -> None:
        """Runs on the user's thread until `stop`, or until the function reports a failed world.

        That error is raised and ends the replica, since every later request would fail too.
        """
        while not self._stopped:
            self._run(self._queue.take(_IDLE_PERIOD))

    def _run(self, jobs: list[Job]) -> None:
        if not jobs:
            self._execute(Action.IDLE, jobs)
            return
        first = jobs[0]
        with first.report or _NO_REPORT:
            self._execute(first.action, jobs)
        if first.waiter is not None and self._notifier is not None:
            self._notifier.call_from_thread(_wake, jobs)

    def _execute(self, action: Action, jobs: list[Job]) -> None:
        payloads = [job.payloads.pop() for job in jobs if job.payloads]
        epochs = _healthy_epochs()
        self._running = (began := time.monotonic()), jobs
        outcomes = self._perform(action, [job.target for job in jobs], payloads)
        self._running, duration = None, time.monotonic() - began
        epochs |= _healthy_epochs()  # The function may have created or regrouped a world.
        for job, outcome in zip(jobs, outcomes, strict=True):
            job.outcome, job.duration, job.epochs = outcome, duration, epochs
            try:
                job.completion = _streams.record_completion(outcome)
            except RuntimeError as error:  # One of the function's kernels has failed.
                job.outcome = Failure(raised(f"stage {self._stage}", error))


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.is_done = True
        if job.waiter is not None and not job.waiter.done():
            job.waiter.set_result(None)


def _healthy_epochs() -> dict[mw.World, int]:
    return {world: world.epoch for world in mw.worlds() if world.error is None}
