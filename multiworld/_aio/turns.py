"""Makes a channel's two ends launch their NCCL transfers in one order, and only when both are set.

A world's transfers share one stream. If both ends launched a send first, each would wait for ever
for the receive behind the other's. And a send that is launched before its receiver asks for it
parks a kernel. So the lower rank leads: it launches a transfer once the receiving end has made room
(READY), and tells the other end which way it went (GO). That end launches in the order of the GOs.
"""

import asyncio
import collections
import contextlib
import dataclasses
from typing import Any

import torch
import torch.distributed as dist

from multiworld._aio.bell import finish
from multiworld._aio.lane import Lane, Tag


@dataclasses.dataclass
class _Transfer:
    """The CUDA tensors of one payload."""

    outgoing: bool
    tensors: list[torch.Tensor]
    stream: torch.Stream | None  # Of the call, on which the tensors are made or used.
    launched: asyncio.Future[list[dist.Work]]


class Turns:
    def __init__(self, lane: Lane, leads: bool) -> None:
        self._lane = lane
        self._leads = leads
        self._listening = asyncio.Lock()  # First come, first served, which keeps payloads in order.
        self._unlaunched = {way: collections.deque[_Transfer]() for way in (False, True)}
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, outgoing: bool, tensors: list[torch.Tensor]) -> asyncio.Task[None]:
        """The peer counts on the task, so shield it."""
        loop = asyncio.get_running_loop()
        stream = torch.accelerator.current_stream(tensors[0].device) if tensors[0].is_cuda else None
        transfer = _Transfer(outgoing, tensors, stream, loop.create_future())
        self._unlaunched[outgoing].append(transfer)
        task = loop.create_task(self._carry(transfer))
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()  # Nobody may be waiting any more, and the world has the error too.

    async def _carry(self, transfer: _Transfer) -> None:
        await (self._lead(transfer.outgoing) if self._leads else self._follow(transfer.outgoing))
        await finish(*await transfer.launched)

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
        transfer = self._unlaunched[outgoing].popleft()
        scope: Any = transfer.stream or contextlib.nullcontext()
        with scope:
            transfer.launched.set_result(self._lane.move(outgoing, transfer.tensors))
