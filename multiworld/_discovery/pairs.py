"""Forms a two-member world with each chosen peer, so that a failure breaks only that one."""

import abc
import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic

import torch.distributed as dist

import multiworld as mw
from multiworld._aio.join import create_from_settings
from multiworld._discovery.registry import Registry
from multiworld._discovery.service import M
from multiworld._options import Settings

# Uses a pair's world until it breaks or is no longer needed.
Handler = Callable[[mw.World], Awaitable[None]]


class Pairs(abc.ABC, Generic[M]):
    """Both ends of a connection find each other in the registry, and both then create its world.

    A subclass chooses its peers in `_choose_peers`, after every poll. So a connection that fails or
    breaks is opened again for as long as the peer stays registered.
    """

    def __init__(self, registry: Registry[M], settings: Settings) -> None:
        """The registry's `on_poll` must be `self._post_poll`."""
        self._registry = registry
        self._service = registry.service
        self._me = registry.me
        self._settings = settings
        self._tasks: dict[M, asyncio.Task[None]] = {}  # Each owns the connection to its key.
        self._connecting: set[M] = set()
        self._warning = ""
        self._closed = False

    @property
    def last_error(self) -> str:
        """The likely reason if peers are missing, or an empty string."""
        return self._registry.last_error or self._warning

    async def open(self) -> None:
        self.loop = asyncio.get_running_loop()
        await _run_blocking(self._registry.open)
        self._registry.start()

    async def close(self) -> None:
        self._closed = True
        try:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        finally:
            await _run_blocking(self._registry.close)

    @abc.abstractmethod
    def _choose_peers(self, store: dist.Store, members: list[M]) -> None:
        """Calls `_connect` for each of the registered members that this one needs."""

    def _call_on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        try:
            self.loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:  # The loop has closed, so this member can open no more connections.
            self._registry.stop()

    def _post_poll(self, store: dist.Store, members: list[M]) -> None:
        self._call_on_loop(self._on_poll, store, members)

    def _on_poll(self, store: dist.Store, members: list[M]) -> None:
        if not self._closed:
            for member in self._connecting.difference(members):
                self._tasks[member].cancel()
            self._choose_peers(store, members)

    def _connect(self, store: dist.Store, peer: M, handle: Handler) -> None:
        """Does nothing if there is a connection already, or the two members never connect."""
        if peer not in self._tasks and (pair := self._service.pair(self._me, peer)):
            task = self._tasks[peer] = asyncio.create_task(self._run(store, peer, pair, handle))
            task.add_done_callback(lambda _: self._tasks.pop(peer))

    async def _run(self, store: dist.Store, peer: M, pair: tuple[M, M], handle: Handler) -> None:
        service, role = self._service, self._service.describe(peer)
        name, rank = service.world_name(pair), int(pair[0] == self._me)
        self._connecting.add(peer)
        try:
            # The world is unlisted, since both of its ends may be in one process.
            world = await create_from_settings(name, rank, 2, store, self._settings, listed=False)
        except (RuntimeError, ValueError) as error:
            self._warn(f"cannot connect to {role}: {error}")
            return
        finally:
            self._connecting.remove(peer)
        try:
            await handle(world)
        except mw.BrokenWorldError as error:
            if error.cause != "left":
                service.log.info("%s lost %s: %s", service.title, role, error)
            if error.cause == "exited":
                self._registry.evict(peer)
        except Exception as error:
            service.log.exception("%s aborts its connection to %s", service.title, role)
            world.abort(repr(error))
        finally:
            await _run_blocking(world.destroy)

    def _warn(self, warning: str) -> None:
        if warning != self._warning:
            self._warning = warning
            self._service.log.warning("%s: %s", self._service.title, warning)


async def _run_blocking(action: Callable[[], None]) -> None:
    """Runs `action` even if cancelled, and on a thread, as a frozen store or peer can block it."""
    try:
        done = asyncio.get_running_loop().run_in_executor(None, action)
    except RuntimeError:  # Python is exiting, and its executors take no more work.
        action()
    else:
        await asyncio.shield(done)
