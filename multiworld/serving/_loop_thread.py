"""An event loop on a thread of its own, beside the user's blocking code."""

import asyncio
import atexit
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

# How long Python's exit waits for a loop that is still running to close its connections.
_EXIT_TIMEOUT = 5.0


@contextlib.contextmanager
def loop_thread(
    name: str, main: Coroutine[Any, Any, None], stop: Callable[[], None], on_end: Callable[[], None]
) -> Iterator[None]:
    """Runs `main`, then `on_end`, on a thread. Leaving the block stops it and raises its error."""
    errors: list[BaseException] = []
    exiting = False

    def run() -> None:
        try:
            asyncio.run(main)
        except BaseException as error:
            errors.append(error)
        if not exiting:
            on_end()

    def at_exit() -> None:
        """A daemon thread that returns from torch while Python exits aborts the process."""
        nonlocal exiting
        exiting = True
        stop()
        thread.join(_EXIT_TIMEOUT)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    atexit.register(at_exit)
    try:
        yield
    finally:
        stop()
        thread.join()
        atexit.unregister(at_exit)
    if errors:
        raise errors[0]


class ThreadSafeEvent:
    """An event that any thread or signal handler may set, even before the waiter's loop exists."""

    def __init__(self) -> None:
        self._set = False
        self._wake: Callable[[], object] = lambda: None

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        self._set = True
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._wake()

    async def wait(self) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(event.set)
        if not self._set:
            await event.wait()
