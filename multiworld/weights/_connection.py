"""A connection: a world of two members, in which either may fetch from the other."""

import asyncio
import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import multiworld as mw
from multiworld._codec.tensors import CPU
from multiworld.weights._messages import DATA_TAG, Listing, MessageType
from multiworld.weights._record import PUBLISHER, Member

# A peer that hangs while it still sends heartbeats would otherwise keep a kernel on this GPU.
_NCCL_TIMEOUT = 60.0


class Outgoing(NamedTuple):
    message: tuple[Any, ...]
    data: torch.Tensor | None = None  # The bytes that follow a PIECE.
    over_nccl: bool = False


class Connection:
    """Sends in order from one task. A peer that does not read holds up nothing but that task."""

    def __init__(
        self, world: mw.World, peer: Member, uses_nccl: bool, status: Callable[[], list[Listing]]
    ) -> None:
        self.is_publisher = peer.role == PUBLISHER  # Of the peer, as are the next three.
        self.listings: dict[str, Listing] = {}
        self.heard_at: float | None = None  # When its last STATUS came.
        self.given: dict[str, int] = {}  # By release, the pieces sent that it does not list yet.
        self.uses_nccl = uses_nccl
        self.abort = world.abort
        self._group, self._peer = world.group, 1 - world.rank
        self._channel = mw.Channel(world, self._peer)
        self.recv = self._channel.recv
        self._status = status
        self._is_status_due = True
        self._queue: collections.deque[Callable[[], Outgoing]] = collections.deque()
        self._has_work = asyncio.Event()

    def on_status(self, listings: list[Listing]) -> None:
        self.listings = {each.id: each for each in listings}
        self.given = {each.id: self.given.get(each.id, 0) & ~each.holds for each in listings}
        self.heard_at = time.monotonic()

    def has(self, release: str) -> int:
        """The pieces that the peer holds, or that are on their way to it from this end."""
        listing = self.listings.get(release)
        return (listing.holds if listing else 0) | self.given.get(release, 0)

    def post_status(self) -> None:
        """Sends the status ahead of what is queued. Calls in quick succession send it once."""
        self._is_status_due = True
        self._has_work.set()

    def post(self, build: Callable[[], Outgoing]) -> None:
        """Queues a message that is built when its turn comes, so the queue holds no weights."""
        self._queue.append(build)
        self._has_work.set()

    async def receive_data(self, nbytes: int, into: torch.Tensor | None = None) -> torch.Tensor:
        """Receives the bytes of the oldest PIECE that no earlier call has taken."""
        data = torch.empty(nbytes, dtype=torch.uint8, device=CPU) if into is None else into
        await mw.wait(self._group.recv([data.view(torch.uint8)], self._peer, DATA_TAG))
        return data

    async def write(self) -> None:
        while True:
            if self._is_status_due:
                self._is_status_due = False
                await self._channel.send((MessageType.STATUS, self._status()))
            elif self._queue:
                await self._send(self._queue.popleft()())
            else:
                self._has_work.clear()
                await self._has_work.wait()

    async def _send(self, outgoing: Outgoing) -> None:
        if not outgoing.over_nccl:
            await self._channel.send(outgoing.message)
            if outgoing.data is not None:  # If this send fails, `recv` does too.
                self._group.send([outgoing.data], self._peer, DATA_TAG)
            return
        reason = f"its peer took no CUDA tensor for {_NCCL_TIMEOUT:.0f} s"
        deadline = asyncio.get_running_loop().call_later(_NCCL_TIMEOUT, self.abort, reason)
        try:
            await self._channel.send(outgoing.message)
        finally:
            deadline.cancel()
