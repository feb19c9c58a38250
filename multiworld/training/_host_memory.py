"""Host memory of an exact size, which goes back to the system when its last tensor is freed.

Torch's allocator for pinned memory rounds sizes up to a power of two, and keeps what is freed.
"""

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

# Linux's MADV_WIPEONFORK, which `mmap` does not name. A forked child, such as a loader's worker,
# would otherwise keep the old contents of every page that the next snapshot overwrites.
_WIPE_ON_FORK = 18


class _Pages(mmap.mmap):
    _pinning: tuple[int, torch.device, int] | None = None  # The process, the GPU and the address.

    def pin(self, gpu: torch.device) -> None:
        address = torch.frombuffer(self, dtype=torch.uint8).data_ptr()
        runtime: Any = torch.cuda.cudart()
        with torch.cuda.device(gpu):
            torch.cuda.check_error(runtime.cudaHostRegister(address, len(self), 1))  # Portable.
        self._pinning = os.getpid(), gpu, address

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._pinning is not None and not is_finalizing():
            process, gpu, address = self._pinning
            if process == os.getpid():  # A forked child cannot use CUDA.
                runtime: Any = torch.cuda.cudart()
                with torch.cuda.device(gpu):
                    runtime.cudaHostUnregister(address)


class HostMemory:
    """With a `gpu`, the memory is pinned, so that the host need not wait for copies into it."""

    def __init__(self, size: int, gpu: torch.device | None = None) -> None:
        self.size = size
        self._pages = _Pages(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
        for advice in mmap.MADV_HUGEPAGE, _WIPE_ON_FORK:
            with contextlib.suppress(OSError):  # A kernel may lack it, which costs only resources.
                self._pages.madvise(advice)
        if gpu is not None:
            self._pages.pin(gpu)

    def tensor(self, start: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor that begins at byte `start`, and whose storage has only its elements."""
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self._pages, dtype=dtype, count=count, offset=start).view(shape)

    def as_bytes(self) -> torch.Tensor:
        return self.tensor(0, [self.size], torch.uint8)
