"""Self-describing messages between two members."""

import asyncio
import weakref
from typing import Any

from multiworld._aio.end import End
from multiworld._aio.payload import describe
from multiworld._checks import integer
from multiworld._errors import BrokenWorldError
from multiworld._world import World

_MAX_BYTES = 2**33

# By epoch and rank. Channels to one peer share an end, since a payload may be half received.
_ends: weakref.WeakKeyDictionary[World, dict[tuple[int, int], End]] = weakref.WeakKeyDictionary()


class Channel:
    """Carries payloads to and from one peer, in order. The receiver need not know their shapes.

    A payload is a tensor, a number, a string, bytes or None, or dicts, lists and tuples of them.
    Nothing is pickled. Any number of tasks of one event loop may send and receive at once. After a
    regroup, the channel still leads to the same member, but what was not yet received is lost.

    Args:
        peer: The other end's rank in `world`.
        max_bytes: The largest payload that this end sends or accepts.
    """

    def __init__(self, world: World, peer: int, *, max_bytes: int = _MAX_BYTES) -> None:
        if not isinstance(world, World):
            raise TypeError(f"world must be a multiworld.World, not {world!r}")
        if world._settings.transport == "fake":
            raise ValueError("a fake world has nobody to exchange payloads with")
        self._world = world
        self._epoch = world.epoch
        self._peer = integer("peer", peer, lowest=0, highest=world.size - 1)
        if self._peer == world.rank:
            raise ValueError(f"peer must be another member, and {peer} is this one's rank")
        self._member = world.members[self._peer]
        self._max_bytes = integer("max_bytes", max_bytes, lowest=1, highest=2**63)
        self._end = self._shared_end()

    async def send(self, payload: Any) -> None:
        """Returns once the payload's tensors may be changed again.

        For a large payload, or one with CUDA tensors, that is when the peer has received it. A call
        that is cancelled once it has started still sends the payload, whole.

        Raises:
            TypeError, ValueError: The payload is unfit or too large. Nothing was sent.
            BrokenWorldError: The world is broken, or the peer has left.
        """
        description, tensors = describe(payload, self._max_bytes)
        await self._current_end().send(self._world, description, tensors).finish()

    async def recv(self) -> Any:
        """The next payload. If the call is cancelled, the payload is kept for the next one.

        Raises:
            BrokenWorldError: The world is broken, or the peer has left and all that it sent has
                been received. A payload that this end cannot accept breaks the world.
        """
        end = self._current_end()
        async with end.receiving.on_this_loop():
            try:
                return await end.receive(self._world, self._max_bytes)
            except asyncio.CancelledError:
                end.pause()
                raise

    def _current_end(self) -> End:
        world = self._world
        if (epoch := world.epoch) != self._epoch:
            if self._member not in world.members:
                gone = f"world {world.name!r} has regrouped without rank {self._peer}"
                raise BrokenWorldError(gone, world.name, self._epoch, (self._peer,), "left")
            self._epoch, self._peer = epoch, world.members.index(self._member)
            self._end = self._shared_end()
        return self._end

    def _shared_end(self) -> End:
        ends = _ends.setdefault(self._world, {})
        for key in [key for key in ends if key[0] < self._epoch]:
            del ends[key]
        return ends.setdefault((self._epoch, self._peer), End(self._world, self._peer))
