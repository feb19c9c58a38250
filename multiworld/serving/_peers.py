"""Keeps a connection to each member of the previous stage and of the next one."""

import asyncio
from collections.abc import Awaitable, Callable

import torch.distributed as dist

from multiworld._discovery.pairs import Pairs
from multiworld._options import Settings
from multiworld.serving._connection import Connection
from multiworld.serving._record import CLIENT, Member, deciding_workers
from multiworld.serving._registry import ServiceRegistry

# Uses a connection until it breaks or is no longer needed.
Handler = Callable[[Connection], Awaitable[None]]


class PeerManager(Pairs[Member]):
    """Setting `handle_caller` to None stops new connections to the previous stage."""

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
        registry = ServiceRegistry(
            pipeline,
            store,
            me,
            settings.heartbeat_timeout,
            on_poll=self._post_poll,
            on_refusal=lambda reason: self._call_on_loop(self.refusal.set_result, reason),
        )
        super().__init__(registry, settings)
        self.handle_caller = handle_caller
        self._handle_replica = handle_replica
        self._stages = me.stages  # A client has 0 until it learns the number from the registry.

    async def open(self) -> None:
        # Completes with the reason if this worker may not join the pipeline.
        self.refusal: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        await super().open()

    def _choose_peers(self, store: dist.Store, members: list[Member]) -> None:
        lengths = {member.stages for member in members if member.stage != CLIENT}
        if self._me.stage == CLIENT:
            self._choose_stages({worker.stages for worker in deciding_workers(members)})
        if len(lengths) > 1:
            listed = " and ".join(f"stages={each}" for each in sorted(lengths))
            self._warn(f"its workers disagree on the number of stages: {listed}")
        for member in members:
            if member.stage == CLIENT or member.stages == self._stages:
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
            self._connect(store, peer, lambda world: handle(Connection(world, peer.id)))
