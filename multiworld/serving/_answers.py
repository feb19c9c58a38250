"""Answers one request in a replica: runs the function, and asks the next stage if there is one."""

import asyncio
import functools
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager

from multiworld.serving._callers import Call
from multiworld.serving._connection import STREAM_WINDOW, Item, MessageType, StreamStart
from multiworld.serving._errors import GivenUpError, ServingError, StageError
from multiworld.serving._function import Action, Target, cannot_send
from multiworld.serving._jobs import Job
from multiworld.serving._pool import ReplicaPool
from multiworld.serving._runner import Runner, SuspectResultError


class Responder:
    """Belongs to the event loop's thread. `next_stage` is None in the last stage."""

    def __init__(self, runner: Runner, stage: int, next_stage: ReplicaPool | None) -> None:
        self._runner = runner
        self._stage = stage
        self._next_stage = next_stage
        self._stream_numbers = itertools.count()

    async def answer(self, call: Call) -> None:
        """Sends the request's last message, unless it is cancelled or raises `RecalledError`."""
        connection, payload = call.caller.connection, None
        try:
            if call.start is None:
                payload = await self._runner.run(_call_job(call))
                if self._next_stage is not None:
                    onward = None if call.session is None else call.session.onward
                    payload = await self._next_stage.call(payload, None, onward)
                    self._runner.transfer_stream.activate_for(payload)
            else:
                await self._stream(call, call.start)
            await connection.send(MessageType.RESULT, call.number, payload)
            return
        except SuspectResultError as error:
            connection.abort(str(error))  # The caller then retries its requests.
            return
        except ServingError as error:
            failure = type(error).__name__, str(error), error.stage
        except (TypeError, ValueError, RuntimeError, MemoryError) as error:
            failure = StageError.__name__, cannot_send(self._stage, error), self._stage
        await connection.send(MessageType.FAILURE, call.number, *failure)

    async def _stream(self, call: Call, start: StreamStart) -> None:
        try:
            if self._next_stage is None:
                await self._generate(call, start)
            else:
                await self._relay(call, start, self._next_stage)
        finally:  # Before the last message, after which the caller may open another stream.
            call.caller.streams.discard(call.number)

    async def _relay(self, call: Call, start: StreamStart, next_stage: ReplicaPool) -> None:
        onward = None if call.session is None else call.session.onward
        request = next_stage.open_stream(
            await self._runner.run(_call_job(call)), onward, start.position, start.digest
        )
        pass_on = functools.partial(_send_replayed, call)
        try:
            for position in itertools.count(start.position):
                if (item := await next_stage.next_item(request, on_replayed=pass_on)) is None:
                    return
                self._runner.transfer_stream.activate_for(item)
                await call.caller.credits[call.number].wait_for(position)
                await _send(call, item)
        finally:
            next_stage.abandon(request)

    async def _generate(self, call: Call, start: StreamStart) -> None:
        target = Target(stream=next(self._stream_numbers))
        try:
            await self._runner.run(opening := _call_job(call, target.stream))
            steps = _step_jobs(target, opening)
            await self._replay(call, start, steps)
            for position in itertools.count(start.position):
                await call.caller.credits[call.number].wait_for(position)
                step = next(steps)
                # If this stream killed its last replica, it did so within one window of its start.
                step.report = _report(call) if position <= start.position + STREAM_WINDOW else None
                if (item := await self._runner.run(step)) is None:
                    return
                await _send(call, item)
        finally:
            self._runner.close(Action.CLOSE_STREAM, target)

    async def _replay(self, call: Call, start: StreamStart, steps: Iterator[Job]) -> None:
        """Skips the items that the caller has. Raises if this run does not give the same ones."""
        item = Item(b"", None)
        for _ in range(start.position):
            if (item := await self._runner.run(next(steps))) is None:
                break
            await _send_replayed(call)
        if item is None or item.digest != start.digest:
            raise GivenUpError(
                f"the stream lost a replica after {start.position} items, and cannot be resumed: a"
                f" second run of stage {self._stage} did not begin with the same items. Make the"
                " stages deterministic. To sample, give each stream its own torch.Generator, seeded"
                " from the payload",
                self._stage,
            )


def _call_job(call: Call, stream: int | None = None) -> Job:
    target = Target(None if call.session is None else call.session.own_number, stream)
    owner = call.caller if call.is_movable else None
    return Job(Action.CALL, target, call.payloads, _report(call), owner)


def _step_jobs(target: Target, opening: Job) -> Iterator[Job]:
    """The first step can be recalled like the call that made the generator, which has not begun."""
    yield Job(Action.STEP, target, owner=opening.owner, work_done=opening.duration)
    while True:
        yield Job(Action.STEP, target)


def _report(call: Call) -> AbstractContextManager[None] | None:
    if not call.was_lost:
        return None
    return call.caller.report_running(call.number, asyncio.get_running_loop())


async def _send(call: Call, item: Item) -> None:
    await call.caller.connection.send(MessageType.ITEM, call.number, *item)


async def _send_replayed(call: Call) -> None:
    await call.caller.connection.send(MessageType.REPLAYED, call.number)
