"""Turns the end of a Work into an event of the running loop."""

import asyncio
import itertools
import weakref
from datetime import timedelta

import torch.distributed as dist

from multiworld._extension import C

# Given a timeout, CUDA work waits for its data on the host, and does not merely order a stream.
_ON_THE_HOST = timedelta(days=365)


class _Listener:
    """One loop's eventfd. The loop's selector owns this object, so both go when the loop closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._bell = C.Bell()
        self._tokens = itertools.count()
        self._futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._bell.fileno(), self._on_ring)

    def watch(self, work: dist.Work) -> asyncio.Future[None]:
        token = next(self._tokens)
        self._bell.watch(work, token)
        future = self._futures[token] = self._loop.create_future()
        return future

    def _on_ring(self) -> None:
        for token in self._bell.take():
            future = self._futures.pop(token, None)
            if future is not None and not future.done():
                future.set_result(None)


# By the id of the loop, which cannot be reused while its listener holds it.
_listeners: weakref.WeakValueDictionary[int, _Listener] = weakref.WeakValueDictionary()


def when_done(work: dist.Work) -> asyncio.Future[None]:
    """Completes once `work` has succeeded or failed. Cancelling it does nothing to the work."""
    loop = asyncio.get_running_loop()
    listener = _listeners.get(id(loop))
    if listener is None:
        listener = _listeners[id(loop)] = _Listener(loop)
    return listener.watch(work)


def conclude(work: dist.Work) -> None:
    """Raises the error of work that is done. If it returns, the data is valid."""
    work.wait(_ON_THE_HOST)


async def finish(*works: dist.Work) -> None:
    """Waits for each, and raises the first error. Cancelling it does nothing to the work."""
    for work in works:
        if not work.is_completed():
            await when_done(work)
        conclude(work)
