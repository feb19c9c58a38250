"""Wakes the running event loop when a Work completes, or when another thread asks it to."""

import asyncio
import itertools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from multiworld._aio.polling import poll
from multiworld._extension import C

# With a timeout, waiting for CUDA work blocks the host. Without one, it only orders a stream.
_HOST_WAIT = timedelta(days=365)


class Notifier:
    """One loop's eventfd. The loop's selector owns this object, and frees it on closing.

    It runs callbacks as soon as the loop wakes. They must not raise.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._eventfd = C.Notifier()
        self._calls: dict[int, tuple[Callable[..., object], tuple[Any, ...]]] = {}  # By token.
        self._tokens = itertools.count()
        loop.add_reader(self._eventfd.fileno(), self._on_readable)

    def call_when_done(self, work: dist.Work, call: Callable[..., object], *arguments: Any) -> None:
        self._calls[token := next(self._tokens)] = call, arguments
        self._eventfd.watch(work, token)

    def call_from_thread(self, call: Callable[..., object], *arguments: Any) -> None:
        """Cheaper than the loop's `call_soon_threadsafe`, and not ordered with it."""
        self._calls[token := next(self._tokens)] = call, arguments
        self._eventfd.notify(token)

    def _on_readable(self) -> None:
        for token in self._eventfd.take():
            call, arguments = self._calls.pop(token)
            call(*arguments)


# By the id of the loop, which cannot be reused while the notifier holds that loop.
_notifiers: weakref.WeakValueDictionary[int, Notifier] = weakref.WeakValueDictionary()


def running_notifier() -> Notifier:
    loop = asyncio.get_running_loop()
    if (notifier := _notifiers.get(id(loop))) is None:
        notifier = _notifiers[id(loop)] = Notifier(loop)
    return notifier


def when_done(work: dist.Work) -> asyncio.Future[None]:
    """Completes once `work` has succeeded or failed. Cancelling it does not affect the work."""
    future = asyncio.get_running_loop().create_future()
    running_notifier().call_when_done(work, _complete, future)
    return future


def _complete(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def check_result(work: dist.Work) -> None:
    """Raises the error of completed work. If it returns, the work's data is valid."""
    work.wait(_HOST_WAIT)


async def wait_all(*works: dist.Work, polls: bool = True) -> None:
    """Waits for each work and raises the first error. Cancelling it does not affect the works."""
    for work in works:
        if not (work.is_completed() or (polls and await poll(work))):
            await when_done(work)
        check_result(work)
