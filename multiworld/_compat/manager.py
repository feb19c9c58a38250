"""Joins and leaves worlds by name."""

import asyncio
import concurrent.futures
import contextlib
from typing import Any

import torch

from multiworld._aio.join import create_world_async
from multiworld._checks import Seconds, choice
from multiworld._compat.communicator import WorldCommunicator
from multiworld._compat.world_table import WorldTable
from multiworld._core.store import join_address
from multiworld._errors import JoinError

_BACKENDS = ("gloo", "nccl", "multiworld")
_UNNAMED = "unnamed"  # pymultiworld names its default world "", which is not a valid name here.
_CPU = torch.device("cpu")


class WorldManager:
    """Joins and leaves worlds by name. A world that breaks is freed at once.

    `enable_monitor` has no effect: heartbeats need no thread per world, and are always on.
    """

    def __init__(self, enable_monitor: bool = True) -> None:
        # There is no lock, so that a signal handler or another thread may remove worlds.
        self._worlds = WorldTable()
        self._joins: dict[str, asyncio.Task[None]] = {}
        # A future per unfinished join, with its world name. A removed join may still hold the name.
        self._unfinished: dict[concurrent.futures.Future[None], str] = {}
        self._communicator = WorldCommunicator(self._worlds)

    @property
    def communicator(self) -> WorldCommunicator:
        """The object whose methods communicate in this manager's worlds."""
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
        self._worlds.remove(world_name)

        # pymultiworld has no regroup, so MULTIWORLD_MIN_SIZE is meant for other worlds.
        options: dict[str, Any] = {"join_timeout": timeout, "min_size": 1}
        if backend != "gloo":
            options["device"] = device
        elif torch.cuda.is_available():
            options["transport"] = "host"
        store = join_address(addr, port)
        earlier = [done for done, name in self._unfinished.copy().items() if name == world_name]

        async def join() -> None:
            if earlier:
                await asyncio.wait([asyncio.wrap_future(each) for each in earlier])
            name = _UNNAMED if world_name == "" else world_name
            world = await create_world_async(name, rank, world_size, store, **options)
            self._worlds.add(world_name, world)
            if self._joins.get(world_name) is not task:  # Removed, but not yet cancelled.
                self._worlds.remove(world_name)
                raise asyncio.CancelledError

        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._unfinished[done] = world_name
        task = self._joins[world_name] = asyncio.create_task(join())
        try:
            await task
        except asyncio.CancelledError:
            if self._joins.get(world_name) is not task:
                raise JoinError(f"world {world_name!r} was removed while it formed") from None
            self._worlds.remove(world_name)  # It may have formed just before the cancellation.
            raise
        finally:
            if self._joins.get(world_name) is task:
                self._joins.pop(world_name, None)
            del self._unfinished[done]
            done.set_result(None)

    def remove_world(self, world_name: str) -> None:
        """Leaves a world and frees its name. Its pending calls raise `BrokenWorldException`."""
        if not self._remove(world_name):
            raise ValueError(f"world {world_name!r} does not exist")

    def cleanup(self) -> None:
        """Leaves every world. Unlike in pymultiworld, it does not end the process."""
        for name in {*self._worlds.names(), *self._joins}:
            self._remove(name)

    def _remove(self, name: str) -> bool:
        if (join := self._joins.pop(name, None)) is not None:
            # Unlike cancel() alone, this also wakes the loop from a signal handler or a thread.
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                join.get_loop().call_soon_threadsafe(join.cancel)
        return self._worlds.remove(name) or join is not None
