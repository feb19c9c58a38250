"""An asyncio lock that different event loops can use in turn."""

import asyncio
import threading

IN_USE = "the channel to this peer is in use on another event loop"


class LoopLock:
    """Unlike an `asyncio.Lock`, this lock does not stay bound to the first loop that awaits it.

    While a task holds or awaits the lock, tasks of other loops get a RuntimeError.
    """

    def __init__(self) -> None:
        # Guards the other fields. It is reentrant because the garbage collector can close a task
        # that holds this lock at any moment.
        self._mutex = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = asyncio.Lock()
        self._users = 0

    async def __aenter__(self) -> None:
        loop = asyncio.get_running_loop()
        with self._mutex:
            if loop is not self._loop:
                if self._users:
                    raise RuntimeError(IN_USE)
                self._loop, self._lock = loop, asyncio.Lock()
            self._users += 1
        try:
            await self._lock.acquire()
        except BaseException:
            self._remove_user()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self._lock.release()
        self._remove_user()

    def _remove_user(self) -> None:
        with self._mutex:
            self._users -= 1
