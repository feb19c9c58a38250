"""For steps that a cancellation must not cut in half."""

import asyncio
import contextlib
from typing import Any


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
        if counted:
            if counted.cancelling() < requests:
                return
            counted.uncancel()
        task.cancel()

    task.get_loop().call_soon(strike)
