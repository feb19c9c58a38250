"""A lock for what outlives an event loop."""

import asyncio


class LoopLock:
    """Serves one loop after another. An `asyncio.Lock` stays with the first that waits for it."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = asyncio.Lock()

    def on_this_loop(self) -> asyncio.Lock:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._lock.locked():
                raise RuntimeError("the channel to this peer is in use on another event loop")
            self._loop, self._lock = loop, asyncio.Lock()
        return self._lock
