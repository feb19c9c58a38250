"""A caller's view of the next stage: where to send each request, and what to do when it is lost."""

import asyncio
import collections
import dataclasses
import itertools
import random
from collections.abc import Callable
from typing import Any

from multiworld.serving._connection import FAILURES, Edge, Say, Status, is_refusal, unexpected
from multiworld.serving._errors import GivenUpError, StageError

TRIES = 3

# A request can also kill a replica before the function sees it, as by filling its memory.
_LOSSES_PER_TRY = 4

# A replica whose function fails at once looks idle, and would draw most requests. So it is ejected
# after some failures in a row, for a time that doubles with each further one. The first times are
# short, since the requests may be at fault and not the replica.
_FAILURES_TO_EJECT = 3
_FIRST_EJECTION = 0.01
_LONGEST_EJECTION = 1.0


@dataclasses.dataclass(eq=False, slots=True)
class _Request:
    number: int
    payload: Any
    answer: asyncio.Future[Any]
    replica: "_Replica | None" = None
    losses: int = 0
    tries: int = 0  # The losses that it may have caused.
    isolated: bool = False  # Whether it may share an edge with no other request.
    refused_by: tuple[str, ...] = ()  # The replicas whose edges could not carry it.


@dataclasses.dataclass(eq=False, slots=True)
class _Replica:
    edge: Edge
    status: Status = dataclasses.field(default_factory=Status)
    requests: dict[int, _Request] = dataclasses.field(default_factory=dict)
    running: int | None = None
    failures: int = 0  # Of its function, since that last returned.
    ejection: asyncio.TimerHandle | None = None
    last_used: float = dataclasses.field(default_factory=random.random)  # Callers start apart.

    def is_usable(self) -> bool:
        return self.status.window > 0 and self.status.missing is None and not self.status.draining

    def is_ejected(self) -> bool:
        """When its time is up, it gets one request at a time until its function returns."""
        return self.failures >= _FAILURES_TO_EJECT and bool(self.ejection or self.requests)

    def has_room_for(self, request: _Request) -> bool:
        if (first := next(iter(self.requests.values()), None)) is None:
            return True
        return len(self.requests) < self.status.window and not (request.isolated or first.isolated)

    def load(self) -> tuple[int, float]:
        return len(self.requests) + self.status.others, self.last_used


class Pool:
    """The replicas of one stage that this member has an edge to.

    `on_change` is called when `missing` may have changed.
    """

    def __init__(self, stage: int, tries: int, on_change: Callable[[], None] | None = None) -> None:
        self._stage = stage
        self._tries = tries
        self._on_change = on_change
        self._replicas: list[_Replica] = []
        self._waiting: collections.OrderedDict[int, _Request] = collections.OrderedDict()
        self._numbers = itertools.count()
        self._turns = itertools.count(1)

    @property
    def missing(self) -> int | None:
        """The stage, from this one on, that stops requests because it has no replica."""
        statuses = [each.status for each in self._replicas]
        gaps = [status.missing for status in statuses if status.window and not status.draining]
        return None if None in gaps else max(filter(None, gaps), default=self._stage)

    async def call(self, payload: Any, timeout: float | None = None) -> Any:
        """A TimeoutError, or a cancellation, cancels the request at every later stage."""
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
                self._dispatch()  # It may have held up those behind it.
            if request.replica is not None:
                request.replica.edge.post(Say.CANCEL, request.number)
            del request  # Or an error's traceback would close a cycle, and keep the tensors.

    def fail_waiting(self, error: Callable[[], Exception]) -> None:
        while self._waiting:
            _settle(self._waiting.popitem()[1], error=error())

    async def attend(self, edge: Edge) -> None:
        replica = _Replica(edge)
        self._replicas.append(replica)
        cause: str | None = None
        refused = False
        try:
            while replica.requests or not replica.status.draining:
                self._hear(replica, await edge.recv())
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
                    self._after_refusal(request, replica, cause)
                else:
                    self._after_loss(request, replica, cause)
            self._dispatch()
            self._changed()

    def _dispatch(self) -> None:
        while self._waiting:
            request = next(iter(self._waiting.values()))
            usable = self._untried(request) or [r for r in self._replicas if r.is_usable()]
            usable = [each for each in usable if not each.is_ejected()] or usable
            if not (free := [each for each in usable if each.has_room_for(request)]):
                return
            replica = min(free, key=_Replica.load)
            del self._waiting[request.number]
            request.replica, replica.last_used = replica, next(self._turns)
            replica.requests[request.number] = request
            replica.edge.spawn(self._send(replica, request))

    def _untried(self, request: _Request) -> list[_Replica]:
        refused = request.refused_by
        return [r for r in self._replicas if r.is_usable() and r.edge.peer not in refused]

    async def _send(self, replica: _Replica, request: _Request) -> None:
        try:
            await replica.edge.send(Say.CALL, request.number, request.losses > 0, request.payload)
        except Exception as unfit:
            _settle(replica.requests.pop(request.number, None), error=unfit.with_traceback(None))
            self._dispatch()

    def _hear(self, replica: _Replica, message: Any) -> None:
        match message:
            case (Say.RESULT, int(number), payload):
                _settle(replica.requests.pop(number, None), payload)
                replica.failures = 0
            case (Say.FAILURE, int(number), str(kind), str(text), int(stage)):
                error = FAILURES[kind](text, stage)
                _settle(replica.requests.pop(number, None), error=error)
                # An error from a later stage means that this replica's function has returned.
                replica.failures = replica.failures + 1 if stage == self._stage else 0
                if replica.failures >= _FAILURES_TO_EJECT:
                    self._eject(replica)
            case (Say.DROPPED, int(number)):
                replica.requests.pop(number, None)
            case (Say.RUNNING, int() | None as number):
                replica.running = number
                replica.edge.post(Say.NOTED)
            case (Say.STATUS, int(window), int(others), int() | None as missing, bool(draining)):
                replica.status = Status(window, others, missing, draining)
                self._changed()
            case _:
                raise unexpected(message)

    def _eject(self, replica: _Replica) -> None:
        def readmit() -> None:
            replica.ejection = None
            self._dispatch()

        if replica.ejection is not None:
            replica.ejection.cancel()
        doublings = min(replica.failures - _FAILURES_TO_EJECT, 32)
        seconds = min(_FIRST_EJECTION * 2**doublings, _LONGEST_EJECTION)
        replica.ejection = asyncio.get_running_loop().call_later(seconds, readmit)

    def _retry(self, request: _Request) -> None:
        self._waiting[request.number] = request
        self._waiting.move_to_end(request.number, last=False)

    def _after_refusal(self, request: _Request, replica: _Replica, cause: str) -> None:
        """An end aborts its edge over a payload that it cannot accept, and both ends live on.

        The abort does not say which request that was, so each is sent again by itself. If that
        fails too, another replica may still have more memory, or the right settings.
        """
        if request.isolated:
            request.refused_by += (replica.edge.peer,)
            if len(request.refused_by) >= self._tries or not self._untried(request):
                text = (
                    f"the request or its result could not be carried between stage {self._stage}"
                    f" (rank 0) and its caller (rank 1): {cause}"
                )
                _settle(request, error=StageError(text, self._stage))
                return
        request.isolated = True
        self._retry(request)

    def _after_loss(self, request: _Request, replica: _Replica, cause: str) -> None:
        """Requests that are lost together are retried together, and only one may be the killer.

        So a replica says when it runs one that was lost before, and the others are not charged. It
        does not for a first try, which keeps that cost away from ordinary traffic. If none was
        running, a payload on its way may be the killer, and each is sent again by itself.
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
        _settle(request, error=GivenUpError(text, self._stage))

    def _changed(self) -> None:
        if self._on_change is not None:
            self._on_change()


def _expire(request: _Request) -> None:
    if not request.answer.done():
        request.answer.set_exception(TimeoutError())


def _settle(request: _Request | None, result: Any = None, error: Exception | None = None) -> None:
    if request is None:
        return
    request.replica = None
    if request.answer.done():
        return
    if error is None:
        request.answer.set_result(result)
    else:
        request.answer.set_exception(error)
