"""The wire protocol of a channel.

A payload starts with a fixed-size header on the host engine, so a receiver can always post a
receive for it without occupying a GPU. A small payload of CPU tensors is all in its header.
Otherwise an overflow message holds any metadata that the header has no room for, and each tensor
then follows as one message, without a copy.
"""

import asyncio
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from multiworld._aio import header
from multiworld._aio.launch_order import LaunchOrder, NcclTransfer
from multiworld._aio.loop_lock import LoopLock
from multiworld._aio.notifier import wait_all
from multiworld._aio.peer_link import PeerLink, Tag
from multiworld._codec import payload
from multiworld._codec.tensors import CPU, pack
from multiworld._errors import BrokenWorldError
from multiworld._extension import C
from multiworld._world import World

_T = TypeVar("_T")


@dataclasses.dataclass(slots=True)
class PendingTransfers:
    """Transfers that have been started. They continue if a wait for them is cancelled."""

    on_host: list[dist.Work]
    over_nccl: NcclTransfer | None

    async def wait(self) -> None:
        await wait_all(*self.on_host)
        if self.over_nccl is not None:
            await self.over_nccl.wait()


@dataclasses.dataclass(slots=True)
class _Incoming:
    """A partly received payload. Each field is set once, so a cancelled receive can resume."""

    header_work: dist.Work
    metadata: bytearray | None = None
    overflow_work: dist.Work | None = None
    transfers: PendingTransfers | None = None
    payload: Any = None


class Endpoint:
    """This member's end of the channel to one peer, in one epoch."""

    def __init__(self, world: World, epoch: C.Epoch, peer: int) -> None:
        self.link = PeerLink(world, epoch, peer)
        self._order = LaunchOrder(self.link, is_leader=epoch.rank < peer)
        self._uses_nccl = world._settings.transport != "host"
        self._receive_lock = LoopLock()
        self._incoming: _Incoming | None = None
        self._header = bytearray(header.SIZE)  # Of the incoming payload.
        self._header_tensor = torch.frombuffer(self._header, dtype=torch.uint8)
        self._start_lock = threading.RLock()
        self._is_starting = False

    def start_send(self, metadata: bytes, tensors: list[torch.Tensor]) -> PendingTransfers:
        if header.fits_inline(metadata, tensors):
            message = header.encode_inline(metadata, tensors)
            work = self._start_alone(self.link.send_bytes, Tag.HEADER, message)
            return PendingTransfers([work], None)
        tensors = list(map(pack, tensors))  # This can fail, so it comes before the first send.
        return self._start_alone(self._send_split, metadata, tensors)

    async def receive(self, world: World, max_bytes: int) -> Any:
        async with self._receive_lock:
            try:
                return await self._resume_receive(world, max_bytes)
            except asyncio.CancelledError:
                # A receive that stayed posted would break the world if the peer left.
                if self._incoming is not None and C.cancel(self._incoming.header_work):
                    self._incoming = None
                raise
            except BrokenWorldError:
                self._incoming = None  # It can never complete, and its tensors may be large.
                raise

    def _start_alone(self, start: Callable[..., _T], *arguments: Any) -> _T:
        """Starts a payload's transfers under a lock, so that threads never interleave payloads.

        It raises where a plain lock would deadlock: in a signal handler that interrupts its holder.
        """
        with self._start_lock:
            if self._is_starting:
                raise RuntimeError("this call interrupted another on the channel to this peer")
            try:
                self._is_starting = True
                self._order.check_loop()
                return start(*arguments)
            finally:
                self._is_starting = False

    def _send_split(self, metadata: bytes, tensors: list[torch.Tensor]) -> PendingTransfers:
        overflow = bytearray(memoryview(metadata)[header.CAPACITY :])
        self.link.bind_gpu(tensors)
        works = [self.link.send_bytes(Tag.HEADER, header.encode_split(metadata, self._uses_nccl))]
        try:
            if overflow:
                works.append(self.link.send_bytes(Tag.OVERFLOW, overflow))
            transfers = self._start_tensors(True, tensors, self._uses_nccl)
        except BaseException as error:
            self.link.abort(f"it could send only part of a payload: {error!r}")
            raise
        transfers.on_host += works
        return transfers

    async def _resume_receive(self, world: World, max_bytes: int) -> Any:
        if self._incoming is None:
            self._incoming = _Incoming(self.link.start(False, Tag.HEADER, self._header_tensor))
        incoming = self._incoming
        await wait_all(incoming.header_work)
        if header.FIELDS.unpack_from(self._header)[0] == header.INLINE:
            whole = self._start_alone(
                self._or_refuse, header.decode_inline, self._header, max_bytes
            )
            self._incoming = None
            return whole
        if incoming.metadata is None:
            self._or_refuse(self._on_header, incoming, max_bytes)
        if incoming.overflow_work is not None:
            await wait_all(incoming.overflow_work)
        if incoming.transfers is None:
            incoming.transfers = self._start_alone(
                self._or_refuse, self._on_metadata, incoming, world, max_bytes
            )
        await incoming.transfers.wait()
        self._incoming = None
        return incoming.payload

    def _on_header(self, incoming: _Incoming, max_bytes: int) -> None:
        incoming.metadata = header.decode_split(self._header, max_bytes)
        if len(incoming.metadata) > header.CAPACITY:
            overflow = memoryview(incoming.metadata)[header.CAPACITY :]
            incoming.overflow_work = self.link.recv_bytes(Tag.OVERFLOW, overflow)

    def _on_metadata(self, incoming: _Incoming, world: World, max_bytes: int) -> PendingTransfers:
        assert incoming.metadata is not None
        _, over_nccl, _ = header.FIELDS.unpack_from(self._header)

        def allocate(spec: payload.TensorSpec) -> torch.Tensor:
            gpu = _gpu_of(world) if spec.is_cuda and over_nccl == self._uses_nccl else None
            if spec.is_cuda and over_nccl and gpu is None:
                raise ValueError(
                    "its CUDA tensors come over NCCL, which this member cannot use. Send CPU"
                    ' tensors, or give both members transport="host"'
                )
            return torch.empty(spec.shape, dtype=spec.dtype, device=gpu or CPU)

        metadata = memoryview(incoming.metadata)
        incoming.payload, tensors = payload.decode(metadata, max_bytes, allocate)
        return self._start_tensors(False, tensors, over_nccl)

    def _start_tensors(
        self, outgoing: bool, tensors: list[torch.Tensor], over_nccl: bool
    ) -> PendingTransfers:
        on_host: list[torch.Tensor] = []
        on_gpu: list[torch.Tensor] = []
        for tensor in tensors:
            if tensor.numel() > 0:
                (on_gpu if over_nccl and tensor.is_cuda else on_host).append(tensor)
        works = self.link.transfer(outgoing, on_host)
        return PendingTransfers(works, self._order.enqueue(outgoing, on_gpu) if on_gpu else None)

    def _or_refuse(self, step: Callable[..., _T], *arguments: Any) -> _T:
        """Aborts the world if `step` fails: the payload cannot be skipped, and its sender waits.

        Serving recognizes a refusal by the first words of the reason, so they must not change.
        """
        try:
            return step(*arguments)
        except BrokenWorldError:
            raise
        except (ValueError, RuntimeError, MemoryError) as error:
            reason = f"it refused a payload from rank {self.link.peer}: {str(error) or repr(error)}"
            raise self.link.abort(reason) from error


def _gpu_of(world: World) -> torch.device | None:
    """The GPU on which this member receives CUDA tensors, if it has one."""
    if (device := world.device) is not None and device.type == "cuda":
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
