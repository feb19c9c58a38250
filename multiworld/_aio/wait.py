"""`await mw.wait(work)`."""

import asyncio
import inspect
from collections.abc import Coroutine, Generator
from typing import Any

import torch.distributed as dist

from multiworld._aio.cancellation import outlast, postpone_cancellation
from multiworld._aio.notifier import conclude, when_done
from multiworld._extension import C


def wait(work: dist.Work) -> Coroutine[Any, Any, None]:
    """Waits on the event loop until `work` is done and its data is valid, also on a GPU.

    Cancelling the wait for a receive withdraws the receive, and its message goes to the next one.
    If the message has already begun to arrive, the wait returns normally with it, and the task is
    cancelled when it next waits. NCCL cannot withdraw a receive, so there the world is aborted.
    Any other work goes on, and may be waited for again.

    Raises:
        BrokenWorldError: The work failed.
    """
    if not isinstance(work, dist.Work):
        raise TypeError(f"expected the Work of a call with async_op=True, not {work!r}")
    return _AlwaysStarted(wait_in_place(work))


async def wait_in_place(work: dist.Work, *, take_turns: bool = False) -> None:
    """`wait`, for a coroutine that has just started `work`.

    With `take_turns`, other tasks get to run even if the work is done.
    """
    try:
        if not work.is_completed():
            await when_done(work)
        elif take_turns:
            await asyncio.sleep(0)
    except asyncio.CancelledError:
        if not C.stop_receive(work):
            raise
        if not work.is_completed():
            await outlast(when_done(work))
        if not _has_succeeded(work):
            raise
        postpone_cancellation()
    conclude(work)


def _has_succeeded(work: dist.Work) -> bool:
    try:
        conclude(work)
    except RuntimeError:
        return False
    return True


class _AlwaysStarted(Coroutine[Any, Any, None]):
    """A coroutine that gets to handle its cancellation even if its task had not yet run.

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
