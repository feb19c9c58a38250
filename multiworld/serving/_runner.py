"""Runs a stage's function on the thread that called `serve`, for an event loop on another.

That way the function keeps what the user has set for the thread, such as `torch.no_grad()`, and the
loop moves the next request and the last result while it runs.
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

from multiworld._codec.payload import Snapshot
from multiworld.serving import _results, _streams
from multiworld.serving._errors import StageError

# A signal that another thread takes does not end the main thread's wait, so it looks up this often.
_SIGNAL_PERIOD = 0.25

_LONGEST_TEXT = 2**15


class SuspectResultError(Exception):
    """The function returned, but a world that it may have used on a GPU has broken meanwhile."""


@dataclasses.dataclass(slots=True)
class _Job:
    request: list[Any]
    around: AbstractContextManager[None]
    done: asyncio.Future[None]
    wanted: bool = True
    result: Snapshot | None = None
    completion: tuple[torch.device, torch.cuda.Event] | None = None
    worlds: _results.GpuWorlds | None = None
    failure: str | None = None


class Runner:
    def __init__(self, function: Callable[[Any], Any], stage: int, gpu: int | None = None) -> None:
        self.transfers = _streams.TransferStream()
        self._function = function
        self._stage = stage
        self._gpu = gpu
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._places = asyncio.Semaphore(2)  # One job runs, and the next is at hand.

    async def run(self, request: list[Any], around: AbstractContextManager[None]) -> Any:
        """For the loop. A cancelled call ends only once the function is clear of it.

        The payload is taken out of `request`, so that no reference to it is left here and the
        function can return its tensors without a copy. The CUDA tensors of the result are complete,
        and so valid on every stream.
        """
        self.transfers.start_for(request)
        async with self._places:
            job = _Job(request, around, asyncio.get_running_loop().create_future())
            self._jobs.put(job)
            try:
                await asyncio.shield(job.done)
            except asyncio.CancelledError:
                job.wanted = False
                await asyncio.shield(job.done)
                raise
        if job.completion is not None:
            self.transfers.start_for(job.result)
            try:
                await self.transfers.wait_for(*job.completion)
            except RuntimeError as error:  # One of the function's kernels has failed.
                job.failure = self._describe(error)
        if job.failure is not None:
            raise StageError(job.failure, self._stage)
        if job.worlds is not None and (world := job.worlds.first_broken()) is not None:
            raise SuspectResultError(f"world {world.name!r} broke while a result was computed")
        return job.result

    def stop(self) -> None:
        self._jobs.put(None)

    def work(self) -> None:
        """For the user's thread, until `stop`. Raises the function's error if a world has failed.

        That ends the replica, since every later request would fail in the same way.
        """
        while True:
            try:
                job = self._jobs.get(timeout=_SIGNAL_PERIOD)
            except queue.Empty:
                continue
            if job is None:
                return
            if job.wanted:
                self._do(job)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                job.done.get_loop().call_soon_threadsafe(job.done.set_result, None)
            del job  # Its tensors need not stay until the next request.

    def _do(self, job: _Job) -> None:
        with job.around:
            try:
                self._compute(job)
            except Exception as error:
                if _results.is_world_failure(error):
                    raise
                job.failure = self._describe(error)

    def _compute(self, job: _Job) -> None:
        _streams.use_on_current_stream(job.request)
        job.worlds = _results.GpuWorlds()
        returned = self._function(job.request.pop())
        try:
            job.result = Snapshot(returned)
            del returned
            _streams.wait_for_copies_to_host(job.result, self._gpu)
            job.result.copy_shared_tensors()  # The next request may reuse a buffer.
        except (TypeError, ValueError) as unfit:
            job.failure = cannot_send(self._stage, unfit)
            return
        job.worlds.note_return()
        job.completion = _streams.record_completion(job.result)

    def _describe(self, error: Exception) -> str:
        summary = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_TEXT]
        trace = "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]
        return f"stage {self._stage} raised {summary}\n\n{trace}"


def cannot_send(stage: int, unfit: Exception) -> str:
    return f"stage {stage} returned what cannot be sent: {unfit}"
