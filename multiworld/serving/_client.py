"""The client of a pipeline."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator
from typing import Any

import torch.distributed as dist

from multiworld._checks import Seconds, integer, seconds
from multiworld._codec.payload import Snapshot
from multiworld.serving._errors import DeadlineError
from multiworld.serving._peers import PeerManager
from multiworld.serving._pool import TRIES, ReplicaPool
from multiworld.serving._record import CLIENT, Member
from multiworld.serving._requests import Session
from multiworld.serving._settings import connection_settings, pipeline_name


class Client:
    """Calls the pipeline `name`, inside an `async with` block.

    Any number of tasks on that block's event loop may share the client. Neither the store nor any
    replica has to be running yet.

    Args:
        store: As for `serve`.
        timeout: The default timeout of a call, and of each item of a stream. It may be `math.inf`.
        tries: How many replicas of stage 0 one request may take down before it is given up.
        **options: As for `create_world`, such as `heartbeat_timeout` and `secret`.
    """

    def __init__(
        self,
        name: str,
        store: str | dist.Store,
        *,
        timeout: Seconds = 60.0,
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

    async def call(self, payload: Any, *, timeout: Seconds | None = None) -> Any:
        """Passes `payload` through every stage, and returns the last stage's result.

        The call waits while the replicas are full or a stage has none. It sends the payload as it
        was when the call began to run, so it copies each tensor that anything else still holds.

        Raises:
            StageError: A stage's function raised, or a stage could not accept a payload or session.
            GivenUpError: Too many replicas were lost while they had the request.
            DeadlineError: `timeout` passed.
            TypeError, ValueError: A `Channel` cannot carry the payload.
            RuntimeError: The client is not open, or was opened on another event loop.
        """
        request = Snapshot(payload)
        del payload
        request.copy_shared_tensors()
        return await self._call(request, timeout, None)

    def stream(self, payload: Any, *, timeout: Seconds | None = None) -> AsyncGenerator[Any, None]:
        """Passes `payload` through every stage, and yields the last stage's generated items.

        The generator runs only a few items ahead of the reader, and is closed if the reader stops.
        If a replica is lost, another runs the request again and skips the items that have arrived.
        `timeout` bounds the wait for each item, including each that is skipped.

        Raises:
            GivenUpError: The request was run again, and did not repeat the items that had arrived.
                All errors of `call` are possible too.
        """
        request = Snapshot(payload)
        del payload
        request.copy_shared_tensors()
        return self._stream(request, timeout, None)

    def session(self) -> "ClientSession":
        """Returns a context manager, whose requests all go to the same replica in each stage.

        In each replica, the requests share the dict that `session_state()` returns, until the
        `async with` block ends.
        """
        return ClientSession(self)

    async def _call(
        self, request: Snapshot, timeout: Seconds | None, session: Session | None
    ) -> Any:
        peers, limit = self._open_peers(), self._limit(timeout)
        earlier = _current_request(session)
        try:
            return await self._pool.call(request, limit, session)
        except TimeoutError:
            raise self._deadline_error(peers, limit, session, earlier) from None

    async def _stream(
        self, request: Snapshot, timeout: Seconds | None, session: Session | None
    ) -> AsyncGenerator[Any, None]:
        peers, limit = self._open_peers(), self._limit(timeout)
        earlier = _current_request(session)
        pool = self._pool
        stream = pool.open_stream(request, session)
        try:
            while (item := await pool.next_item(stream, limit)) is not None:
                yield item.payload
                _require_loop(peers.loop)
        except TimeoutError:
            raise self._deadline_error(peers, limit, session, earlier) from None
        finally:
            pool.abandon(stream)

    def _open_peers(self) -> PeerManager:
        if self._peers is None:
            raise RuntimeError("call a Client inside its `async with` block")
        _require_loop(self._peers.loop)
        return self._peers

    def _limit(self, timeout: Seconds | None) -> float:
        return self._timeout if timeout is None else seconds("timeout", timeout, shortest=0)

    def _deadline_error(
        self, peers: PeerManager, limit: float, session: Session | None, earlier: int | None
    ) -> DeadlineError:
        """`earlier` is the number of the session's request behind which this one was queued."""
        stage = None if session is not None and session.is_bound else self._pool.missing_stage
        if earlier is not None and earlier == _current_request(session):
            reason = "an earlier call or stream of this session has not ended"
        elif stage is None:
            reason = "its replicas are busy"
        else:
            reason = f"stage {stage} has no replica"
            if peers.last_error:
                reason += f" ({peers.last_error})"
        text = f"pipeline {self._name!r} did not answer within {limit:g} s: {reason}"
        return DeadlineError(text, stage)


class ClientSession:
    """What `Client.session` returns. Its calls and streams run one at a time, in order.

    A request that has been sent runs in every stage, even if it is cancelled or passes its
    deadline. All calls and streams raise `SessionLostError` once a replica that has answered the
    session is gone.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._session: Session | None = None

    async def __aenter__(self) -> "ClientSession":
        if self._session is not None:
            raise RuntimeError("this session is open already")
        self._loop, self._pool = self._client._open_peers().loop, self._client._pool
        self._session = self._pool.open_session()
        self._finalizer = weakref.finalize(self, _close_soon, self._loop, self._pool, self._session)
        self._finalizer.atexit = False
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._session is not None and not self._loop.is_closed():
            _require_loop(self._loop)
            self._finalizer.detach()
            self._pool.close_session(self._session)
        self._session = None

    async def call(self, payload: Any, *, timeout: Seconds | None = None) -> Any:
        """As `Client.call`."""
        request = Snapshot(payload)
        del payload
        request.copy_shared_tensors()
        return await self._call(request, timeout)

    def stream(self, payload: Any, *, timeout: Seconds | None = None) -> AsyncGenerator[Any, None]:
        """As `Client.stream`, but it cannot be resumed, since the session's state is lost too.

        If the reader stops early, the state includes the steps that the generator had run ahead.
        """
        request = Snapshot(payload)
        del payload
        request.copy_shared_tensors()
        return self._stream(request, timeout)

    async def _call(self, request: Snapshot, timeout: Seconds | None) -> Any:
        return await self._client._call(request, timeout, self._open_session())

    def _stream(self, request: Snapshot, timeout: Seconds | None) -> AsyncGenerator[Any, None]:
        return self._client._stream(request, timeout, self._open_session())

    def _open_session(self) -> Session:
        if self._session is None or self._pool is not self._client._pool:
            raise RuntimeError("call a session inside its `with` block, and its client's")
        return self._session


def _current_request(session: Session | None) -> int | None:
    return None if session is None or session.current is None else session.current.number


def _close_soon(loop: asyncio.AbstractEventLoop, pool: ReplicaPool, session: Session) -> None:
    """Closes a session that was dropped while open. The garbage collector runs on any thread."""
    with contextlib.suppress(RuntimeError):  # The loop has closed, and the connections with it.
        loop.call_soon_threadsafe(pool.close_session, session)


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
