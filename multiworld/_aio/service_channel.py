"""A faster channel for a server, which uses it from one event loop only."""

import asyncio
from collections.abc import Callable
from typing import Any

from multiworld._aio.endpoint import Endpoint, PendingSend
from multiworld._aio.notifier import running_notifier
from multiworld._codec.limits import MAX_BYTES
from multiworld._codec.payload import Snapshot
from multiworld._world import World


class ServiceChannel:
    """This process's only channel to `peer`, on the running loop, in a world that never regroups.

    It has the wire format and the errors of a `Channel`. It takes no lock, needs no task to send,
    wakes none to receive, and never polls, since few of a server's replies come that soon.
    """

    def __init__(self, world: World, peer: int) -> None:
        self._world = world
        self._endpoint = Endpoint(world, world._core.epoch, peer)
        self._notifier = running_notifier()
        # The error of `_deliver`. In a future, it would form a cycle with its traceback and keep
        # the world alive.
        self._failures: list[BaseException] = []

    def start_send(self, payload: Any) -> PendingSend | None:
        """The payload is sent whether or not the caller waits for what this returns."""
        snapshot = Snapshot(payload, MAX_BYTES, 0)
        return self._endpoint.start_send(snapshot, snapshot.pack())

    async def listen(self, on_payload: Callable[[Any], bool]) -> None:
        """Passes each payload to `on_payload`, until that returns False or raises."""
        endpoint = self._endpoint
        try:
            while True:
                paused = asyncio.get_running_loop().create_future()
                self._deliver(on_payload, paused)
                await paused
                if self._failures:
                    raise self._failures.pop()
                if endpoint.from_nccl is None:
                    return
                await endpoint.from_nccl.wait()
                if not on_payload(endpoint.take()):
                    return
        except BaseException as error:
            self._failures.clear()  # A cancellation can come before `listen` has raised one.
            endpoint.stop_receiving(error)
            raise

    def _deliver(self, on_payload: Callable[[Any], bool], paused: asyncio.Future[None]) -> None:
        """Completes `paused` if `listen` is to end, or must wait for a payload's CUDA tensors."""
        endpoint = self._endpoint
        try:
            while not paused.done():
                if (work := endpoint.advance(self._world, MAX_BYTES)) is not None:
                    self._notifier.call_when_done(work, self._deliver, on_payload, paused)
                    return
                if endpoint.from_nccl is not None or not on_payload(endpoint.take()):
                    break
        except BaseException as error:
            self._failures.append(error)
        if not paused.done():
            paused.set_result(None)
