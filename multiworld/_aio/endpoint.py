"""One end of a channel.

The extension moves all that goes through host memory, and csrc/python/channel.h describes those
messages. This module adds the transfers over NCCL.
"""

import asyncio
import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist

from multiworld._aio.launch_order import LaunchOrder, NcclTransfer
from multiworld._aio.notifier import wait_all
from multiworld._aio.peer_link import PeerLink
from multiworld._codec.payload import Snapshot
from multiworld._codec.tensors import CPU
from multiworld._errors import BrokenWorldError
from multiworld._extension import C
from multiworld._world import World

# What the extension raises if it has started none of a payload's transfers.
_NOT_STARTED = TypeError, ValueError, RuntimeError, MemoryError


@dataclasses.dataclass(slots=True)
class PendingSend:
    """Transfers that have been started. They continue if a wait for them is cancelled."""

    on_host: list[dist.Work]
    over_nccl: NcclTransfer | None = None

    async def wait(self, *, polls: bool = True) -> None:
        await wait_all(*self.on_host, polls=polls)
        if self.over_nccl is not None:
            await self.over_nccl.wait()


class Endpoint:
    """This member's end of the channel to one peer, in one epoch. Its calls must not overlap.

    To receive, call `advance` until it returns None, wait for `from_nccl` if that is set, and call
    `take`. A receiver that gives up calls `stop_receiving`, and the next one resumes.
    """

    def __init__(self, world: World, epoch: C.Epoch, peer: int) -> None:
        self.link = PeerLink(world, epoch, peer)
        self.order = LaunchOrder(self.link, is_leader=epoch.rank < peer)
        self.from_nccl: NcclTransfer | None = None
        self._uses_nccl = world._settings.transport != "host"
        self._peer = C.ChannelPeer(world._backend, epoch, peer)
        self._receiver = C.ChannelReceiver(self._peer)

    def start_send(self, snapshot: Snapshot, on_gpu: list[torch.Tensor]) -> PendingSend | None:
        """`on_gpu` is what `snapshot.pack()` has returned. Returns None if all has been sent."""
        if on_gpu:
            self.link.bind_gpu(on_gpu)
        if not (on_gpu and self._uses_nccl):
            sends = self._peer.send(snapshot, self._uses_nccl)
            return PendingSend(sends) if sends else None
        works = None
        try:
            works = self._peer.send(snapshot, True)
            return PendingSend(works, self.order.enqueue(True, on_gpu))
        except BaseException as error:
            # A signal's handler can raise after the header has gone and before `works` is set. The
            # peer would then fill this payload with the tensors of the next one.
            if works is not None or not isinstance(error, _NOT_STARTED):
                self.link.abort(f"it could send only part of a payload: {error!r}")
            raise

    def advance(self, world: World, max_bytes: int) -> dist.Work | None:
        """Returns a transfer to wait for, unless all that comes through host memory has arrived.

        It aborts the world if it cannot accept the payload, which cannot be skipped. Serving
        recognizes such a refusal by the first words of the reason, so they must not change.
        """
        on_gpu: list[torch.Tensor] = []
        allocate = functools.partial(self._allocate_cuda, world, on_gpu)
        try:
            work = self._receiver.advance(max_bytes, allocate)
            if on_gpu:
                self.from_nccl = self.order.enqueue(False, on_gpu)
            return work
        except BrokenWorldError:
            raise
        except (ValueError, RuntimeError, MemoryError) as error:
            reason = f"it refused a payload from rank {self.link.peer}: {str(error) or repr(error)}"
            raise self.link.abort(reason) from error
        except BaseException as error:
            # After a signal's handler has raised, the next call would return unfilled tensors.
            if on_gpu and self.from_nccl is None:
                self.link.abort(f"it could receive only part of a payload: {error!r}")
                self._receiver.reset()
            raise

    def take(self) -> Any:
        self.from_nccl = None
        return self._receiver.take()

    def stop_receiving(self, cause: BaseException) -> None:
        if isinstance(cause, asyncio.CancelledError):
            # A receive that stayed posted would break the world if the peer left.
            self._receiver.withdraw()
        elif isinstance(cause, BrokenWorldError):
            self._receiver.reset()  # The payload can never complete, and may be large.
            self.from_nccl = None

    def _allocate_cuda(
        self,
        world: World,
        from_nccl: list[torch.Tensor],
        shape: list[int],
        dtype: torch.dtype,
        over_nccl: bool,
    ) -> torch.Tensor:
        gpu = _gpu_of(world) if over_nccl == self._uses_nccl else None
        if over_nccl and gpu is None:
            raise ValueError(
                "its CUDA tensors come over NCCL, which this member cannot use. Send CPU"
                ' tensors, or give both members transport="host"'
            )
        tensor = torch.empty(shape, dtype=dtype, device=gpu or CPU)
        if over_nccl:
            from_nccl.append(tensor)
        return tensor


def _gpu_of(world: World) -> torch.device | None:
    """The GPU on which this member receives CUDA tensors, if it has one."""
    if (device := world.device) is not None and device.type == "cuda":
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
