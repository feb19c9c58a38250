"""Operations on a manager's worlds. Ranks are always ranks of the world."""

import asyncio
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from multiworld._aio.cancellation import has_deferred_cancellation
from multiworld._aio.wait import wait_for_work
from multiworld._compat.world_table import WorldTable

_SUM = dist.ReduceOp.SUM


class WorldCommunicator:
    """Operations on the worlds of a `WorldManager`, whose `communicator` it is.

    Each operation raises `BrokenWorldException` if its world is broken, removed or unknown, and
    handles cancellation as `multiworld.wait` does.
    """

    def __init__(self, worlds: WorldTable) -> None:
        self._worlds = worlds

    def is_broken(self, world_name: str) -> bool:
        """True if the world is broken, unknown or removed, or if one of its members has left."""
        world = self._worlds.get(world_name)
        return world is None or world._core.destroyed or bool(world.error or world.departed)

    async def send(self, tensor: torch.Tensor, dst: int, world_name: str = "") -> None:
        """Sends `tensor` to rank `dst`."""
        await self._run(world_name, lambda group: group.send([_checked(tensor)], dst, 0))

    async def recv(self, tensor: torch.Tensor, src: int | None, world_name: str = "") -> None:
        """Receives into `tensor` from rank `src`, or from any rank if that is None."""
        if src is None:
            await self._run(world_name, lambda group: group.recv_anysource([_checked(tensor)], 0))
        else:
            await self._run(world_name, lambda group: group.recv([_checked(tensor)], src, 0))

    async def broadcast(self, tensor: torch.Tensor, src: int, world_name: str = "") -> None:
        """Copies `tensor` from rank `src` to all ranks."""
        await self._collective(world_name, dist.broadcast, tensor, group_src=src)

    async def all_reduce(self, tensor: torch.Tensor, op: Any = _SUM, world_name: str = "") -> None:
        """Reduces `tensor` in place, on all ranks."""
        await self._collective(world_name, dist.all_reduce, tensor, op)

    async def reduce(
        self, tensor: torch.Tensor, dst: int, op: Any = _SUM, world_name: str = ""
    ) -> None:
        """Reduces `tensor` into that of rank `dst`."""
        await self._collective(world_name, dist.reduce, tensor, op=op, group_dst=dst)

    async def all_gather(
        self, tensors: list[torch.Tensor], tensor: torch.Tensor, world_name: str = ""
    ) -> None:
        """Fills `tensors` with every rank's `tensor`, on all ranks."""
        await self._collective(world_name, dist.all_gather, tensors, tensor)

    async def gather(
        self,
        tensor: torch.Tensor,
        gather_list: list[torch.Tensor] | None = None,
        dst: int = 0,
        world_name: str = "",
    ) -> None:
        """Fills `gather_list` on rank `dst` with every rank's `tensor`."""
        await self._collective(world_name, dist.gather, tensor, gather_list, group_dst=dst)

    async def scatter(
        self,
        tensor: torch.Tensor,
        scatter_list: list[torch.Tensor] | None = None,
        src: int = 0,
        world_name: str = "",
    ) -> None:
        """Fills each rank's `tensor` from `scatter_list` on rank `src`."""
        await self._collective(world_name, dist.scatter, tensor, scatter_list, group_src=src)

    async def _collective(
        self, name: str, start: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> None:
        await self._run(name, lambda g: start(*arguments, group=g, async_op=True, **keywords))

    async def _run(self, name: str, start: Callable[[dist.ProcessGroup], dist.Work]) -> None:
        if has_deferred_cancellation():
            await asyncio.sleep(0)
        if (world := self._worlds.get(name)) is None:
            error = self._worlds.error_for(name)
        else:
            try:
                work = start(world.group)
            except (ValueError, RuntimeError):
                # Torch no longer knows the group of a world that another thread has just freed.
                if (broken := world.error) is None:
                    raise
                error = broken
            else:
                # pymultiworld always yields, and programs with a task per world rely on that.
                return await wait_for_work(work, always_yield=True)
        await asyncio.sleep(0)  # Otherwise a retry loop would starve the task that joins the world.
        raise error


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    return tensor
