"""How a payload crosses a channel.

First goes a head of a fixed size, over the host engine, so that a receiver can always ask for it
and waits on no GPU. It holds the payload's description, or the start of it if a tail follows. Then
each tensor goes as a message of its own, straight from the sender's memory to the receiver's.
"""

import dataclasses
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from multiworld._aio import notifier
from multiworld._aio.launch_order import Transfer, Turns
from multiworld._aio.loop_lock import LoopLock, ThreadLock
from multiworld._aio.peer_link import Lane, Tag
from multiworld._codec import limits, payload
from multiworld._codec.tensors import pack
from multiworld._errors import BrokenWorldError
from multiworld._extension import C
from multiworld._world import World

_T = TypeVar("_T")

FORMAT = 1

# The format; whether CUDA tensors come over NCCL; the length of the description.
HEAD = struct.Struct("<H?I")
HEAD_BYTES = 512
_ROOM = HEAD_BYTES - HEAD.size


@dataclasses.dataclass(slots=True)
class Parts:
    """Messages that are under way. They go on if the wait for them is cancelled."""

    on_host: list[dist.Work]
    over_nccl: Transfer | None = None

    async def finish(self) -> None:
        await notifier.finish(*self.on_host)
        if self.over_nccl is not None:
            await self.over_nccl.finish()


@dataclasses.dataclass(slots=True)
class _Arrival:
    """A payload on its way in. Each field is set once, so a cancelled receive can be resumed."""

    head: bytearray
    head_work: dist.Work
    description: bytearray | None = None
    tail: Parts | None = None
    tensors: Parts | None = None
    payload: Any = None


class End:
    """One member's side of the channel to one peer, during one epoch."""

    def __init__(self, world: World, peer: int) -> None:
        self.receiving = LoopLock()
        self._lane = Lane(world, peer)
        self._turns = Turns(self._lane, leads=world.rank < peer)
        self._uses_nccl = world._settings.transport != "host"
        self._arrival: _Arrival | None = None
        self._starting = ThreadLock()  # For event loops on different threads.

    def send(self, world: World, description: bytes, tensors: list[torch.Tensor]) -> Parts:
        """Starts all of a payload before any other can start, so payloads never interleave."""
        tensors = list(map(pack, tensors))
        head = bytearray(HEAD.pack(FORMAT, self._uses_nccl, len(description)))
        head += description[:_ROOM].ljust(_ROOM, b"\0")
        tail = bytearray(memoryview(description)[_ROOM:])
        with self._starting.hold():
            self._turns.require_this_loop()
            _bind(world, tensors)
            works = [self._lane.send_bytes(Tag.HEAD, head)]
            try:
                if tail:
                    works.append(self._lane.send_bytes(Tag.TAIL, tail))
                parts = self._move(True, tensors, self._uses_nccl)
            except BaseException as error:
                self._lane.abort(f"it could send only part of a payload: {error!r}")
                raise
        parts.on_host += works
        return parts

    async def receive(self, world: World, max_bytes: int) -> Any:
        """Needs `receiving`."""
        try:
            return await self._resume_receive(world, max_bytes)
        except BrokenWorldError:
            self._arrival = None  # It can never be completed, and its tensors may be large.
            raise

    async def _resume_receive(self, world: World, max_bytes: int) -> Any:
        if self._arrival is None:
            head = bytearray(HEAD_BYTES)
            self._arrival = _Arrival(head, self._lane.recv_bytes(Tag.HEAD, head))
        arrival = self._arrival
        await notifier.finish(arrival.head_work)
        if arrival.description is None:
            self._or_refuse(self._start_tail, arrival, max_bytes)
        if arrival.tail is not None:
            await arrival.tail.finish()
        if arrival.tensors is None:
            with self._starting.hold():
                self._turns.require_this_loop()
                arrival.tensors = self._or_refuse(self._start_tensors, arrival, world, max_bytes)
        await arrival.tensors.finish()
        self._arrival = None
        return arrival.payload

    def pause(self) -> None:
        """After a cancelled `receive`. A receive left pending would need the peer to stay."""
        if self._arrival is not None and C.cancel(self._arrival.head_work):
            self._arrival = None

    def _start_tail(self, arrival: _Arrival, max_bytes: int) -> None:
        arrival.description = description_in(arrival.head, max_bytes)
        if len(arrival.description) > _ROOM:
            room = memoryview(arrival.description)[_ROOM:]
            arrival.tail = Parts([self._lane.recv_bytes(Tag.TAIL, room)])

    def _start_tensors(self, arrival: _Arrival, world: World, max_bytes: int) -> Parts:
        assert arrival.description is not None
        _, over_nccl, _ = HEAD.unpack_from(arrival.head)

        def allocate(outline: payload.TensorSpec) -> torch.Tensor:
            device = self._place_for_cuda(world, over_nccl) if outline.is_cuda else "cpu"
            return torch.empty(outline.shape, dtype=outline.dtype, device=device)

        description = memoryview(arrival.description)
        arrival.payload, tensors = payload.decode(description, max_bytes, allocate)
        return self._move(False, tensors, over_nccl)

    def _place_for_cuda(self, world: World, over_nccl: bool) -> torch.device | str:
        gpu = _gpu_of(world) if over_nccl == self._uses_nccl else None
        if gpu is None and over_nccl:
            raise ValueError(
                "its CUDA tensors come over NCCL, which this member cannot use. Send CPU tensors,"
                ' or give both members transport="host"'
            )
        return gpu or "cpu"

    def _move(self, outgoing: bool, tensors: list[torch.Tensor], over_nccl: bool) -> Parts:
        on_host: list[torch.Tensor] = []
        on_gpu: list[torch.Tensor] = []
        for tensor in tensors:
            if tensor.numel() > 0:
                (on_gpu if over_nccl and tensor.is_cuda else on_host).append(tensor)
        works = self._lane.move(outgoing, on_host)
        return Parts(works, self._turns.start(outgoing, on_gpu) if on_gpu else None)

    def _or_refuse(self, step: Callable[..., _T], *arguments: Any) -> _T:
        """The rest of the payload cannot be skipped, and its sender must not wait for ever.

        Serving recognizes a refusal by the first words of the reason.
        """
        try:
            return step(*arguments)
        except BrokenWorldError:
            raise
        except (ValueError, RuntimeError, MemoryError) as error:
            reason = (
                f"it refused a payload from rank {self._lane.peer}: {str(error) or repr(error)}"
            )
            raise self._lane.abort(reason) from error


def description_in(head: bytearray, max_bytes: int) -> bytearray:
    """As much of it as `head` holds, with room for the tail."""
    version, _, length = HEAD.unpack_from(head)
    if version != FORMAT:
        raise ValueError(f"it has format {version}, and this release reads format {FORMAT}")
    limits.check("bytes outside tensors", length, limits.MAX_METADATA_BYTES)
    limits.check("bytes", length, max_bytes)
    return head[HEAD.size : HEAD.size + length].ljust(length)


def _gpu_of(world: World) -> torch.device | None:
    """Where this member keeps CUDA tensors, if it can."""
    if (device := world.device) is not None and device.type == "cuda":
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def _bind(world: World, tensors: list[torch.Tensor]) -> None:
    """Raises the ValueError for a wrong device now, while nothing has been sent."""
    indices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    if len(indices) > 1:  # Binding to one of them would make later payloads fail too.
        raise ValueError(f"a payload may have tensors on one GPU, not on GPUs {sorted(indices)}")
    for index in indices:
        assert isinstance(world._backend, C.ProcessGroupMultiWorld)
        world._backend.bind(index)
