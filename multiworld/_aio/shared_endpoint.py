"""An endpoint that any number of tasks and threads may use."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from multiworld._aio.endpoint import Endpoint, PendingSend
from multiworld._aio.loop_lock import LoopLock
from multiworld._aio.notifier import when_done
from multiworld._aio.polling import poll
from multiworld._codec.payload import Snapshot
from multiworld._extension import C
from multiworld._world import World

_T = TypeVar("_T")


class SharedEndpoint:
    def __init__(self, world: World, epoch: C.Epoch, peer: int) -> None:
        self._endpoint = Endpoint(world, epoch, peer)
        self.link = self._endpoint.link
        self._receive_lock = LoopLock()
        self._start_lock = threading.RLock()
        self._is_starting = False

    def start_send(self, snapshot: Snapshot) -> PendingSend | None:
        on_gpu = snapshot.pack()  # Outside the lock, since it may copy much.
        return self._start_alone(self._endpoint.start_send, snapshot, on_gpu)

    async def receive(self, world: World, max_bytes: int) -> Any:
        endpoint = self._endpoint
        async with self._receive_lock:
            try:
                while (work := self._start_alone(endpoint.advance, world, max_bytes)) is not None:
                    if not await poll(work):
                        await when_done(work)
                if endpoint.from_nccl is not None:
                    await endpoint.from_nccl.wait()
            except BaseException as error:
                endpoint.stop_receiving(error)
                raise
            return endpoint.take()

    def _start_alone(self, start: Callable[..., _T], *arguments: Any) -> _T:
        """Starts a payload's transfers under a lock, so that threads never interleave payloads.

        It raises where a plain lock would deadlock: in a signal handler that interrupts its holder.
        """
        with self._start_lock:
            if self._is_starting:
                raise RuntimeError("this call interrupted another on the channel to this peer")
            try:
                self._is_starting = True
                self._endpoint.order.check_loop()
                return start(*arguments)
            finally:
                self._is_starting = False
