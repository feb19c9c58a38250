"""Keeps a connection to each member of the previous stage and of the next one."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable

import torch.distributed as dist

import multiworld as mw
from multiworld._aio.join import create_from_settings
from multiworld._options import Settings
from multiworld.serving._connection import Connection
from multiworld.serving._record import CLIENT, Member, connection_name, deciding_workers
from multiworld.serving._registry import ServiceRegistry

# Uses a connection until it breaks or is no longer needed.
Handler = Callable[[Connection], Awaitable[None]]

_log = logging.getLogger("multiworld.serving")


class PeerManager:
    """Both ends of a connection find each other in the registry, and both then create its world.

    A connection that fails or breaks is opened again for as long as the peer stays registered.
    Setting `handle_caller` to None stops new connections to the previous stage.
    """

    def __init__(
        self,
        pipeline: str,
        store: str | dist.Store,
        me: Member,
        settings: Settings,
        *,
        handle_caller: Handler | None = None,
        handle_replica: Handler | None = None,
    ) -> None:
        self.handle_caller = handle_caller
        self._handle_replica = handle_replica
        self._pipeline = pipeline
        self._me = me
        self._settings = settings
        self._stages = me.stages  # A client has 0 until it learns the number from the registry.
        self._registry = ServiceRegistry(
            pipeline,
            store,
            me,
            settings.heartbeat_timeout,
            on_poll=functools.partial(self._call_on_loop, self._on_poll),
            on_refusal=lambda reason: self._call_on_loop(self.refusal.set_result, reason),
        )
        self._tasks: dict[Member, asyncio.Task[None]] = {}  # Each owns the connection to its key.
        self._connecting: set[Member] = set()
        self._warning = ""
        self._closed = False

    @property
    def last_error(self) -> str:
        """The likely reason if peers are missing, or an empty string."""
        return self._registry.last_error or self._warning

    async def open(self) -> None:
        self.loop = asyncio.get_running_loop()
        # Completes with the reason if this worker may not join the pipeline.
        self.refusal: asyncio.Future[str] = self.loop.create_future()
        await asyncio.to_thread(self._registry.open)
        self._registry.start()

    async def close(self) -> None:
        self._closed = True
        try:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        finally:
            await _clean_up(self._registry.close)

    def _call_on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        try:
            self.loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:  # The loop has closed, so this member can open no more connections.
            self._registry.stop()

    def _on_poll(self, store: dist.Store, members: list[Member]) -> None:
        if self._closed:
            return
        for member in self._connecting.difference(members):
            self._tasks[member].cancel()
        lengths = {member.stages for member in members if member.stage != CLIENT}
        if self._me.stage == CLIENT:
            self._choose_stages({worker.stages for worker in deciding_workers(members)})
        if len(lengths) > 1:
            listed = " and ".join(f"stages={each}" for each in sorted(lengths))
            self._warn(f"its workers disagree on the number of stages: {listed}")
        for member in members:
            compatible = member.stage == CLIENT or member.stages == self._stages
            if compatible and self._me.is_adjacent(member) and member not in self._tasks:
                self._add_peer(store, member)

    def _choose_stages(self, listed: set[int]) -> None:
        """A client uses workers of one pipeline length, and none if that length is ambiguous.

        Two lengths can be listed, since workers register again unchecked after a lost record.
        """
        connected = {member.stages for member in self._tasks.keys() - self._connecting}
        if self._stages not in listed | connected:
            self._stages = min(listed) if len(listed) == 1 else 0

    def _add_peer(self, store: dist.Store, peer: Member) -> None:
        handle = self._handle_replica if self._me.calls(peer) else self.handle_caller
        if handle is not None:
            task = self._tasks[peer] = asyncio.create_task(self._run(store, peer, handle))
            task.add_done_callback(lambda _: self._tasks.pop(peer))

    async def _run(self, store: dist.Store, peer: Member, handle: Handler) -> None:
        role = "a client" if peer.stage == CLIENT else f"a replica of stage {peer.stage}"
        name, rank = connection_name(self._pipeline, self._me, peer), int(self._me.calls(peer))
        self._connecting.add(peer)
        try:
            # The world is unlisted, since both of its ends may be in one process.
            world = await create_from_settings(name, rank, 2, store, self._settings, listed=False)
        except (RuntimeError, ValueError) as error:
            self._warn(f"cannot connect to {role}: {error}")
            return
        finally:
            self._connecting.remove(peer)
        try:
            await handle(Connection(world, peer.id))
        except mw.BrokenWorldError as error:
            if error.cause != "left":
                _log.info("pipeline %r lost %s: %s", self._pipeline, role, error)
            if error.cause == "exited":
                self._registry.evict(peer)
        except Exception as error:
            _log.exception("pipeline %r aborts its connection to %s", self._pipeline, role)
            world.abort(repr(error))
        finally:
            await _clean_up(world.destroy)

    def _warn(self, warning: str) -> None:
        if warning != self._warning:
            self._warning = warning
            _log.warning("pipeline %r: %s", self._pipeline, warning)


async def _clean_up(action: Callable[[], None]) -> None:
    """Runs `action` even if cancelled, and on a thread, as a frozen store or peer can block it."""
    try:
        done = asyncio.get_running_loop().run_in_executor(None, action)
    except RuntimeError:  # Python is exiting, and its executors take no more work.
        action()
    else:
        await asyncio.shield(done)
