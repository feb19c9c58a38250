"""The replica's side of its connections: runs each request, forwards the result and answers."""

import asyncio
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

from multiworld.serving._connection import Connection, MessageType, Status, invalid_message
from multiworld.serving._errors import ServingError, StageError
from multiworld.serving._pool import ReplicaPool
from multiworld.serving._runner import Runner, SuspectResultError, cannot_send

# Load changes are batched for this long per caller, which bounds the rate of STATUS messages.
_STATUS_DELAY = 0.005
# The longest that a caller whose loop is blocked can delay the function or a drain.
_CALLER_TIMEOUT = 1.0


@dataclasses.dataclass(eq=False)
class _Caller:
    connection: Connection
    sent_status: Status | None = None
    status_task: asyncio.Task[None] | None = None
    gone: bool = False
    requests: dict[int, asyncio.Task[None]] = dataclasses.field(default_factory=dict)
    acked: threading.Event = dataclasses.field(default_factory=threading.Event)

    @contextlib.contextmanager
    def report_running(self, number: int, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Tells the caller which request to blame if this process dies inside the block."""
        self._send_running(number, loop)
        yield
        self._send_running(None, loop)

    def _send_running(self, number: int | None, loop: asyncio.AbstractEventLoop) -> None:
        """Runs on the function's thread, and blocks until the caller acknowledges the message."""
        self.acked.clear()
        if self.gone:
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self.connection.post, MessageType.RUNNING, number)
            self.acked.wait(_CALLER_TIMEOUT)


class Replica:
    """Belongs to the event loop's thread. `next_stage` is None in the last stage."""

    def __init__(self, runner: Runner, stage: int, stages: int, window: int, tries: int) -> None:
        is_last = stage + 1 == stages
        self.next_stage = None if is_last else ReplicaPool(stage + 1, tries, self._publish_soon)
        self._runner = runner
        self._stage = stage
        self._window = window
        self._callers: list[_Caller] = []
        self._load = 0
        self._draining = False
        self._publish_timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    async def handle(self, connection: Connection) -> None:
        caller = _Caller(connection)
        self._callers.append(caller)
        try:
            self._publish_status()
            while True:
                self._on_message(caller, await connection.recv())
        finally:
            self._callers.remove(caller)
            for task in caller.requests.values():
                task.cancel()
            caller.gone = True
            caller.acked.set()
            self._changed.set()

    async def drain(self) -> None:
        """Announces the drain. Each caller then disconnects once it has all its answers."""
        self._draining = True
        self._publish_status()
        with contextlib.suppress(asyncio.TimeoutError):
            while self._callers:
                self._changed.clear()
                timeout = None if self._load else _CALLER_TIMEOUT
                await asyncio.wait_for(self._changed.wait(), timeout)

    def _on_message(self, caller: _Caller, message: Any) -> None:
        match message:
            case (MessageType.CALL, int(number), bool(lost), data) if number not in caller.requests:
                task = caller.connection.spawn(self._answer(caller, number, lost, [data]))
                task.add_done_callback(functools.partial(self._on_done, caller, number))
                caller.requests[number] = task
                self._add_load(+1)
            case (MessageType.CANCEL, int(number)):
                if number in caller.requests:
                    caller.requests[number].cancel()
            case (MessageType.ACK,):
                caller.acked.set()
            case _:
                raise invalid_message(message)

    async def _answer(self, caller: _Caller, number: int, lost: bool, request: list[Any]) -> None:
        loop = asyncio.get_running_loop()
        context = caller.report_running(number, loop) if lost else contextlib.nullcontext()
        try:
            payload = await self._runner.run(request, context)
            if self.next_stage is not None:
                payload = await self.next_stage.call(payload)
                self._runner.transfer_stream.activate_for(payload)
            await caller.connection.send(MessageType.RESULT, number, payload)
            return
        except SuspectResultError as error:
            caller.connection.abort(str(error))  # The caller then retries its requests.
            return
        except ServingError as error:
            failure = type(error).__name__, str(error), error.stage
        except Exception as error:
            failure = StageError.__name__, cannot_send(self._stage, error), self._stage
        await caller.connection.send(MessageType.FAILURE, number, *failure)

    def _on_done(self, caller: _Caller, number: int, task: asyncio.Task[None]) -> None:
        del caller.requests[number]
        if task.cancelled() and not caller.gone:
            caller.connection.post(MessageType.DROPPED, number)
        self._add_load(-1)

    def _add_load(self, change: int) -> None:
        self._load += change
        self._changed.set()
        # A status counts only the other callers' load, so a sole caller gets no updates.
        if any(self._status_for(caller) != caller.sent_status for caller in self._callers):
            self._publish_soon()

    def _status_for(self, caller: _Caller) -> Status:
        missing = None if self.next_stage is None else self.next_stage.missing_stage
        return Status(self._window, self._load - len(caller.requests), missing, self._draining)

    def _publish_soon(self) -> None:
        if self._publish_timer is None:
            delay = _STATUS_DELAY * len(self._callers)
            self._publish_timer = asyncio.get_running_loop().call_later(delay, self._publish_status)

    def _publish_status(self) -> None:
        if self._publish_timer is not None:
            self._publish_timer.cancel()
            self._publish_timer = None
        for caller in self._callers:
            idle = caller.status_task is None or caller.status_task.done()
            if idle and self._status_for(caller) != caller.sent_status:
                caller.status_task = caller.connection.spawn(self._send_status(caller))

    async def _send_status(self, caller: _Caller) -> None:
        """Sends one message at a time, so that none pile up for a caller whose loop is blocked."""
        while (status := self._status_for(caller)) != caller.sent_status:
            caller.sent_status = status
            await caller.connection.send(MessageType.STATUS, *status)
