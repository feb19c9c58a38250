"""The locks of a channel's end, which event loops and threads share."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator

IN_USE = "the channel to this peer is in use on another event loop"


class LoopLock:
    """Serves one loop after another. An `asyncio.Lock` stays with the first that waits for it.

    While a task holds it or waits for it, the tasks of other loops get a RuntimeError.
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
            self._leave()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self._lock.release()
        self._leave()

    def _leave(self) -> None:
        with self._mutex:
            self._users -= 1


class ThreadLock:
    """Raises where a plain lock would deadlock: in a signal handler that interrupted its holder."""

    def __init__(self) -> None:
        self._mutex = threading.RLock()
        self._held = False

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        with self._mutex:
            if self._held:
                raise RuntimeError("this call interrupted another on the channel to this peer")
            try:
                self._held = True
                yield
            finally:
                self._held = False
