"""Self-describing messages between two members."""

from typing import Any
from weakref import WeakKeyDictionary

from multiworld._aio.shared_endpoint import SharedEndpoint
from multiworld._checks import integer
from multiworld._codec.limits import MAX_BYTES
from multiworld._codec.payload import Snapshot
from multiworld._errors import BrokenWorldError
from multiworld._extension import C
from multiworld._world import World

# By epoch and rank. Channels to one peer share an endpoint, since a payload may be half received.
# An endpoint must not refer to its `World`, or that would never be freed.
_endpoints: WeakKeyDictionary[World, dict[tuple[int, int], SharedEndpoint]] = WeakKeyDictionary()


class Channel:
    """Carries payloads to and from one peer, in order. The receiver need not know their shapes.

    A payload is a tensor, a number, a string, bytes or None, or dicts, lists and tuples of them.
    Nothing is pickled. Any number of tasks of one event loop may send and receive at once. After a
    regroup, the channel still leads to the same member, but what was not yet received is lost.

    NumPy's numbers arrive as Python's. An `AsyncCollectiveTensor` is waited for, and other
    subclasses of `Tensor` except `Parameter` are refused. A payload may have 256 MiB outside its
    tensors, 1,048,576 values, 64 levels of nesting, and 16,384 tensors of up to 64 dimensions on at
    most one GPU. A channel uses the tags from -2**31 + 64 to -2**31 + 68, so the world may carry
    other messages under any other tag.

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
        self._endpoint = _shared_endpoint(world, epoch, rank)

    async def send(self, payload: Any) -> None:
        """Returns once the payload's tensors may be changed again.

        For a large payload, or one with CUDA tensors, that is when the peer has received it. A call
        that is cancelled once it has started still sends the whole payload.

        Raises:
            TypeError, ValueError: The payload is unsupported or too large. Nothing was sent.
            BrokenWorldError: The world is broken, or the peer has left.
            RuntimeError: Another event loop has CUDA tensors waiting for this peer, or this call
                comes from a signal handler and has interrupted another. Nothing was sent.
        """
        snapshot = Snapshot(payload, self._max_bytes, 0)
        if (pending := self._current_endpoint().start_send(snapshot)) is not None:
            await pending.wait()

    async def recv(self) -> Any:
        """Returns the next payload. If the call is cancelled, the next call gets that payload.

        The world's `timeout`, if it has one, bounds the wait.

        Raises:
            BrokenWorldError: The world is broken, or the peer has left and all that it sent has
                been received. A payload that this end cannot accept breaks the world.
            RuntimeError: Another event loop is receiving from this peer. Nothing is lost.
        """
        return await self._current_endpoint().receive(self._world, self._max_bytes)

    def _current_endpoint(self) -> SharedEndpoint:
        """Looks up the peer's new rank if the world has regrouped since the last call."""
        world, endpoint = self._world, self._endpoint
        while (epoch := world._core.epoch).number != (last := endpoint.link.epoch.number):
            members = [member for member, _ in epoch.members()]
            if self._member not in members:
                before, peer = endpoint.link.epoch, endpoint.link.peer
                gone = before.with_labels(f"world {world.name!r} has regrouped without rank {peer}")
                labels = (before.label(peer),)
                raise BrokenWorldError(gone, world.name, last, (peer,), "left", labels)
            endpoint = self._endpoint = _shared_endpoint(world, epoch, members.index(self._member))
        return endpoint


def _shared_endpoint(world: World, epoch: C.Epoch, rank: int) -> SharedEndpoint:
    endpoints = _endpoints.setdefault(world, {})
    for key in list(endpoints):
        if key[0] < epoch.number:
            endpoints.pop(key, None)
    return endpoints.setdefault((epoch.number, rank), SharedEndpoint(world, epoch, rank))
