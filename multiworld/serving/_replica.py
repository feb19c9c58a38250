"""One replica's side of its edges: takes requests, has them run, passes them on and answers."""

import asyncio
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

from multiworld.serving._connection import Edge, Say, Status, unexpected
from multiworld.serving._errors import ServingError, StageError
from multiworld.serving._pool import Pool
from multiworld.serving._runner import Runner, SuspectResultError, cannot_send

# Changes of load are gathered this long for each caller, which bounds the rate of STATUS messages.
_STATUS_DELAY = 0.005
# A caller whose loop is blocked must not hold up the function, or a drain, for longer than this.
_CALLER_PATIENCE = 1.0


@dataclasses.dataclass(eq=False)
class _Caller:
    edge: Edge
    told: Status | None = None
    telling: asyncio.Task[None] | None = None
    gone: bool = False
    requests: dict[int, asyncio.Task[None]] = dataclasses.field(default_factory=dict)
    noted: threading.Event = dataclasses.field(default_factory=threading.Event)

    @contextlib.contextmanager
    def watching(self, number: int, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """On the function's thread. The caller then knows whom to blame if this process dies."""
        self._report(number, loop)
        yield
        self._report(None, loop)

    def _report(self, running: int | None, loop: asyncio.AbstractEventLoop) -> None:
        self.noted.clear()
        if self.gone:
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self.edge.post, Say.RUNNING, running)
            self.noted.wait(_CALLER_PATIENCE)


class Replica:
    """Belongs to the event loop's thread. `next_stage` is None in the last stage."""

    def __init__(self, runner: Runner, stage: int, stages: int, window: int, tries: int) -> None:
        self.next_stage = Pool(stage + 1, tries, self._tell_soon) if stage + 1 < stages else None
        self._runner = runner
        self._stage = stage
        self._window = window
        self._callers: list[_Caller] = []
        self._load = 0
        self._draining = False
        self._telling: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    async def attend(self, edge: Edge) -> None:
        caller = _Caller(edge)
        self._callers.append(caller)
        try:
            self._tell()
            while True:
                self._hear(caller, await edge.recv())
        finally:
            self._callers.remove(caller)
            for task in caller.requests.values():
                task.cancel()
            caller.gone = True
            caller.noted.set()
            self._changed.set()

    async def drain(self) -> None:
        """Callers hang up once they have heard, and have all their answers."""
        self._draining = True
        self._tell()
        with contextlib.suppress(asyncio.TimeoutError):
            while self._callers:
                self._changed.clear()
                patience = None if self._load else _CALLER_PATIENCE
                await asyncio.wait_for(self._changed.wait(), patience)

    def _hear(self, caller: _Caller, message: Any) -> None:
        match message:
            case (Say.CALL, int(number), bool(suspect), payload) if number not in caller.requests:
                task = caller.edge.spawn(self._answer(caller, number, suspect, [payload]))
                task.add_done_callback(functools.partial(self._release, caller, number))
                caller.requests[number] = task
                self._count(+1)
            case (Say.CANCEL, int(number)):
                if number in caller.requests:
                    caller.requests[number].cancel()
            case (Say.NOTED,):
                caller.noted.set()
            case _:
                raise unexpected(message)

    async def _answer(
        self, caller: _Caller, number: int, suspect: bool, request: list[Any]
    ) -> None:
        loop = asyncio.get_running_loop()
        around = caller.watching(number, loop) if suspect else contextlib.nullcontext()
        try:
            payload = await self._runner.run(request, around)
            if self.next_stage is not None:
                payload = await self.next_stage.call(payload)
                self._runner.transfers.start_for(payload)
            await caller.edge.send(Say.RESULT, number, payload)
            return
        except SuspectResultError as error:
            caller.edge.abort(str(error))  # The caller then sends its requests again.
            return
        except ServingError as error:
            failure = type(error).__name__, str(error), error.stage
        except Exception as unfit:
            failure = StageError.__name__, cannot_send(self._stage, unfit), self._stage
        await caller.edge.send(Say.FAILURE, number, *failure)

    def _release(self, caller: _Caller, number: int, task: asyncio.Task[None]) -> None:
        del caller.requests[number]
        if task.cancelled() and not caller.gone:
            caller.edge.post(Say.DROPPED, number)
        self._count(-1)

    def _count(self, change: int) -> None:
        self._load += change
        self._changed.set()
        # A caller that is alone knows the load, and is told nothing.
        if any(self._status_for(caller) != caller.told for caller in self._callers):
            self._tell_soon()

    def _status_for(self, caller: _Caller) -> Status:
        missing = None if self.next_stage is None else self.next_stage.missing
        return Status(self._window, self._load - len(caller.requests), missing, self._draining)

    def _tell_soon(self) -> None:
        if self._telling is None:
            delay = _STATUS_DELAY * len(self._callers)
            self._telling = asyncio.get_running_loop().call_later(delay, self._tell)

    def _tell(self) -> None:
        if self._telling is not None:
            self._telling.cancel()
            self._telling = None
        for caller in self._callers:
            idle = caller.telling is None or caller.telling.done()
            if idle and self._status_for(caller) != caller.told:
                caller.telling = caller.edge.spawn(self._bring_up_to_date(caller))

    async def _bring_up_to_date(self, caller: _Caller) -> None:
        """One message at a time, so that they do not pile up for a caller whose loop is blocked."""
        while (status := self._status_for(caller)) != caller.told:
            caller.told = status
            await caller.edge.send(Say.STATUS, *status)
