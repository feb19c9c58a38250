"""The replica's side of its connections: accepts requests and sessions, and reports its status."""

import asyncio
import contextlib
import functools
import itertools
from typing import Any

from multiworld.serving._answers import Responder
from multiworld.serving._callers import CALLER_TIMEOUT, Call, Caller, Credit, HostedSession
from multiworld.serving._connection import (
    STALL_TIME,
    Connection,
    MessageType,
    Status,
    StreamStart,
    invalid_message,
)
from multiworld.serving._function import Action, Target
from multiworld.serving._pool import ReplicaPool
from multiworld.serving._runner import RecalledError, Runner

MAX_SESSIONS = 1024

_WINDOW_PER_STAGE = 8
# Load changes are batched for this long per caller, which bounds the rate of STATUS messages.
_STATUS_DELAY = 0.005
# How often a replica looks for a stall.
_WATCH_PERIOD = 0.25
# After this many periods, which take well under STALL_TIME, a replica repeats its status to show
# waiting callers that it still responds. During a stall it does so in every period, so that they
# recall their requests.
_PERIODS_PER_REPEAT = 4


class Replica:
    """Belongs to the event loop's thread. `next_stage` is None in the last stage.

    `window` is the `max_pending` of `serve`. Its default leaves room for every stage from this one
    on, and for their batches.
    """

    def __init__(
        self,
        runner: Runner,
        stage: int,
        stages: int,
        window: int | None,
        tries: int,
        max_batch: int | None = None,
        max_sessions: int = MAX_SESSIONS,
    ) -> None:
        is_last = stage + 1 == stages
        self.next_stage = None if is_last else ReplicaPool(stage + 1, tries, self._publish_soon)
        self._runner = runner
        self._responder = Responder(runner, stage, self.next_stage)
        self._given_window = window
        self._default_window = _WINDOW_PER_STAGE * (stages - stage)
        self._batch_room = 2 * (max_batch or 0)  # One batch runs while the next arrives.
        self._max_sessions = max_sessions
        self._callers: list[Caller] = []
        self._session_numbers = itertools.count()
        self._load = 0
        self._draining = False
        self._stalled = False
        self._publish_timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    async def handle(self, connection: Connection) -> None:
        caller = Caller(connection)
        self._callers.append(caller)
        try:
            self._publish_status()
            await connection.listen(functools.partial(self._on_message, caller))
        finally:
            self._callers.remove(caller)
            for task in caller.requests.values():
                task.cancel()
            for session in caller.sessions.values():
                self._free_when_idle(session)
            caller.sessions.clear()
            caller.gone = True
            caller.acked.set()
            self._changed.set()

    async def drain(self) -> None:
        """Announces the drain. Each caller disconnects once it has no request or session here."""
        self._draining = True
        self._publish_status()
        with contextlib.suppress(asyncio.TimeoutError):
            while self._callers:
                self._changed.clear()
                is_busy = self._load or any(caller.sessions for caller in self._callers)
                await asyncio.wait_for(self._changed.wait(), None if is_busy else CALLER_TIMEOUT)

    async def watch(self, hang_timeout: float) -> None:
        """Reports stalls to the callers. Returns once the function has run for `hang_timeout`."""
        for period in itertools.count():
            await asyncio.sleep(_WATCH_PERIOD)
            seconds, is_abandoned = self._runner.current_run()
            if seconds > hang_timeout:
                return
            # A run whose callers have all given up counts as a stall after only one period.
            self._stalled = seconds > (_WATCH_PERIOD if is_abandoned else STALL_TIME)
            for caller in self._callers:
                if caller.requests and (self._stalled or period % _PERIODS_PER_REPEAT == 0):
                    caller.sent_status = None
            self._publish_status()

    def _on_message(self, caller: Caller, message: Any) -> bool:
        match message:
            case (
                MessageType.CALL,
                int() as number,
                bool() as was_lost,
                int() | None as session,
                None | (int(), bytes(), int()) as start,
                payload,
            ) if number not in caller.requests:
                is_movable = session not in caller.sessions
                start = None if start is None else StreamStart(*start)
                # A stream that resumes is always taken, since its first run may still count here.
                is_new_stream = start is not None and start.position == 0
                if is_movable and (session is not None or is_new_stream) and self._is_full():
                    reason = f"the replica has reached its max_sessions of {self._max_sessions}"
                    caller.post(MessageType.DECLINED, number, reason)
                    return True
                hosted = None if session is None else self._session(caller, session)
                self._accept(Call(caller, number, was_lost, hosted, start, [payload], is_movable))
            case (MessageType.CREDIT, int(number), int(limit)):
                if number in caller.credits:
                    caller.credits[number].raise_to(limit)
            case (MessageType.CANCEL, int(number)):
                if number in caller.requests:
                    caller.requests[number].cancel()
                caller.streams.discard(number)
            case (MessageType.CLOSE, int(number)):
                self._close_session(caller, number)
            case (MessageType.RECALL,):
                self._runner.recall(caller)
            case (MessageType.ACK,):
                caller.acked.set()
            case _:
                raise invalid_message(message)
        return True  # It is the caller that disconnects.

    def _accept(self, call: Call) -> None:
        caller = call.caller
        if call.start is not None:
            caller.credits[call.number] = Credit(call.start.limit)
            if call.session is None:
                caller.streams.add(call.number)
        task = caller.requests[call.number] = asyncio.create_task(self._responder.answer(call))
        task.add_done_callback(functools.partial(self._on_done, call))
        if call.session is not None:
            call.session.active = task
        self._add_load(+1)

    def _on_done(self, call: Call, task: asyncio.Task[None]) -> None:
        caller, session = call.caller, call.session
        del caller.requests[call.number]
        caller.credits.pop(call.number, None)
        if session is not None and session.active is task:
            session.active = None
        if task.cancelled():
            caller.post(MessageType.DROPPED, call.number)
        elif isinstance(error := task.exception(), RecalledError):
            if session is not None:
                self._close_session(caller, session.caller_number)
            caller.post(MessageType.RETURNED, call.number)
        elif error is not None:
            caller.connection.abort(f"it could not answer a request: {error!r}")
        self._add_load(-1)

    def _is_full(self) -> bool:
        count = sum(len(caller.sessions) + len(caller.streams) for caller in self._callers)
        return count >= self._max_sessions

    def _session(self, caller: Caller, number: int) -> HostedSession:
        if number not in caller.sessions:
            onward = None if self.next_stage is None else self.next_stage.open_session()
            caller.sessions[number] = HostedSession(number, next(self._session_numbers), onward)
        return caller.sessions[number]

    def _close_session(self, caller: Caller, number: int) -> None:
        if (session := caller.sessions.pop(number, None)) is not None:
            if session.active is not None:
                session.active.cancel()
            self._free_when_idle(session)
        if self._draining:  # A caller decides whether to disconnect only when a message arrives.
            caller.sent_status = None
            self._publish_status()
            self._changed.set()

    def _free_when_idle(self, session: HostedSession) -> None:
        def free(_: object = None) -> None:
            self._runner.close(Action.CLOSE_SESSION, Target(session.own_number))
            if self.next_stage is not None and session.onward is not None:
                self.next_stage.close_session(session.onward)

        if session.active is None:
            free()
        else:
            session.active.add_done_callback(free)

    def _add_load(self, change: int) -> None:
        self._load += change
        if self._draining:
            self._changed.set()
        # A status counts only the other callers' load, so a sole caller gets no updates.
        if len(self._callers) > 1:
            self._publish_soon()

    def _status_for(self, caller: Caller) -> Status:
        missing, room = None, self._batch_room
        if self.next_stage is not None:
            missing, room = self.next_stage.missing_stage, room + self.next_stage.batch_room
        window = self._given_window or self._default_window + room
        other_load = self._load - len(caller.requests)
        return Status(window, other_load, missing, self._draining, self._stalled, room)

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

    async def _send_status(self, caller: Caller) -> None:
        """Sends one message at a time, so that none pile up for a caller whose loop is blocked."""
        while (status := self._status_for(caller)) != caller.sent_status:
            caller.sent_status = status
            await caller.connection.send(MessageType.STATUS, *status)
