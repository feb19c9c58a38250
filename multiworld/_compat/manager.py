"""Joins and leaves worlds by name."""

import asyncio
from typing import Any

import torch

from multiworld._aio.join import create_world_async
from multiworld._checks import Seconds, choice
from multiworld._compat.communicator import WorldCommunicator
from multiworld._errors import JoinError
from multiworld._store import join_address
from multiworld._world import World

_BACKENDS = ("gloo", "nccl", "multiworld")
_UNNAMED = "unnamed"  # The original's default world is called "", and no world here may be.
_CPU = torch.device("cpu")


class WorldManager:
    """Joins and leaves worlds by name.

    `enable_monitor` has no effect: heartbeats need no thread per world, and are always on.
    """

    def __init__(self, enable_monitor: bool = True) -> None:
        self._worlds: dict[str, World] = {}
        self._joins: dict[str, asyncio.Task[None]] = {}
        self._given_up: dict[asyncio.Task[None], str] = {}  # Joins that may still hold their name.
        self._communicator = WorldCommunicator(self._worlds)

    @property
    def communicator(self) -> WorldCommunicator:
        return self._communicator

    async def initialize_world(
        self,
        world_name: str,
        rank: int,
        world_size: int,
        backend: str = "gloo",
        addr: str = "127.0.0.1",
        port: int = -1,
        timeout: Seconds = 30,
        device: torch.device = _CPU,
    ) -> None:
        """Joins the world whose members meet at `addr` and `port`. `timeout` bounds only the join.

        CPU tensors go over the host engine under every `backend`. With "gloo" so do CUDA tensors,
        and members may share a GPU. Otherwise they go over NCCL, on `device`. A broken world of
        the same name is removed first.

        Raises:
            JoinError: The world did not form, or was removed meanwhile.
        """
        backend = choice("backend", backend, _BACKENDS)
        if world_name in self._joins or not self._communicator.is_broken(world_name):
            raise ValueError(f"world {world_name!r} already exists")
        if world_name in self._worlds:
            self.remove_world(world_name)

        options: dict[str, Any] = {"join_timeout": timeout}
        if backend != "gloo":
            options["device"] = device
        elif torch.cuda.is_available():
            options["transport"] = "host"
        store = join_address(addr, port)
        earlier = [task for task, name in self._given_up.items() if name == world_name]

        async def join() -> None:
            if earlier:
                await asyncio.wait(earlier)
            self._worlds[world_name] = await create_world_async(
                _UNNAMED if world_name == "" else world_name, rank, world_size, store, **options
            )

        task = self._joins[world_name] = asyncio.create_task(join())
        try:
            await task
        except asyncio.CancelledError:
            if self._joins.get(world_name) is not task:
                raise JoinError(f"world {world_name!r} was removed while it formed") from None
            self.remove_world(world_name)  # It may have formed just before.
            raise
        finally:
            self._given_up.pop(task, None)
            if self._joins.get(world_name) is task:
                del self._joins[world_name]

    def remove_world(self, world_name: str) -> None:
        """Leaves a world and frees its name. Its pending calls raise `BrokenWorldException`."""
        if world_name not in self._worlds and world_name not in self._joins:
            raise ValueError(f"world {world_name!r} does not exist")
        if (join := self._joins.pop(world_name, None)) and join.cancel():
            self._given_up[join] = world_name
        if world := self._worlds.pop(world_name, None):
            world.destroy()

    def cleanup(self) -> None:
        """Leaves every world. Unlike the original, it does not end the process."""
        for name in {*self._worlds, *self._joins}:
            self.remove_world(name)
