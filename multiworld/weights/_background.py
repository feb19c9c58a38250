"""The thread that moves weights while the program computes."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from multiworld.weights._node import Node

_T = TypeVar("_T")


class Background:
    """Opens a node on an event loop of its own."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._pid = os.getpid()
        self._lock = threading.RLock()  # Keeps the loop running for the length of a call.
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="mw-weights", daemon=True)
        self._thread.start()
        try:
            self._wait_for(node.open())
        except BaseException:
            self.close()
            raise
        # A daemon thread that returns from a torch call while Python exits aborts the process.
        atexit.register(self.close)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(f"{self._node.title} was opened by this process's parent")
        if self._is_closed:
            raise RuntimeError(f"this end of {self._node.title} is closed")

    def call(self, function: Callable[[], _T]) -> _T:
        """Runs `function` on the loop's thread."""

        async def run() -> _T:
            return function()

        with self._lock:
            self.check_open()
            return self._wait_for(run())

    def close(self) -> None:
        if os.getpid() != self._pid:  # A forked child does not have the thread.
            return
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        atexit.unregister(self.close)
        asyncio.run_coroutine_threadsafe(self._finish(), self._loop)
        self._thread.join()

    async def _finish(self) -> None:
        try:
            await self._node.close()
        finally:
            self._loop.stop()

    def _wait_for(self, work: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _run(self) -> None:
        try:
            self._loop.run_forever()
        finally:
            self._loop.close()
