"""Makes both ends of a channel launch their NCCL transfers in one order, once both are ready.

A send that is launched before its receive occupies the GPU while it waits, and blocks every
device-wide synchronization. The order matters too: each direction has its own stream, but streams
can share a hardware queue, where two ends that both launched a send first would deadlock.

So the lower rank is the leader. It launches a receive at once, and a send when the follower has
allocated the tensors and sent READY. It then sends LAUNCHED with the transfer's direction, and the
follower launches in the order of those messages.
"""

import asyncio
import collections
import copy
import dataclasses

import torch
import torch.distributed as dist

from multiworld._aio.loop_lock import IN_USE, LoopLock
from multiworld._aio.notifier import wait_all
from multiworld._aio.peer_link import PeerLink, Tag
from multiworld._errors import BrokenWorldError


@dataclasses.dataclass
class NcclTransfer:
    """The CUDA tensors of one payload."""

    tensors: list[torch.Tensor]
    stream: torch.cuda.Stream  # The stream that was current in `send` or `recv`.
    dequeued: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    works: list[dist.Work] = dataclasses.field(default_factory=list)
    error: BrokenWorldError | None = None  # Set if the transfer could not be launched.

    async def wait(self) -> None:
        """Cancelling the wait does not affect the transfer, since the peer relies on it."""
        await self.dequeued.wait()
        if self.error is not None:
            # Raising the original would give it a traceback, and that would keep the world alive.
            raise copy.copy(self.error)
        await wait_all(*self.works)


class LaunchOrder:
    def __init__(self, link: PeerLink, is_leader: bool) -> None:
        self._link = link
        self._is_leader = is_leader
        self._receive_lock = LoopLock()  # It is fair, which keeps payloads in order.
        self._queues = {outgoing: collections.deque[NcclTransfer]() for outgoing in (False, True)}
        self._tasks: set[asyncio.Task[None]] = set()

    def check_loop(self) -> None:
        """All queued transfers must belong to one event loop."""
        for task in list(self._tasks):
            if task.get_loop() is not asyncio.get_running_loop():
                raise RuntimeError(IN_USE)

    def enqueue(self, outgoing: bool, tensors: list[torch.Tensor]) -> NcclTransfer | None:
        """Returns None if the tensors are all empty."""
        if not (tensors := [tensor for tensor in tensors if tensor.numel() > 0]):
            return None
        transfer = NcclTransfer(tensors, torch.cuda.current_stream(tensors[0].device))
        self._queues[outgoing].append(transfer)
        task = asyncio.create_task((self._lead if self._is_leader else self._follow)(outgoing))
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return transfer

    def _on_done(self, task: asyncio.Task[None]) -> None:
        """A missed launch puts the two ends out of step, so it fails every queued transfer."""
        self._tasks.remove(task)
        error = "its event loop ended" if task.cancelled() else task.exception()
        if error is None:
            return
        if not isinstance(error, BrokenWorldError):
            error = self._link.abort(f"it could not launch a payload's CUDA tensors: {error}")
        for queue in self._queues.values():
            while queue:
                transfer = queue.popleft()
                transfer.error = error
                transfer.dequeued.set()

    async def _lead(self, outgoing: bool) -> None:
        if outgoing:
            async with self._receive_lock:
                await self._recv_byte(Tag.READY)
        self._launch_next(outgoing)
        self._link.send_bytes(Tag.LAUNCHED, bytearray([outgoing]))

    async def _follow(self, outgoing: bool) -> None:
        if not outgoing:
            self._link.send_bytes(Tag.READY, bytearray(1))
        # Each transfer has one LAUNCHED, but the next to arrive may be for the other direction.
        async with self._receive_lock:
            leader_sends = await self._recv_byte(Tag.LAUNCHED)
            self._launch_next(not leader_sends)

    async def _recv_byte(self, tag: Tag) -> int:
        buffer = bytearray(1)
        await wait_all(self._link.recv_bytes(tag, buffer))
        return buffer[0]

    def _launch_next(self, outgoing: bool) -> None:
        transfer = self._queues[outgoing][0]
        # Without the device guard, the stream guard would create a context on this thread's device.
        with torch.cuda.device(transfer.stream.device), torch.cuda.stream(transfer.stream):
            transfer.works = self._link.transfer(outgoing, transfer.tensors)
        self._queues[outgoing].popleft().dequeued.set()
