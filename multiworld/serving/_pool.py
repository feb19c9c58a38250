"""The caller's side of its connections: load balancing, back-pressure and retries."""

import asyncio
import collections
import dataclasses
import itertools
import random
from collections.abc import Callable
from typing import Any

from multiworld.serving._connection import (
    ERROR_TYPES,
    Connection,
    MessageType,
    Status,
    invalid_message,
    is_refusal,
)
from multiworld.serving._errors import GivenUpError, ServingError, StageError

TRIES = 3

# Limits the losses that are not charged as tries: a request can also kill a replica before the
# function sees it, for instance by filling its memory.
_LOSSES_PER_TRY = 4

# A replica whose function fails at once looks idle, and would draw most requests. So it is ejected
# after some failures in a row, for a time that doubles with each further one. The first times are
# short, since the requests may be at fault and not the replica.
_FAILURES_TO_EJECT = 3
_MIN_EJECTION = 0.01
_MAX_EJECTION = 1.0


@dataclasses.dataclass(eq=False, slots=True)
class _Request:
    number: int
    payload: Any
    answer: asyncio.Future[Any]
    replica: "_Replica | None" = None
    losses: int = 0  # How many replicas were lost while they had this request.
    tries: int = 0  # How many of those losses this request may have caused.
    isolated: bool = False  # Whether it must be the only request on its connection.
    refused_by: tuple[str, ...] = ()  # The ids of replicas whose connections could not carry it.


@dataclasses.dataclass(eq=False, slots=True)
class _Replica:
    connection: Connection
    status: Status = dataclasses.field(default_factory=Status)
    requests: dict[int, _Request] = dataclasses.field(default_factory=dict)
    running: int | None = None  # From its latest RUNNING message.
    failures: int = 0  # Consecutive failures of its function.
    ejection: asyncio.TimerHandle | None = None
    last_used: float = dataclasses.field(default_factory=random.random)  # Spreads first choices.

    def is_usable(self) -> bool:
        status = self.status
        return status.window > 0 and status.missing_stage is None and not status.draining

    def is_ejected(self) -> bool:
        """After an ejection, a replica gets one request at a time until its function succeeds."""
        return self.failures >= _FAILURES_TO_EJECT and bool(self.ejection or self.requests)

    def has_room_for(self, request: _Request) -> bool:
        if (first := next(iter(self.requests.values()), None)) is None:
            return True
        return len(self.requests) < self.status.window and not (request.isolated or first.isolated)

    def load(self) -> tuple[int, float]:
        return len(self.requests) + self.status.other_load, self.last_used


class ReplicaPool:
    """The connected replicas of one stage. `on_change` is called if `missing_stage` may differ."""

    def __init__(
        self, stage: int, tries: int, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self._stage = stage
        self._tries = tries
        self._on_change = on_change
        self._replicas: list[_Replica] = []
        self._waiting: collections.OrderedDict[int, _Request] = collections.OrderedDict()
        self._numbers = itertools.count()
        self._dispatches = itertools.count(1)

    @property
    def missing_stage(self) -> int | None:
        """The stage, this one or a later one, that blocks requests because it has no replica."""
        statuses = [each.status for each in self._replicas]
        gaps = [each.missing_stage for each in statuses if each.window and not each.draining]
        return None if None in gaps else max(filter(None, gaps), default=self._stage)

    async def call(self, payload: Any, timeout: float | None = None) -> Any:
        """A TimeoutError or a cancellation also cancels the request at every later stage."""
        loop = asyncio.get_running_loop()
        request = _Request(next(self._numbers), payload, loop.create_future())
        timer = None if timeout is None else loop.call_later(timeout, _expire, request)
        self._waiting[request.number] = request
        self._dispatch()
        try:
            return await request.answer
        finally:
            if timer is not None:
                timer.cancel()
            if self._waiting.pop(request.number, None) is not None and request.isolated:
                self._dispatch()  # This request may have blocked the queue.
            if request.replica is not None:
                request.replica.connection.post(MessageType.CANCEL, request.number)
            del request  # Otherwise an error's traceback forms a cycle that keeps the tensors.

    def fail_waiting(self, message: str) -> None:
        while self._waiting:
            _complete(self._waiting.popitem()[1], error=ServingError(message))

    async def handle(self, connection: Connection) -> None:
        replica = _Replica(connection)
        self._replicas.append(replica)
        cause: str | None = None
        refused = False
        try:
            while replica.requests or not replica.status.draining:
                self._on_message(replica, await connection.recv())
                self._dispatch()
        except Exception as error:
            cause, refused = str(error), is_refusal(error)
            raise
        finally:
            self._replicas.remove(replica)
            for request in reversed(replica.requests.values()):
                request.replica = None
                if request.answer.done():
                    continue
                if cause is None:
                    self._retry(request)
                elif refused:
                    self._on_refusal(request, replica, cause)
                else:
                    self._on_loss(request, replica, cause)
            self._dispatch()
            self._on_change()

    def _dispatch(self) -> None:
        while self._waiting:
            request = next(iter(self._waiting.values()))
            usable = self._usable(request.refused_by) or self._usable()
            usable = [each for each in usable if not each.is_ejected()] or usable
            if not (free := [each for each in usable if each.has_room_for(request)]):
                return
            replica = min(free, key=_Replica.load)
            del self._waiting[request.number]
            request.replica, replica.last_used = replica, next(self._dispatches)
            replica.requests[request.number] = request
            replica.connection.spawn(self._send(replica, request))

    def _usable(self, excluded: tuple[str, ...] = ()) -> list[_Replica]:
        return [r for r in self._replicas if r.is_usable() and r.connection.peer_id not in excluded]

    async def _send(self, replica: _Replica, request: _Request) -> None:
        number, was_lost = request.number, request.losses > 0
        try:
            await replica.connection.send(MessageType.CALL, number, was_lost, request.payload)
        except Exception as error:
            _complete(replica.requests.pop(number, None), error=error.with_traceback(None))
            self._dispatch()

    def _on_message(self, replica: _Replica, message: Any) -> None:
        match message:
            case (MessageType.RESULT, int(number), payload):
                _complete(replica.requests.pop(number, None), payload)
                replica.failures = 0
            case (MessageType.FAILURE, int(number), str(kind), str(text), int(stage)):
                error = ERROR_TYPES[kind](text, stage)
                _complete(replica.requests.pop(number, None), error=error)
                # An error from a later stage means that this replica's function succeeded.
                replica.failures = replica.failures + 1 if stage == self._stage else 0
                if replica.failures >= _FAILURES_TO_EJECT:
                    self._eject(replica)
            case (MessageType.DROPPED, int(number)):
                replica.requests.pop(number, None)
            case (MessageType.RUNNING, int() | None as number):
                replica.running = number
                replica.connection.post(MessageType.ACK)
            case (MessageType.STATUS, int(), int(), int() | None, bool()):
                replica.status = Status(*message[1:])
                self._on_change()
            case _:
                raise invalid_message(message)

    def _eject(self, replica: _Replica) -> None:
        def readmit() -> None:
            replica.ejection = None
            self._dispatch()

        if replica.ejection is not None:
            replica.ejection.cancel()
        doublings = min(replica.failures - _FAILURES_TO_EJECT, 32)
        seconds = min(_MIN_EJECTION * 2**doublings, _MAX_EJECTION)
        replica.ejection = asyncio.get_running_loop().call_later(seconds, readmit)

    def _retry(self, request: _Request) -> None:
        self._waiting[request.number] = request
        self._waiting.move_to_end(request.number, last=False)

    def _on_refusal(self, request: _Request, replica: _Replica, cause: str) -> None:
        """One end aborted the connection over a payload that it cannot accept. Both are alive.

        The abort does not name the request, so each is retried in isolation. If one is refused
        again, another replica may still have more memory or the right settings.
        """
        if request.isolated:
            request.refused_by += (replica.connection.peer_id,)
            if len(request.refused_by) >= self._tries or not self._usable(request.refused_by):
                text = (
                    f"the request or its result could not be carried between stage {self._stage}"
                    f" (rank 0) and its caller (rank 1): {cause}"
                )
                _complete(request, error=StageError(text, self._stage))
                return
        request.isolated = True
        self._retry(request)

    def _on_loss(self, request: _Request, replica: _Replica, cause: str) -> None:
        """Requests that are lost together are retried together, but at most one killed the replica.

        So a replica reports when it runs a once-lost request, and only that one is charged a try.
        First tries are not reported, to keep ordinary traffic cheap, and are always charged. If no
        request was running, a payload in transit may be the cause, so each is retried in isolation.
        """
        request.isolated |= request.losses > 0 and replica.running is None
        request.tries += request.losses == 0 or replica.running == request.number
        request.losses += 1
        if request.tries < self._tries and request.losses < _LOSSES_PER_TRY * self._tries:
            self._retry(request)
            return
        text = (
            f"the request was given up after {request.losses} tries: each time, the replica of"
            f" stage {self._stage} that had it was lost. The last time, {cause}"
        )
        _complete(request, error=GivenUpError(text, self._stage))


def _expire(request: _Request) -> None:
    if not request.answer.done():
        request.answer.set_exception(TimeoutError())


def _complete(request: _Request | None, result: Any = None, error: Exception | None = None) -> None:
    if request is None:
        return
    request.replica = None
    if request.answer.done():
        return
    if error is None:
        request.answer.set_result(result)
    else:
        request.answer.set_exception(error)
