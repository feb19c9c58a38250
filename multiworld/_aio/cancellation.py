"""For steps that a cancellation must not cut in half."""

import asyncio
import contextlib
from typing import Any

_reprieved: set[asyncio.Task[Any]] = set()  # Their cancellation is postponed, and about to strike.


async def outlast(future: asyncio.Future[Any]) -> None:
    """Waits for `future` however often the task is cancelled. The caller was cancelled already."""
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])


def postpone_cancellation() -> None:
    """Has a cancellation that the current task just caught strike again when it next waits.

    Calling `cancel()` at once will not do. It would discard the result of a task that is about to
    return, and would escape from an `asyncio.timeout` block that is about to end.
    """
    task = asyncio.current_task()
    assert task is not None
    counted: Any = task if hasattr(task, "uncancel") else None  # Python 3.10 keeps no count.
    requests = counted.cancelling() if counted else 0

    def strike() -> None:
        _reprieved.discard(task)
        if counted:
            if counted.cancelling() < requests:
                return
            counted.uncancel()
        task.cancel()

    _reprieved.add(task)
    task.get_loop().call_soon(strike)


def is_cancellation_due() -> bool:
    """If so, yield before posting a receive, or a steady stream would postpone it for ever."""
    return bool(_reprieved) and asyncio.current_task() in _reprieved
