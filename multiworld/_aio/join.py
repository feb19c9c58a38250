"""`await mw.create_world_async(...)`."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from multiworld._aio.cancellation import outlast
from multiworld._core import registry
from multiworld._core.creation import create
from multiworld._errors import JoinError
from multiworld._options import Settings
from multiworld._world import World, wrap

_T = TypeVar("_T")

_unlisted = itertools.count()


async def create_world_async(
    name: str,
    rank: int,
    size: int,
    store: str | dist.Store | None,
    *,
    listed: bool = True,
    **options: Any,
) -> World:
    """`create_world`, with the same arguments, for an event loop.

    Any number of calls may be pending. By the time a cancelled one raises, its name and any port
    that it opened are free.

    Args:
        listed: With False, `worlds()` and `get_world` do not show the world, and its name need not
            be unique in this process. It is for the worlds that a library keeps to itself.
    """
    return await found_async(name, rank, size, store, Settings.of_keywords(options), listed=listed)


async def found_async(
    name: str,
    rank: int,
    size: int,
    store: str | dist.Store | None,
    settings: Settings,
    *,
    listed: bool,
) -> World:
    """`create_world_async`, for a caller that has resolved its settings already."""
    settings = _on_this_threads_device(settings)
    cancelled = threading.Event()

    def interrupt() -> None:
        if cancelled.is_set():
            raise JoinError("the join was cancelled")

    def join() -> World:
        scope = contextlib.nullcontext() if listed else registry.within(f"~{next(_unlisted)}")
        with scope:
            return wrap(create(name, rank, size, store, settings, interrupt=interrupt))

    joining = _on_a_thread(join)
    try:
        await asyncio.wait([joining])
    except asyncio.CancelledError:
        cancelled.set()
        await outlast(joining)
        if joining.exception() is None:
            await outlast(_on_a_thread(joining.result().destroy))
        raise
    return joining.result()


def _on_this_threads_device(settings: Settings) -> Settings:
    """A bare "cuda" means the current device of this thread, not of the one that joins."""
    if settings.device != torch.device("cuda"):
        return settings
    return dataclasses.replace(settings, device=torch.device("cuda", torch.cuda.current_device()))


def _on_a_thread(function: Callable[[], _T]) -> asyncio.Future[_T]:
    """Not in the loop's executor, where joins that wait for each other would fill every place."""
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="mw-join", daemon=True).start()
    return asyncio.wrap_future(outcome)
