"""What a caller knows of its requests, streams and sessions, and of the replicas that have them."""

import asyncio
import collections
import dataclasses
import random
from typing import Any

from multiworld.serving._connection import (
    STALL_TIME,
    STREAM_WINDOW,
    Connection,
    Item,
    Status,
    StreamStart,
)
from multiworld.serving._errors import ServingError

# A replica whose function fails at once looks idle, and would draw most requests. So it is ejected
# after this many failures in a row.
FAILURES_TO_EJECT = 3


@dataclasses.dataclass(eq=False, slots=True)
class Stream:
    """The items that have arrived, from all the replicas that have had the request."""

    position: int  # How many items have arrived.
    digest: bytes
    limit: int = 0  # The position at which the replica was last told to wait for a CREDIT.
    unread: collections.deque[Item] = dataclasses.field(default_factory=collections.deque)
    changed: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)

    def start(self) -> StreamStart:
        """Always allows one item, since a stream counts against the window until its first item."""
        self.limit = max(self._room(), self.position + 1)
        return StreamStart(self.position, self.digest, self.limit)

    def add(self, item: Item) -> None:
        self.position, self.digest = self.position + 1, item.digest
        self.unread.append(item)
        self.changed.set()

    def raise_limit(self) -> bool:
        """Returns whether enough has been read to be worth a message."""
        if is_due := self._room() >= self.limit + STREAM_WINDOW // 2:
            self.limit = self._room()
        return is_due

    def _room(self) -> int:
        return self.position - len(self.unread) + STREAM_WINDOW


@dataclasses.dataclass(eq=False, slots=True)
class Session:
    """Its requests are sent one at a time, so that every stage runs them in the same order."""

    number: int
    replica: "RemoteReplica | None" = None
    is_bound: bool = False  # Whether `replica` has answered. Until then another can take over.
    current: "Request | None" = None
    queue: "collections.deque[Request]" = dataclasses.field(default_factory=collections.deque)
    error: ServingError | None = None  # Why it takes no more requests.

    def leave_replica(self) -> None:
        if self.replica is not None:
            self.replica.sessions.discard(self)
            self.replica = None


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    number: int
    payload: Any
    answer: asyncio.Future[Any]
    session: Session | None = None
    stream: Stream | None = None
    replica: "RemoteReplica | None" = None
    losses: int = 0  # How many replicas were lost while they had this request.
    tries: int = 0  # How many of those losses this request may have caused.
    isolated: bool = False  # Whether it must be the only request in its replica's window.
    refused_by: tuple[str, ...] = ()  # The ids of replicas that could not accept it.


@dataclasses.dataclass(eq=False, slots=True)
class RemoteReplica:
    connection: Connection
    status: Status = dataclasses.field(default_factory=Status)
    requests: dict[int, Request] = dataclasses.field(default_factory=dict)
    # Those that count against `status.window`. A stream that has begun does not, as its reader may
    # wait for another request. Nor does a request of a bound session, which can go nowhere else.
    in_window: dict[int, Request] = dataclasses.field(default_factory=dict)
    sessions: set[Session] = dataclasses.field(default_factory=set)
    running: int | None = None  # From its latest RUNNING message.
    failures: int = 0  # Consecutive failures of its function.
    ejection: asyncio.TimerHandle | None = None
    silence: float = 0.0  # For how long it has had requests and sent nothing.
    last_used: float = dataclasses.field(default_factory=random.random)  # Spreads first choices.

    def is_usable(self) -> bool:
        status = self.status
        return status.window > 0 and status.missing_stage is None and not status.draining

    def is_healthy(self) -> bool:
        """After an ejection, a replica gets one request at a time until its function succeeds."""
        is_ejected = self.failures >= FAILURES_TO_EJECT and bool(self.ejection or self.in_window)
        return not (is_ejected or self.status.stalled or self.silence > STALL_TIME)

    def is_needed(self) -> bool:
        return bool(self.requests or self.sessions) or not self.status.draining

    def has_room_for(self, request: Request) -> bool:
        if (first := next(iter(self.in_window.values()), None)) is None:
            return True
        is_full = len(self.in_window) >= self.status.window
        return not (is_full or request.isolated or first.isolated)

    def load(self) -> tuple[int, float]:
        return len(self.requests) + self.status.other_load, self.last_used

    def load_with_sessions(self) -> tuple[int, float]:
        return len(self.requests) + len(self.sessions) + self.status.other_load, self.last_used

    def take(self, number: int) -> Request | None:
        self.in_window.pop(number, None)
        if (request := self.requests.pop(number, None)) is not None:
            request.replica = None
        return request
