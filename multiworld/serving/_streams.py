"""Keeps a stage's CUDA transfers apart from the kernels of its function.

The event loop moves tensors on a stream of its own, which never waits for the function's. A result
is passed on once its own kernels have ended, so no transfer waits for those of a later request, and
no peer's receive occupies its GPU while this one still computes.
"""

import asyncio
from typing import Any

import torch

from multiworld._codec.payload import Snapshot

_POLL_PERIOD = 0.001
_HIGH_PRIORITY = -1  # Torch then takes it from another pool than the function's ordinary streams.


def cuda_tensors(payload: Any) -> list[torch.Tensor]:
    if not torch.cuda.is_initialized():
        return []
    found, unvisited = [], [payload]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, torch.Tensor) and value.is_cuda:
            found.append(value)
        elif isinstance(value, Snapshot):
            unvisited += value.tensors
        elif isinstance(value, dict):
            unvisited += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            unvisited += value
    return found


def use_on_current_stream(request: Any) -> None:
    """For the function's thread. The request's tensors were allocated on the loop's stream.

    Without this, the allocator could give their memory to a later receive while the function's
    kernels still read it.
    """
    for tensor in cuda_tensors(request):
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def wait_for_copies_to_host(result: Snapshot, gpu: int | None) -> None:
    """For the function's thread. A `non_blocking` copy may still be filling a pinned tensor."""
    if torch.cuda.is_initialized() and any(t.is_cpu and t.is_pinned() for t in result.tensors):
        torch.cuda.current_stream(gpu).synchronize()


def record_completion(result: Snapshot) -> tuple[torch.device, torch.cuda.Event] | None:
    """For the function's thread: an event behind the kernels that compute `result`, if any.

    One device is enough, since an edge refuses a payload with tensors on two.
    """
    if not (tensors := cuda_tensors(result)):
        return None
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device := tensors[0].device))
    return device, event


class TransferStream:
    """Belongs to the event loop's thread. It touches no GPU until a payload has a tensor there."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        # One task polls at a time, since the events complete in the order of their requests.
        self._polling = asyncio.Lock()

    def start_for(self, payload: Any) -> None:
        """Moves this thread to the stream, if `payload` is the first with a CUDA tensor."""
        if self._stream is None and (tensors := cuda_tensors(payload)):
            self._stream = torch.cuda.Stream(tensors[0].device, _HIGH_PRIORITY)
            with torch.cuda.device(self._stream.device):  # The current device is to stay.
                torch.cuda.set_stream(self._stream)

    async def wait_for(self, device: torch.device, event: torch.cuda.Event) -> None:
        """Waits on the host. A stream that waited would hold up the transfers of other requests.

        It polls, since a thread that waited for a stuck kernel could not be stopped at exit.
        """

        def has_ended() -> bool:
            with torch.cuda.device(device):  # Or CUDA would make a context on device 0.
                return bool(event.query())

        async with self._polling:
            while not has_ended():
                await asyncio.sleep(_POLL_PERIOD)
