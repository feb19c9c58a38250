"""The client of a pipeline."""

import asyncio
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from multiworld._checks import integer, seconds
from multiworld._codec.payload import Snapshot
from multiworld.serving._errors import DeadlineError
from multiworld.serving._peers import PeerManager
from multiworld.serving._pool import TRIES, ReplicaPool
from multiworld.serving._record import CLIENT, Member
from multiworld.serving._settings import connection_settings, pipeline_name


class Client:
    """Calls the pipeline `name`, inside an `async with` block.

    Any number of tasks on that block's event loop may share the client. Neither the store nor any
    replica has to be running yet.

    Args:
        store: As for `serve`.
        timeout: The default timeout of a call. It may be `math.inf`.
        tries: How many replicas of stage 0 one request may take down before it is given up.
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
        self._name = pipeline_name(name)
        self._store = store
        self._timeout = seconds("timeout", timeout, shortest=0)
        self._settings = connection_settings(options)
        self._tries = integer("tries", tries, lowest=1, highest=None)
        self._peers: PeerManager | None = None

    async def __aenter__(self) -> "Client":
        if self._peers is not None:
            raise RuntimeError("this client is open already")
        self._pool = ReplicaPool(0, self._tries)
        me, handle = Member.new(CLIENT, 0), self._pool.handle
        peers = PeerManager(self._name, self._store, me, self._settings, handle_replica=handle)
        self._peers = peers
        try:
            await peers.open()
        except BaseException:
            self._peers = None
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        if (peers := self._peers) is None:
            return
        if peers.loop.is_closed():  # The calls and connections have ended with that loop.
            self._peers = None
            return
        _require_loop(peers.loop)
        pool, self._peers = self._pool, None
        try:
            await peers.close()
        finally:
            pool.fail_waiting("the client was closed during the call")

    async def call(self, payload: Any, *, timeout: float | timedelta | None = None) -> Any:
        """Passes `payload` through every stage, and returns the last stage's result.

        The call waits while the replicas are full or a stage has none. It sends the payload as it
        was when the call began to run, so it copies each tensor that anything else still holds.

        Raises:
            StageError: A stage's function raised, or a stage could not accept a payload.
            GivenUpError: Too many replicas were lost while they had the request.
            DeadlineError: `timeout` passed.
            TypeError, ValueError: A `Channel` cannot carry the payload.
            RuntimeError: The client is not open, or was opened on another event loop.
        """
        if (peers := self._peers) is None:
            raise RuntimeError("call a Client inside its `async with` block")
        _require_loop(peers.loop)
        limit = self._timeout if timeout is None else seconds("timeout", timeout, shortest=0)
        request = Snapshot(payload)
        del payload
        request.copy_shared_tensors()
        try:
            return await self._pool.call(request, limit)
        except TimeoutError:
            stage = self._pool.missing_stage
            reason = "its replicas are busy" if stage is None else f"stage {stage} has no replica"
            if stage is not None and peers.last_error:
                reason += f" ({peers.last_error})"
            text = f"pipeline {self._name!r} did not answer within {limit:g} s: {reason}"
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
