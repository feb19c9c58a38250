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

from multiworld.serving._errors import StageError

# A signal that another thread takes does not end the main thread's wait, so it looks up this often.
_SIGNAL_PERIOD = 0.25

_LONGEST_TEXT = 2**15


@dataclasses.dataclass(slots=True)
class _Job:
    payload: Any
    around: AbstractContextManager[None]
    done: asyncio.Future[None]
    wanted: bool = True
    result: Any = None
    failure: str | None = None


class Runner:
    def __init__(self, function: Callable[[Any], Any], stage: int) -> None:
        self._function = function
        self._stage = stage
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._places = asyncio.Semaphore(2)  # One job runs, and the next is at hand.

    async def run(self, payload: Any, around: AbstractContextManager[None]) -> Any:
        """For the loop. A cancelled call ends only once the function is clear of it."""
        async with self._places:
            job = _Job(payload, around, asyncio.get_running_loop().create_future())
            self._jobs.put(job)
            try:
                await asyncio.shield(job.done)
            except asyncio.CancelledError:
                job.wanted = False
                await asyncio.shield(job.done)
                raise
        if job.failure is not None:
            raise StageError(job.failure, self._stage)
        return job.result

    def stop(self) -> None:
        self._jobs.put(None)

    def work(self) -> None:
        """For the user's thread, until `stop`."""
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
                job.result = self._function(job.payload)
            except Exception as error:
                summary = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_TEXT]
                trace = "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]
                job.failure = f"stage {self._stage} raised {summary}\n\n{trace}"
