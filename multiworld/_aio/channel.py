"""Self-describing messages between two members."""

import asyncio
import weakref
from typing import Any, NamedTuple

from multiworld._aio.endpoint import End
from multiworld._checks import integer
from multiworld._codec.limits import MAX_BYTES
from multiworld._codec.payload import encode
from multiworld._errors import BrokenWorldError
from multiworld._world import World

# By epoch and rank. Channels to one peer share an end, since a payload may be half received.
_ends: weakref.WeakKeyDictionary[World, dict[tuple[int, int], End]] = weakref.WeakKeyDictionary()


class _Route(NamedTuple):
    """Where a channel's member was last found."""

    epoch: int
    rank: int
    end: End | None


class Channel:
    """Carries payloads to and from one peer, in order. The receiver need not know their shapes.

    A payload is a tensor, a number, a string, bytes or None, or dicts, lists and tuples of them.
    Nothing is pickled. Any number of tasks of one event loop may send and receive at once. After a
    regroup, the channel still leads to the same member, but what was not yet received is lost.

    Args:
        peer: The other end's rank in `world`.
        max_bytes: The largest payload that this end sends or accepts.
    """

    def __init__(self, world: World, peer: int, *, max_bytes: int = MAX_BYTES) -> None:
        if not isinstance(world, World):
            raise TypeError(f"world must be a multiworld.World, not {world!r}")
        if world._settings.transport == "fake":
            raise ValueError("a fake world has nobody to exchange payloads with")
        self._world = world
        epoch = world._core.epoch  # Read once, since another thread may regroup.
        rank = integer("peer", peer, lowest=0, highest=epoch.size - 1)
        if rank == epoch.rank:
            raise ValueError(f"peer must be another member, and {peer} is this one's rank")
        self._member, _ = epoch.members()[rank]
        self._max_bytes = integer("max_bytes", max_bytes, lowest=1, highest=2**63)
        self._route = _Route(epoch.number, rank, None)

    async def send(self, payload: Any) -> None:
        """Returns once the payload's tensors may be changed again.

        For a large payload, or one with CUDA tensors, that is when the peer has received it. A call
        that is cancelled once it has started still sends the payload, whole.

        Raises:
            TypeError, ValueError: The payload is unfit or too large. Nothing was sent.
            BrokenWorldError: The world is broken, or the peer has left.
        """
        description, tensors = encode(payload, self._max_bytes)
        await self._current_end().send(self._world, description, tensors).finish()

    async def recv(self) -> Any:
        """The next payload. If the call is cancelled, the payload is kept for the next one.

        Raises:
            BrokenWorldError: The world is broken, or the peer has left and all that it sent has
                been received. A payload that this end cannot accept breaks the world.
        """
        end = self._current_end()
        async with end.receiving:
            try:
                return await end.receive(self._world, self._max_bytes)
            except asyncio.CancelledError:
                end.pause()
                raise

    def _current_end(self) -> End:
        """The end that leads to this channel's member. An end never leaves its epoch."""
        world, (number, rank, end) = self._world, self._route
        while (epoch := world._core.epoch).number != number or end is None:
            members = [member for member, _ in epoch.members()]
            if self._member not in members:
                gone = f"world {world.name!r} has regrouped without rank {rank}"
                raise BrokenWorldError(gone, world.name, number, (rank,), "left")
            number, rank = epoch.number, members.index(self._member)
            if (end := _shared_end(world, number, rank)) is not None:
                self._route = _Route(number, rank, end)
        return end


def _shared_end(world: World, epoch: int, rank: int) -> End | None:
    """None if that epoch has ended, since `rank` may then be another member's."""
    end = End(world, rank)
    if world.epoch != epoch:
        return None
    ends = _ends.setdefault(world, {})
    for key in list(ends):
        if key[0] < epoch:
            ends.pop(key, None)
    return ends.setdefault((epoch, rank), end)
