"""Lets a task finish a step that its cancellation must not interrupt."""

import asyncio
import contextlib
from typing import Any

_deferred: set[asyncio.Task[Any]] = set()  # Tasks that are about to be cancelled again.


async def wait_uncancellable(future: asyncio.Future[Any]) -> None:
    """Swallows cancellations, so call it only in a task that is handling an earlier one."""
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])


def defer_cancellation() -> None:
    """Delivers a cancellation that the current task has just caught again, at its next wait.

    An immediate `cancel()` would discard the result of a task that is about to return, and would
    escape from an `asyncio.timeout` block that is about to end.
    """
    task = asyncio.current_task()
    assert task is not None
    counted: Any = task if hasattr(task, "uncancel") else None  # Python 3.10 keeps no count.
    requests = counted.cancelling() if counted else 0

    def cancel_again() -> None:
        _deferred.discard(task)
        if counted:
            if counted.cancelling() < requests:  # An `asyncio.timeout` block has withdrawn it.
                return
            counted.uncancel()
        task.cancel()

    _deferred.add(task)
    task.get_loop().call_soon(cancel_again)


def has_deferred_cancellation() -> bool:
    """If true, yield before posting a receive. A steady stream could otherwise defer it forever."""
    return bool(_deferred) and asyncio.current_task() in _deferred
