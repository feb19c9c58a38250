"""Waits for a Work on an event loop."""

import asyncio
import contextlib
import inspect
from collections.abc import Coroutine, Generator
from typing import Any

import torch.distributed as dist

from multiworld._aio.cancellation import defer_cancellation, wait_uncancellable
from multiworld._aio.notifier import check_result, when_done
from multiworld._aio.polling import poll
from multiworld._extension import C


def wait(work: dist.Work) -> Coroutine[Any, Any, None]:
    """Waits on the event loop until `work` is done and its data is valid, also on a GPU.

    Cancelling the wait for a receive withdraws that receive, and the next one gets the message.
    If the message has already begun to arrive, the wait returns normally with it, and the task is
    cancelled when it next waits. NCCL cannot withdraw a receive, so there the world is aborted.
    Any other work continues, and may be waited for again.

    Raises:
        BrokenWorldError: The work failed.
    """
    if not isinstance(work, dist.Work):
        raise TypeError(f"expected the Work of a call with async_op=True, not {work!r}")
    return _AlwaysStarted(wait_for_work(work))


async def wait_for_work(work: dist.Work, *, always_yield: bool = False) -> None:
    """The body of `wait`. Await it directly only in the coroutine that has just started `work`."""
    try:
        if work.is_completed():
            if always_yield:
                await asyncio.sleep(0)
        elif not await poll(work):
            await when_done(work)
    except asyncio.CancelledError:
        if not C.stop_receive(work):
            raise
        if not work.is_completed():
            await wait_uncancellable(when_done(work))
        with contextlib.suppress(RuntimeError):  # The receive was withdrawn, or has failed.
            check_result(work)
            defer_cancellation()
            return
        raise
    check_result(work)


class _AlwaysStarted(Coroutine[Any, Any, None]):
    """A coroutine that handles its cancellation even if its task is cancelled before it starts.

    The receive is posted before `wait` is called, so it must be withdrawn in that case too.
    """

    def __init__(self, inner: Coroutine[Any, Any, None]) -> None:
        self._inner = inner

    def __await__(self) -> Generator[Any, None, None]:
        return self._inner.__await__()

    def send(self, value: Any) -> Any:
        return self._inner.send(value)

    def throw(self, *error: Any) -> Any:
        if inspect.getcoroutinestate(self._inner) == inspect.CORO_CREATED:
            self._inner.send(None)
        return self._inner.throw(*error)

    def close(self) -> None:
        self._inner.close()
