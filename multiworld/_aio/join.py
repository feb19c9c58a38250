"""Creates a world without blocking the event loop."""

import asyncio
import dataclasses
import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from multiworld._aio.cancellation import wait_uncancellable
from multiworld._core.creation import create
from multiworld._errors import JoinError
from multiworld._options import Settings
from multiworld._threads import run_in_thread
from multiworld._world import World, wrap

_T = TypeVar("_T")

_unlisted_ids = itertools.count()


async def create_world_async(
    name: str,
    rank: int | None,
    size: int | None,
    store: str | dist.Store | None,
    *,
    listed: bool = True,
    **options: Any,
) -> World:
    """Like `create_world`, with the same arguments, but does not block the event loop.

    Any number of calls may be pending. By the time a cancelled one raises, its name and any port
    that it opened are free.

    Args:
        listed: With False, `worlds()` and `get_world` do not show the world, and its name need not
            be unique in this process. This is meant for a library's internal worlds.
    """
    settings = Settings.of(options)
    return await create_from_settings(name, rank, size, store, settings, listed=listed)


async def create_from_settings(
    name: str,
    rank: int | None,
    size: int | None,
    store: str | dist.Store | None,
    settings: Settings,
    *,
    listed: bool,
) -> World:
    """Like `create_world_async`, for a caller that has already resolved its settings."""
    if settings.device == torch.device("cuda"):  # The joining thread has another current device.
        device = torch.device("cuda", torch.cuda.current_device())
        settings = dataclasses.replace(settings, device=device)
    cancelled = threading.Event()

    def interrupt() -> None:
        if cancelled.is_set():
            raise JoinError("the join was cancelled")

    def join() -> World:
        scope = None if listed else f"~{next(_unlisted_ids)}"
        return wrap(create(name, rank, size, store, settings, scope=scope, interrupt=interrupt))

    joining = _run_in_thread(join)
    try:
        await asyncio.wait([joining])
    except asyncio.CancelledError:
        cancelled.set()
        await wait_uncancellable(joining)
        if joining.exception() is None:
            await wait_uncancellable(_run_in_thread(joining.result().destroy))
        raise
    return joining.result()


def _run_in_thread(function: Callable[[], _T]) -> asyncio.Future[_T]:
    """Avoids the loop's executor, which joins that wait for each other could exhaust."""
    return asyncio.wrap_future(run_in_thread(function, "mw-join"))
