"""Wakes the running event loop when a Work completes."""

import asyncio
import weakref
from datetime import timedelta

import torch.distributed as dist

from multiworld._aio.polling import poll
from multiworld._extension import C

# With a timeout, waiting for CUDA work blocks the host. Without one, it only orders a stream.
_HOST_WAIT = timedelta(days=365)


class _Notifier:
    """One loop's eventfd. The loop's selector owns this object, and frees it on closing."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._eventfd = C.Notifier()
        self._futures: dict[int, asyncio.Future[None]] = {}  # By their ids.
        loop.add_reader(self._eventfd.fileno(), self._on_readable)

    def watch(self, work: dist.Work) -> asyncio.Future[None]:
        future = self._loop.create_future()
        self._futures[id(future)] = future  # First, so that no other future can get this id.
        self._eventfd.watch(work, id(future))
        return future

    def _on_readable(self) -> None:
        for key in self._eventfd.take():
            future = self._futures.pop(key, None)
            if future is not None and not future.done():
                future.set_result(None)


# By the id of the loop, which cannot be reused while the notifier holds that loop.
_notifiers: weakref.WeakValueDictionary[int, _Notifier] = weakref.WeakValueDictionary()


def when_done(work: dist.Work) -> asyncio.Future[None]:
    """Completes once `work` has succeeded or failed. Cancelling it does not affect the work."""
    loop = asyncio.get_running_loop()
    if (notifier := _notifiers.get(id(loop))) is None:
        notifier = _notifiers[id(loop)] = _Notifier(loop)
    return notifier.watch(work)


def check_result(work: dist.Work) -> None:
    """Raises the error of completed work. If it returns, the work's data is valid."""
    work.wait(_HOST_WAIT)


async def wait_all(*works: dist.Work) -> None:
    """Waits for each work and raises the first error. Cancelling it does not affect the works."""
    for work in works:
        if not (work.is_completed() or await poll(work)):
            await when_done(work)
        check_result(work)
