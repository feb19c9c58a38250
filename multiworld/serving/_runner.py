"""Runs a stage's function on the thread that called `serve`, for an event loop on another thread.

The function thus keeps the user's thread-local state, such as `torch.no_grad()`, and the loop can
transfer the next request and the previous result while the function runs.
"""

import asyncio
import contextlib
import dataclasses
import queue
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

import multiworld as mw
from multiworld._codec.payload import Snapshot
from multiworld.serving import _streams
from multiworld.serving._errors import StageError

# A signal delivered to another thread does not wake the main one, which therefore wakes this often.
_SIGNAL_PERIOD = 0.25

_MAX_ERROR_LENGTH = 2**15


class SuspectResultError(Exception):
    """A world on a GPU broke under the function. An aborted kernel leaves garbage, not an error."""


@dataclasses.dataclass(slots=True)
class _Job:
    request: list[Any]
    context: AbstractContextManager[None]  # Entered around the function.
    done: asyncio.Future[None]
    cancelled: bool = False
    result: Snapshot | None = None
    completion: tuple[torch.device, torch.cuda.Event] | None = None
    # The epoch of each healthy world that the function may have used.
    epochs: dict[mw.World, int] = dataclasses.field(default_factory=dict)
    failure: str | None = None


class Runner:
    def __init__(self, function: Callable[[Any], Any], stage: int, gpu: int | None = None) -> None:
        self.transfer_stream = _streams.TransferStream()
        self._function = function
        self._stage = stage
        self._gpu = gpu
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._slots = asyncio.Semaphore(2)  # One job runs while the next is queued.

    async def run(self, request: list[Any], context: AbstractContextManager[None]) -> Any:
        """Called on the loop. If cancelled, it still waits until the job has run or been skipped.

        The payload is popped from `request`, so that no reference remains here and the function can
        return its tensors without a copy. The result's CUDA tensors are valid on every stream.
        """
        self.transfer_stream.activate_for(request)
        async with self._slots:
            job = _Job(request, context, asyncio.get_running_loop().create_future())
            self._jobs.put(job)
            try:
                await asyncio.shield(job.done)
            except asyncio.CancelledError:
                job.cancelled = True
                await asyncio.shield(job.done)
                raise
        if job.completion is not None:
            self.transfer_stream.activate_for(job.result)
            try:
                await self.transfer_stream.wait_for(*job.completion)
            except RuntimeError as error:  # One of the function's kernels has failed.
                job.failure = self._format(error)
        if job.failure is not None:
            raise StageError(job.failure, self._stage)
        for world, epoch in job.epochs.items():
            on_gpu = world.device is not None and world.device.type == "cuda"
            if on_gpu and (world.error or world.epoch != epoch):
                raise SuspectResultError(f"world {world.name!r} broke while a result was computed")
        return job.result

    def stop(self) -> None:
        self._jobs.put(None)

    def run_jobs(self) -> None:
        """Runs on the user's thread until `stop`, or until the function reports a failed world.

        That error is raised and ends the replica, since every later request would fail too.
        """
        while True:
            try:
                job = self._jobs.get(timeout=_SIGNAL_PERIOD)
            except queue.Empty:
                continue
            if job is None:
                return
            if not job.cancelled:
                self._execute(job)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                job.done.get_loop().call_soon_threadsafe(job.done.set_result, None)
            del job  # Frees its tensors before the wait for the next request.

    def _execute(self, job: _Job) -> None:
        with job.context:
            try:
                self._call_function(job)
            except Exception as error:
                if _is_world_failure(error):
                    raise
                job.failure = self._format(error)

    def _call_function(self, job: _Job) -> None:
        _streams.record_current_stream(job.request)
        job.epochs = _healthy_epochs()
        returned = self._function(job.request.pop())
        try:
            job.result = Snapshot(returned)
            del returned
            _streams.wait_for_copies_to_host(job.result, self._gpu)
            job.result.copy_shared_tensors()  # The next request may reuse a buffer.
        except (TypeError, ValueError) as error:
            job.failure = cannot_send(self._stage, error)
            return
        job.epochs |= _healthy_epochs()  # The function may have created or regrouped a world.
        job.completion = _streams.record_completion(job.result)

    def _format(self, error: Exception) -> str:
        summary = "".join(traceback.format_exception_only(error)).strip()[:_MAX_ERROR_LENGTH]
        trace = "".join(traceback.format_exception(error))[-_MAX_ERROR_LENGTH:]
        return f"stage {self._stage} raised {summary}\n\n{trace}"


def cannot_send(stage: int, error: Exception) -> str:
    return f"stage {stage} returned what cannot be sent: {error}"


def _healthy_epochs() -> dict[mw.World, int]:
    return {world: world.epoch for world in mw.worlds() if world.error is None}


def _is_world_failure(error: BaseException | None) -> bool:
    """Whether `error` reports a failed world, or was raised `from` such an error."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, mw.BrokenWorldError | mw.RegroupError):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False
