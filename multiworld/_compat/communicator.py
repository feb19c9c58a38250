"""Operations on a manager's worlds. Ranks are always ranks of the world."""

import asyncio
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from multiworld._aio.cancelling import is_cancellation_due
from multiworld._aio.wait import wait_in_place
from multiworld._errors import BrokenWorldError
from multiworld._world import World

_SUM = dist.ReduceOp.SUM


class WorldCommunicator:
    """Operations on the worlds of a `WorldManager`, whose `communicator` it is.

    Each raises `BrokenWorldException` if its world is broken, removed or unknown. Cancelling one is
    as for `multiworld.wait`.
    """

    def __init__(self, worlds: Mapping[str, World]) -> None:
        self._worlds = worlds

    def is_broken(self, world_name: str) -> bool:
        """Also True for a name that is unknown or removed, and once a peer has left."""
        world = self._worlds.get(world_name)
        return world is None or world._core.destroyed or bool(world.error or world.departed)

    async def send(self, tensor: torch.Tensor, dst: int, world_name: str = "") -> None:
        await _done((await self._group(world_name)).send([_checked(tensor)], dst, 0))

    async def recv(self, tensor: torch.Tensor, src: int | None, world_name: str = "") -> None:
        group, tensors = await self._group(world_name), [_checked(tensor)]
        await _done(
            group.recv_anysource(tensors, 0) if src is None else group.recv(tensors, src, 0)
        )

    async def broadcast(self, tensor: torch.Tensor, src: int, world_name: str = "") -> None:
        group = await self._group(world_name)
        await _done(dist.broadcast(tensor, group=group, async_op=True, group_src=src))

    async def all_reduce(self, tensor: torch.Tensor, op: Any = _SUM, world_name: str = "") -> None:
        await _done(dist.all_reduce(tensor, op, await self._group(world_name), async_op=True))

    async def reduce(
        self, tensor: torch.Tensor, dst: int, op: Any = _SUM, world_name: str = ""
    ) -> None:
        group = await self._group(world_name)
        await _done(dist.reduce(tensor, op=op, group=group, async_op=True, group_dst=dst))

    async def all_gather(
        self, tensors: list[torch.Tensor], tensor: torch.Tensor, world_name: str = ""
    ) -> None:
        await _done(dist.all_gather(tensors, tensor, await self._group(world_name), async_op=True))

    async def gather(
        self,
        tensor: torch.Tensor,
        gather_list: list[torch.Tensor] | None = None,
        dst: int = 0,
        world_name: str = "",
    ) -> None:
        group = await self._group(world_name)
        await _done(dist.gather(tensor, gather_list, group=group, async_op=True, group_dst=dst))

    async def scatter(
        self,
        tensor: torch.Tensor,
        scatter_list: list[torch.Tensor] | None = None,
        src: int = 0,
        world_name: str = "",
    ) -> None:
        group = await self._group(world_name)
        await _done(dist.scatter(tensor, scatter_list, group=group, async_op=True, group_src=src))

    async def _group(self, name: str) -> dist.ProcessGroup:
        if is_cancellation_due():
            await asyncio.sleep(0)
        if (world := self._worlds.get(name)) is None:
            await asyncio.sleep(0)  # Or a program that retries would shut out the task that joins.
            raise BrokenWorldError(f"world {name!r} is unknown or has been removed", name)
        return world.group


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    return tensor


async def _done(work: Any) -> None:
    # The original always yields, and programs that run a task per world count on it.
    await wait_in_place(work, take_turns=True)
