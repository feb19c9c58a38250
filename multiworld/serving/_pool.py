"""The caller's side of its connections: load balancing, back-pressure and retries."""

import asyncio
import collections
import copy
import functools
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from multiworld.serving._connection import (
    ERROR_TYPES,
    Connection,
    Item,
    MessageType,
    Status,
    UnacceptableError,
    invalid_message,
    is_refusal,
)
from multiworld.serving._errors import GivenUpError, ServingError, SessionLostError, StageError
from multiworld.serving._requests import FAILURES_TO_EJECT, RemoteReplica, Request, Session, Stream

TRIES = 3

# Limits the losses that are not charged as tries: a request can also kill a replica before the
# function sees it, for instance by filling its memory.
_LOSSES_PER_TRY = 4

# A replica whose function keeps failing is *ejected*: it is passed over for a time that doubles
# with each further failure. The first ejections are short, since the requests may be at fault and
# not the replica.
_MIN_EJECTION = 0.01
_MAX_EJECTION = 1.0

_SILENCE_PERIOD = 0.5  # A replica's silence is counted in periods, so a blocked loop adds only one.


class ReplicaPool:
    """The connected replicas of one stage. `on_change` is called if a property may differ."""

    def __init__(
        self, stage: int, tries: int, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self._stage = stage
        self._tries = tries
        self._on_change = on_change
        self._replicas: list[RemoteReplica] = []
        self._waiting: collections.OrderedDict[int, Request] = collections.OrderedDict()
        self._numbers = itertools.count()
        self._dispatches = itertools.count(1)

    @property
    def missing_stage(self) -> int | None:
        """The stage, this one or a later one, that blocks requests because it has no replica."""
        statuses = [each.status for each in self._replicas]
        gaps = [each.missing_stage for each in statuses if each.window and not each.draining]
        return None if None in gaps else max(filter(None, gaps), default=self._stage)

    @property
    def batch_room(self) -> int:
        return max((each.status.batch_room for each in self._replicas), default=0)

    async def call(
        self, payload: Any, timeout: float | None = None, session: Session | None = None
    ) -> Any:
        """A TimeoutError or a cancellation abandons the request."""
        request = self._submit(payload, session, None)
        timer = _expire_after(timeout, request)
        try:
            return await request.answer
        finally:
            if timer is not None:
                timer.cancel()
            self.abandon(request)
            del request  # Otherwise an error's traceback forms a cycle that keeps the tensors.

    def open_stream(
        self, payload: Any, session: Session | None, position: int = 0, digest: bytes = b""
    ) -> Request:
        """Starts a stream, after the items that `position` and `digest` describe.

        Read it with `next_item`, and always end with `abandon`.
        """
        stream = Stream(position, digest)
        request = self._submit(payload, session, stream)
        request.answer.add_done_callback(lambda _: stream.changed.set())
        return request

    async def next_item(
        self,
        request: Request,
        timeout: float | None = None,
        on_replayed: Callable[[], Awaitable[None]] | None = None,
    ) -> Item | None:
        """Returns None at the stream's end. An error is raised after the items before it.

        When a resumed stream repeats an item, `timeout` starts again and `on_replayed` is called.
        """
        stream = request.stream
        assert stream is not None
        while not (stream.unread or request.answer.done()):
            timer = _expire_after(timeout, request)
            stream.changed.clear()
            try:
                await stream.changed.wait()
            finally:
                if timer is not None:
                    timer.cancel()
            if on_replayed is not None and not (stream.unread or request.answer.done()):
                await on_replayed()
        if not stream.unread:
            if (error := request.answer.exception()) is not None:
                raise copy.copy(error)  # The original would form a cycle with its traceback.
            return None
        item = stream.unread.popleft()
        if request.replica is not None and stream.raise_limit():
            request.replica.connection.post(MessageType.CREDIT, request.number, stream.limit)
        return item

    def abandon(self, request: Request) -> None:
        """Cancels the request at every stage, unless it has been answered.

        A session's request that has been sent must still reach the last stage, or the stages would
        disagree on the session's history.
        """
        if not (request.answer.cancel() or request.answer.cancelled()):
            request.answer.exception()  # Otherwise asyncio logs an error that nobody has read.
        if (replica := request.replica) is not None:
            has_begun = request.stream is not None and request.stream.position > 0
            if request.session is None or has_begun:
                replica.connection.post(MessageType.CANCEL, request.number)
        elif self._waiting.pop(request.number, None) is not None:
            self._finish(request)
            self._dispatch()  # This request may have blocked the queue.
        elif request.session is not None and request in request.session.queue:
            request.session.queue.remove(request)

    def open_session(self) -> Session:
        return Session(next(self._numbers))

    def close_session(self, session: Session, error: ServingError | None = None) -> None:
        """Frees its state at every stage. Its pending and later requests raise `error`."""
        session.error = session.error or error or ServingError("the session has been closed")
        if session.replica is not None:
            session.replica.connection.post(MessageType.CLOSE, session.number)
            session.leave_replica()
        if session.current is not None:
            session.queue.appendleft(session.current)
            self._waiting.pop(session.current.number, None)
            session.current = None
        while session.queue:
            _complete(session.queue.popleft(), error=copy.copy(session.error))

    def fail_waiting(self, message: str) -> None:
        while self._waiting:
            self._finish(self._waiting.popitem()[1], error=ServingError(message))

    async def handle(self, connection: Connection) -> None:
        replica = RemoteReplica(connection)
        self._replicas.append(replica)
        counting = connection.spawn(self._count_silence(replica))
        cause: str | None = None
        refused = False
        try:
            await connection.listen(functools.partial(self._on_message, replica))
        except Exception as error:
            cause, refused = str(error), is_refusal(error)
            raise
        finally:
            counting.cancel()
            self._remove(replica, cause, refused)

    def _submit(self, payload: Any, session: Session | None, stream: Stream | None) -> Request:
        answer = asyncio.get_running_loop().create_future()
        request = Request(next(self._numbers), payload, answer, session, stream)
        if session is None:
            self._waiting[request.number] = request
        elif session.error is not None:
            _complete(request, error=copy.copy(session.error))
        else:
            session.queue.append(request)
            self._advance(session)
        self._dispatch()
        return request

    def _advance(self, session: Session) -> None:
        if session.current is None and session.queue:
            request = session.current = session.queue.popleft()
            if session.replica is None:
                self._waiting[request.number] = request
            else:
                self._assign(session.replica, request)

    def _finish(
        self, request: Request | None, result: Any = None, error: Exception | None = None
    ) -> None:
        """Ends a request that neither waits nor has a replica any more."""
        if request is None:
            return
        _complete(request, result, error)
        if (session := request.session) is None or session.current is not request:
            return
        session.current = None
        if isinstance(error, SessionLostError):
            self.close_session(session, copy.copy(error))
        elif not session.is_bound:
            session.leave_replica()
        self._advance(session)

    def _dispatch(self) -> None:
        while self._waiting:
            request = next(iter(self._waiting.values()))
            usable = self._usable(request.refused_by) or self._usable()
            usable = [each for each in usable if each.is_healthy()] or usable
            if not (free := [each for each in usable if each.has_room_for(request)]):
                return
            if (session := request.session) is None:
                replica = min(free, key=RemoteReplica.load)
            else:
                replica = session.replica = min(free, key=RemoteReplica.load_with_sessions)
                replica.sessions.add(session)
            replica.in_window[request.number] = self._waiting.pop(request.number)
            replica.last_used = next(self._dispatches)
            self._assign(replica, request)

    def _usable(self, excluded: tuple[str, ...] = ()) -> list[RemoteReplica]:
        return [r for r in self._replicas if r.is_usable() and r.connection.peer_id not in excluded]

    def _assign(self, replica: RemoteReplica, request: Request) -> None:
        request.replica = replica
        replica.requests[number := request.number] = request
        session = None if request.session is None else request.session.number
        start = None if request.stream is None else request.stream.start()
        try:
            replica.connection.post(
                MessageType.CALL, number, request.losses > 0, session, start, request.payload
            )
        except Exception as error:
            # Not at once, since finishing a request can assign the next one.
            loop = request.answer.get_loop()
            loop.call_soon(self._on_unsent, replica, number, error.with_traceback(None))

    def _on_unsent(self, replica: RemoteReplica, number: int, error: Exception) -> None:
        if replica not in self._replicas:  # The request has been retried.
            return
        if isinstance(error, UnacceptableError):
            self._on_declined(replica, number, str(error))
        else:
            self._finish(replica.take(number), error=error)
        self._dispatch()

    def _on_declined(self, replica: RemoteReplica, number: int, reason: str) -> None:
        """The replica cannot take the request and has not run it. Each of the others is tried."""
        if (request := replica.take(number)) is None:
            return
        request.refused_by += (replica.connection.peer_id,)
        is_bound = request.session is not None and request.session.is_bound
        if not is_bound and self._usable(request.refused_by):
            self._retry(request)
        else:
            text = f"stage {self._stage} cannot accept the request: {reason}"
            self._finish(request, error=StageError(text, self._stage))

    def _on_message(self, replica: RemoteReplica, message: Any) -> bool:
        """Returns whether the connection is still needed."""
        match message:
            case (MessageType.RESULT, int() as number, payload):
                self._finish(_bind(replica.take(number)), payload)
                replica.failures = 0
            case (MessageType.ITEM, int(number), bytes(digest), payload):
                self._on_item(replica, replica.requests[number], Item(digest, payload))
            case (MessageType.REPLAYED, int(number)) if stream := replica.requests[number].stream:
                stream.changed.set()
            case (MessageType.FAILURE, int(number), str(kind), str(text), int(stage)):
                error = ERROR_TYPES[kind](text, stage)
                self._finish(_bind(replica.take(number)), error=error)
                # After any other error, this replica's function has succeeded.
                is_own = isinstance(error, StageError) and stage == self._stage
                replica.failures = replica.failures + 1 if is_own else 0
                if replica.failures >= FAILURES_TO_EJECT:
                    self._eject(replica)
            case (MessageType.DROPPED, int(number)):
                self._finish(_bind(replica.take(number)))
            case (MessageType.RETURNED, int(number)):
                self._retry(replica.take(number))
            case (MessageType.DECLINED, int(number), str(reason)):
                self._on_declined(replica, number, reason)
            case (MessageType.RUNNING, int() | None as number):
                replica.running = number
                replica.connection.post(MessageType.ACK)
            case (MessageType.STATUS, int(), int(), int() | None, bool(), bool(), int()):
                self._on_status(replica, Status(*message[1:]))
            case _:
                raise invalid_message(message)
        replica.silence = 0.0
        self._dispatch()
        return replica.is_needed()

    def _on_item(self, replica: RemoteReplica, request: Request, item: Item) -> None:
        if (stream := request.stream) is None or stream.position >= stream.limit:
            raise invalid_message((MessageType.ITEM, request.number))
        stream.add(item)
        _bind(request)
        replica.in_window.pop(request.number, None)
        # A long stream may outlive any number of replicas, as long as it makes progress between.
        request.losses, request.tries = min(request.losses, 1), min(request.tries, 1)
        request.isolated, request.refused_by = False, ()
        if request.session is not None and stream.position == 1 and request.answer.done():
            replica.connection.post(MessageType.CANCEL, request.number)  # `abandon` could not.

    def _on_status(self, replica: RemoteReplica, status: Status) -> None:
        before, replica.status = replica.status, status
        if status != before._replace(other_load=status.other_load):  # No property depends on that.
            self._on_change()
        is_stuck = status.stalled and any(not r.answer.done() for r in replica.in_window.values())
        if is_stuck and any(each.is_healthy() for each in self._usable()):
            replica.connection.post(MessageType.RECALL)

    async def _count_silence(self, replica: RemoteReplica) -> None:
        """A function that hangs with the GIL keeps its replica from reporting the stall."""
        while True:
            await asyncio.sleep(_SILENCE_PERIOD)
            if replica.requests:
                replica.silence += _SILENCE_PERIOD
                self._dispatch()  # If no replica is healthy now, all are used.

    def _eject(self, replica: RemoteReplica) -> None:
        def readmit() -> None:
            replica.ejection = None
            self._dispatch()

        if replica.ejection is not None:
            replica.ejection.cancel()
        doublings = min(replica.failures - FAILURES_TO_EJECT, 32)
        seconds = min(_MIN_EJECTION * 2**doublings, _MAX_EJECTION)
        replica.ejection = asyncio.get_running_loop().call_later(seconds, readmit)

    def _remove(self, replica: RemoteReplica, cause: str | None, refused: bool) -> None:
        """`cause` is None if this caller has closed the connection."""
        self._replicas.remove(replica)
        for session in list(replica.sessions):
            session.leave_replica()
            if session.is_bound:
                reason = cause or "the client was closed"
                text = f"the session has lost its state in stage {self._stage}: {reason}"
                self.close_session(session, SessionLostError(text, self._stage))
        for request in reversed(replica.requests.values()):
            request.replica = None
            if cause is None or request.answer.done():
                self._retry(request)
            elif refused:
                self._on_refusal(request, replica, cause)
            else:
                self._on_loss(request, replica, cause)
        self._dispatch()
        self._on_change()

    def _retry(self, request: Request | None) -> None:
        if request is None or request.answer.done():
            self._finish(request)
            return
        if request.session is not None:
            request.session.leave_replica()
        self._waiting[request.number] = request
        self._waiting.move_to_end(request.number, last=False)

    def _on_refusal(self, request: Request, replica: RemoteReplica, cause: str) -> None:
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
                self._finish(request, error=StageError(text, self._stage))
                return
        request.isolated = True
        self._retry(request)

    def _on_loss(self, request: Request, replica: RemoteReplica, cause: str) -> None:
        """Requests that are lost together are retried together, but at most one killed the replica.

        So a replica reports when it runs a once-lost request, and only that one is charged a try.
        First tries are not reported, to keep ordinary traffic cheap, and are always charged. If no
        request was running, a payload in transit may be the cause, so each is retried in isolation.
        """
        may_be_in_transit = replica.running is None and request.number in replica.in_window
        request.isolated |= request.losses > 0 and may_be_in_transit
        request.tries += request.losses == 0 or replica.running == request.number
        request.losses += 1
        if request.tries < self._tries and request.losses < _LOSSES_PER_TRY * self._tries:
            self._retry(request)
            return
        text = (
            f"the request was given up after {request.losses} tries: each time, the replica of"
            f" stage {self._stage} that had it was lost. The last time, {cause}"
        )
        self._finish(request, error=GivenUpError(text, self._stage))


def _bind(answered: Request | None) -> Request | None:
    """The replica that has answered a request now holds state for its session."""
    if answered is not None and answered.session is not None:
        answered.session.is_bound = True
    return answered


def _expire_after(timeout: float | None, request: Request) -> asyncio.TimerHandle | None:
    if timeout is None:
        return None
    return request.answer.get_loop().call_later(timeout, _expire, request)


def _expire(request: Request) -> None:
    _complete(request, error=TimeoutError())


def _complete(request: Request, result: Any = None, error: Exception | None = None) -> None:
    if request.answer.done():
        return
    if error is None:
        request.answer.set_result(result)
    else:
        request.answer.set_exception(error)
