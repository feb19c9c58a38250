"""What a replica knows of one caller, and of that caller's requests and sessions."""

import asyncio
import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from multiworld.serving._connection import Connection, MessageType, Status, StreamStart
from multiworld.serving._requests import Session

# The longest that a caller whose loop is blocked can delay the function or a drain.
CALLER_TIMEOUT = 1.0


@dataclasses.dataclass(eq=False, slots=True)
class HostedSession:
    caller_number: int
    own_number: int  # Unique among the sessions of all callers.
    onward: Session | None  # Its continuation in the next stage.
    active: asyncio.Task[None] | None = None  # Answers its latest request, until that has ended.


class Credit:
    """The position in a stream up to which the caller has room."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._raised = asyncio.Event()

    def raise_to(self, limit: int) -> None:
        self._limit = max(self._limit, limit)
        self._raised.set()

    async def wait_for(self, position: int) -> None:
        while position >= self._limit:
            self._raised.clear()
            await self._raised.wait()


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    caller: "Caller"
    number: int
    was_lost: bool
    session: HostedSession | None
    start: StreamStart | None
    payloads: list[Any]  # It has one, which is taken out so that no reference to it remains.
    is_movable: bool  # Whether another replica could run it instead.


@dataclasses.dataclass(eq=False)
class Caller:
    connection: Connection
    sent_status: Status | None = None
    status_task: asyncio.Task[None] | None = None
    gone: bool = False
    requests: dict[int, asyncio.Task[None]] = dataclasses.field(default_factory=dict)
    credits: dict[int, Credit] = dataclasses.field(default_factory=dict)  # Of its streams.
    sessions: dict[int, HostedSession] = dataclasses.field(default_factory=dict)
    streams: set[int] = dataclasses.field(default_factory=set)  # Those outside sessions.
    acked: threading.Event = dataclasses.field(default_factory=threading.Event)

    def post(self, *message: Any) -> None:
        if not self.gone:
            self.connection.post(*message)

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
            self.acked.wait(CALLER_TIMEOUT)
