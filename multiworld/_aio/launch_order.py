"""Makes a channel's two ends launch their NCCL transfers in one order, and only when both are set.

A send that is launched before its receiver asks for it occupies the GPU for as long as it waits,
and holds up every wait for the whole device. So the lower rank leads: it launches a transfer once
the receiving end has made room (READY), and tells the other end which way it went (GO). That end
launches in the order of the GOs. Each direction has a stream of its own, but streams can share a
hardware queue. There, two ends that both launched a send first would each wait for ever for the
receive behind the other's send.
"""

import asyncio
import collections
import copy
import dataclasses

import torch
import torch.distributed as dist

from multiworld._aio.loop_lock import IN_USE, LoopLock
from multiworld._aio.notifier import finish
from multiworld._aio.peer_link import Lane, Tag
from multiworld._errors import BrokenWorldError


@dataclasses.dataclass
class Transfer:
    """The CUDA tensors of one payload."""

    tensors: list[torch.Tensor]
    stream: torch.cuda.Stream  # Of the call, on which the tensors are made or used.
    settled: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    works: list[dist.Work] = dataclasses.field(default_factory=list)
    error: BrokenWorldError | None = None  # Why it was never launched.

    async def finish(self) -> None:
        """Cancelling it does nothing to the transfer, on which the peer counts."""
        await self.settled.wait()
        if self.error is not None:
            # The original would gain a traceback, through which this transfer would keep its world.
            raise copy.copy(self.error)
        await finish(*self.works)


class Turns:
    def __init__(self, lane: Lane, leads: bool) -> None:
        self._lane = lane
        self._leads = leads
        self._listening = LoopLock()  # First come, first served, which keeps payloads in order.
        self._unlaunched = {way: collections.deque[Transfer]() for way in (False, True)}
        self._tasks: set[asyncio.Task[None]] = set()

    def require_this_loop(self) -> None:
        """The transfers that wait for their launch must all belong to one event loop."""
        if any(task.get_loop() is not asyncio.get_running_loop() for task in list(self._tasks)):
            raise RuntimeError(IN_USE)

    def start(self, outgoing: bool, tensors: list[torch.Tensor]) -> Transfer:
        transfer = Transfer(tensors, torch.cuda.current_stream(tensors[0].device))
        self._unlaunched[outgoing].append(transfer)
        task = asyncio.create_task(self._lead(outgoing) if self._leads else self._follow(outgoing))
        self._tasks.add(task)
        task.add_done_callback(self._after_turn)
        return transfer

    def _after_turn(self, task: asyncio.Task[None]) -> None:
        """A turn that is missed puts the two ends out of step, so it fails every later one."""
        self._tasks.remove(task)
        error = "its event loop ended" if task.cancelled() else task.exception()
        if error is None:
            return
        if not isinstance(error, BrokenWorldError):
            error = self._lane.abort(f"it could not launch a payload's CUDA tensors: {error}")
        for queue in self._unlaunched.values():
            while queue:
                transfer = queue.popleft()
                transfer.error = error
                transfer.settled.set()

    async def _lead(self, outgoing: bool) -> None:
        if outgoing:
            async with self._listening:
                await self._hear(Tag.READY)
        self._launch_next(outgoing)
        self._lane.send_bytes(Tag.GO, bytearray([outgoing]))

    async def _follow(self, outgoing: bool) -> None:
        if not outgoing:
            self._lane.send_bytes(Tag.READY, bytearray(1))
        # There is one GO for each transfer, but the next may be for another's.
        async with self._listening:
            leader_sends = await self._hear(Tag.GO)
            self._launch_next(not leader_sends)

    async def _hear(self, tag: Tag) -> int:
        word = bytearray(1)
        await finish(self._lane.recv_bytes(tag, word))
        return word[0]

    def _launch_next(self, outgoing: bool) -> None:
        transfer = self._unlaunched[outgoing][0]
        # By itself, the stream's scope would end by making a context on this thread's device.
        with torch.cuda.device(transfer.stream.device), torch.cuda.stream(transfer.stream):
            transfer.works = self._lane.move(outgoing, transfer.tensors)
        self._unlaunched[outgoing].popleft().settled.set()
