"""The wire protocol of a channel.

A payload starts with a fixed-size header on the host engine, so a receiver can always post a
receive for it without occupying a GPU. The header holds as much of the payload's metadata as fits,
and an overflow message holds any rest. Each tensor then follows as one message, without a copy.
"""

import asyncio
import dataclasses
import struct
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from multiworld._aio.launch_order import LaunchOrder, NcclTransfer
from multiworld._aio.loop_lock import LoopLock
from multiworld._aio.notifier import wait_all
from multiworld._aio.peer_link import PeerLink, Tag
from multiworld._codec import limits, payload
from multiworld._codec.tensors import pack
from multiworld._errors import BrokenWorldError
from multiworld._extension import C
from multiworld._world import World

_T = TypeVar("_T")

FORMAT = 1

# The format, whether CUDA tensors go over NCCL, and the length of the metadata.
HEADER = struct.Struct("<H?I")
HEADER_BYTES = 512
_INLINE_BYTES = HEADER_BYTES - HEADER.size

_CPU = torch.device("cpu")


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

    header: bytearray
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
        self._start_lock = threading.RLock()
        self._is_starting = False

    def start_send(self, metadata: bytes, tensors: list[torch.Tensor]) -> PendingTransfers:
        tensors = list(map(pack, tensors))  # This can fail, so it comes before the first send.
        return self._start_alone(self._send, metadata, tensors)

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

    def _send(self, metadata: bytes, tensors: list[torch.Tensor]) -> PendingTransfers:
        header = bytearray(HEADER.pack(FORMAT, self._uses_nccl, len(metadata)))
        header += metadata[:_INLINE_BYTES].ljust(_INLINE_BYTES, b"\0")
        overflow = bytearray(memoryview(metadata)[_INLINE_BYTES:])
        self.link.bind_gpu(tensors)
        works = [self.link.send_bytes(Tag.HEADER, header)]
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
            header = bytearray(HEADER_BYTES)
            self._incoming = _Incoming(header, self.link.recv_bytes(Tag.HEADER, header))
        incoming = self._incoming
        await wait_all(incoming.header_work)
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
        incoming.metadata = parse_header(incoming.header, max_bytes)
        if len(incoming.metadata) > _INLINE_BYTES:
            overflow = memoryview(incoming.metadata)[_INLINE_BYTES:]
            incoming.overflow_work = self.link.recv_bytes(Tag.OVERFLOW, overflow)

    def _on_metadata(self, incoming: _Incoming, world: World, max_bytes: int) -> PendingTransfers:
        assert incoming.metadata is not None
        _, over_nccl, _ = HEADER.unpack_from(incoming.header)

        def allocate(spec: payload.TensorSpec) -> torch.Tensor:
            gpu = _gpu_of(world) if spec.is_cuda and over_nccl == self._uses_nccl else None
            if spec.is_cuda and over_nccl and gpu is None:
                raise ValueError(
                    "its CUDA tensors come over NCCL, which this member cannot use. Send CPU"
                    ' tensors, or give both members transport="host"'
                )
            return torch.empty(spec.shape, dtype=spec.dtype, device=gpu or _CPU)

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


def parse_header(header: bytearray, max_bytes: int) -> bytearray:
    """Returns a buffer for the whole metadata, which starts with the part that is in `header`."""
    version, _, length = HEADER.unpack_from(header)
    if version != FORMAT:
        raise ValueError(f"it has format {version}, and this release reads format {FORMAT}")
    limits.check("bytes outside tensors", length, limits.MAX_METADATA_BYTES)
    limits.check("bytes", length, max_bytes)
    return header[HEADER.size : HEADER.size + length].ljust(length)


def _gpu_of(world: World) -> torch.device | None:
    """The GPU on which this member receives CUDA tensors, if it has one."""
    if (device := world.device) is not None and device.type == "cuda":
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
