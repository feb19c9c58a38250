"""The way into a pipeline."""

import asyncio
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from multiworld._codec.payload import Snapshot
from multiworld.serving import _settings
from multiworld.serving._errors import DeadlineError, ServingError
from multiworld.serving._peers import Neighbours
from multiworld.serving._pool import TRIES, Pool
from multiworld.serving._registry import CLIENT, Member


class Client:
    """Calls the pipeline `name`, inside an `async with` block.

    Any number of tasks of that block's event loop may share it. Neither the store nor any replica
    need be there yet.

    Args:
        store: As for `serve`.
        timeout: The deadline of a call that gives none. It may be `math.inf`.
        tries: How many replicas of stage 0 a request may be lost with before it is given up.
        **options: As for `create_world`, such as `heartbeat_timeout` and `secret`.
    """

    def __init__(
        self,
        name: str,
        store: str | dist.Store,
        *,
        timeout: float | timedelta = 60.0,
        tries: int = TRIES,
        **options: Any,
    ) -> None:
        self._name = _settings.name(name)
        self._store = store
        self._timeout = _settings.seconds("timeout", timeout)
        self._settings = _settings.edge_settings(options)
        self._tries = _settings.integer("tries", tries, 1)
        self._neighbours: Neighbours | None = None

    async def __aenter__(self) -> "Client":
        if self._neighbours is not None:
            raise RuntimeError("this client is open already")
        self._pool = Pool(0, self._tries)
        me, attend = Member.new(CLIENT, 0), self._pool.attend
        neighbours = Neighbours(self._name, self._store, me, self._settings, attend_replica=attend)
        self._neighbours = neighbours
        try:
            await neighbours.open()
        except BaseException:
            self._neighbours = None
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        if (neighbours := self._neighbours) is None:
            return
        if neighbours.loop.is_closed():  # Its calls and its edges have ended with that loop.
            self._neighbours = None
            return
        _require_loop(neighbours.loop)
        pool, self._neighbours = self._pool, None
        try:
            await neighbours.close()
        finally:
            pool.fail_waiting(lambda: ServingError("the client was closed during the call"))

    async def call(self, payload: Any, *, timeout: float | timedelta | None = None) -> Any:
        """Passes `payload` through every stage, and returns what the last one made of it.

        The call waits while the replicas are full or a stage has none. It sends the payload as it
        was when the call began to run, so it copies each tensor that anything else still holds.

        Raises:
            StageError: A stage's function raised, or a stage could not accept a payload.
            GivenUpError: The request was lost with too many replicas.
            DeadlineError: `timeout` passed.
            TypeError, ValueError: A `Channel` cannot carry the payload.
            RuntimeError: The client is not open, or was opened on another event loop.
        """
        if (neighbours := self._neighbours) is None:
            raise RuntimeError("call a Client inside its `async with` block")
        _require_loop(neighbours.loop)
        limit = self._timeout if timeout is None else _settings.seconds("timeout", timeout)
        request = Snapshot(payload)
        del payload
        request.copy_shared_tensors()
        try:
            return await self._pool.call(request, limit)
        except TimeoutError:
            stage = self._pool.missing
            why = "its replicas are busy" if stage is None else f"stage {stage} has no replica"
            if stage is not None and neighbours.trouble:
                why += f" ({neighbours.trouble})"
            text = f"pipeline {self._name!r} did not answer within {limit:g} s: {why}"
            raise DeadlineError(text, stage) from None


def _require_loop(loop: asyncio.AbstractEventLoop) -> None:
    if loop is asyncio.get_running_loop():
        return
    if loop.is_closed():
        raise RuntimeError(
            "the event loop that opened this Client has closed. Open it and call it within one"
            " asyncio.run()"
        )
    raise RuntimeError(
        "this Client belongs to another event loop. Call it there, for instance with"
        " asyncio.run_coroutine_threadsafe(client.call(...), loop)"
    )
