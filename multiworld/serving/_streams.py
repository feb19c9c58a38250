"""Keeps a stage's CUDA transfers apart from the kernels of its function.

The event loop transfers tensors on its own stream, which never waits for the function's stream. A
result is sent once its own kernels have ended. So no transfer waits for a later request's kernels,
and no receive occupies a peer's GPU while this worker still computes.

`TransferStream` belongs to the loop's thread. The other functions run on the user's threads.
"""

import asyncio
import contextlib
import time
from typing import Any

import torch

from multiworld._codec.payload import Snapshot

_POLL_PERIOD = 0.001
_HIGH_PRIORITY = -1  # Torch pools these streams apart from the function's ordinary ones.


def gpu_for(device: torch.device | None) -> int | None:
    """The index of the GPU on which CUDA tensors are to arrive, if one has been chosen."""
    if device is None:
        return torch.cuda.current_device() if torch.cuda.is_initialized() else None
    return torch.cuda.current_stream(device).device_index if device.type == "cuda" else None


def use_gpu(gpu: int | None) -> None:
    """Makes the result of `gpu_for` the current device of the loop's thread."""
    if gpu is not None and gpu != torch.cuda.current_device():
        torch.cuda.set_device(gpu)


def _cuda_tensors(payload: Any) -> list[torch.Tensor]:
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


def record_current_stream(request: Any) -> None:
    """Keeps the allocator from giving the tensors to a later receive while kernels read them."""
    for tensor in _cuda_tensors(request):
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def wait_for_copies_to_host(result: Snapshot, gpu: int | None) -> None:
    """A `non_blocking` copy may still be filling a pinned tensor."""
    if torch.cuda.is_initialized() and any(t.is_cpu and t.is_pinned() for t in result.tensors):
        torch.cuda.current_stream(gpu).synchronize()


def record_completion(result: object) -> tuple[torch.device, torch.cuda.Event] | None:
    """Records an event after the kernels that compute `result`. A payload has at most one GPU."""
    if not (tensors := _cuda_tensors(result)):
        return None
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device := tensors[0].device))
    return device, event


class TransferStream:
    """The event loop's stream. It touches no GPU until a payload has a tensor on one."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        # One task polls at a time, since the events complete in the order of their requests.
        self._polling = asyncio.Lock()
        # Since when an event has been awaited, and which. It stays if the wait is cancelled.
        self._awaited: tuple[float, torch.device, torch.cuda.Event] | None = None

    def activate_for(self, payload: Any) -> None:
        """Creates the stream and makes it current, if `payload` is the first with a CUDA tensor."""
        if self._stream is None and (tensors := _cuda_tensors(payload)):
            self._stream = torch.cuda.Stream(tensors[0].device, _HIGH_PRIORITY)
            with torch.cuda.device(self._stream.device):  # set_stream also changes the device.
                torch.cuda.set_stream(self._stream)

    async def wait_for(self, device: torch.device, event: torch.cuda.Event) -> None:
        """Waits on the host, since a waiting stream would block the transfers of other requests.

        It polls, since a thread that is blocked on a stuck kernel could not be stopped at exit.
        """
        async with self._polling:
            while not _has_ended(device, event):
                self._awaited = self._awaited or (time.monotonic(), device, event)
                await asyncio.sleep(_POLL_PERIOD)
            self._awaited = None

    def seconds_waited(self) -> float:
        """How long the kernels of the oldest unfinished result have been awaited, or 0."""
        if self._awaited is not None:
            since, device, event = self._awaited
            with contextlib.suppress(RuntimeError):  # A kernel has failed, which ends it too.
                if not _has_ended(device, event):
                    return time.monotonic() - since
            self._awaited = None
        return 0.0


def _has_ended(device: torch.device, event: torch.cuda.Event) -> bool:
    with torch.cuda.device(device):  # Otherwise CUDA creates a context on device 0.
        return bool(event.query())
