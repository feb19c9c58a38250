"""Unwraps asynchronous tensors, and finds out whether anything else can reach a storage."""

import functools
import sys
from typing import Any

import torch

_MODULE = "torch.distributed._functional_collectives"  # Slow to import, so only looked up.


def unwrap_async(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for an `AsyncCollectiveTensor` and returns its data. Other tensors pass through.

    Functional collectives return such tensors, and so do tensor-parallel modules. For a CUDA
    tensor, the current stream waits and the host does not.
    """
    kind: Any = getattr(sys.modules.get(_MODULE), "AsyncCollectiveTensor", ())
    return kind.trigger_wait(tensor) if isinstance(tensor, kind) else tensor


def is_shared(tensor: torch.Tensor, known: int) -> bool:
    """Whether the storage has any owner besides `known` tensors, of which `tensor` is one."""
    if _is_external(tensor):
        return True
    return _references(tensor) != _references_for_one_tensor() + known - 1


def _is_external(tensor: torch.Tensor) -> bool:
    """Whether the memory has users that torch does not count.

    A storage is not resizable if torch does not own its memory, as with NumPy arrays and the
    outputs of torch.compile's CUDA graphs. `is_shared()` is true for every CUDA storage, so it is
    only consulted on the CPU.
    """
    storage = tensor.untyped_storage()
    return not storage.resizable() or (tensor.is_cpu and bool(storage.is_shared()))


def _references(tensor: torch.Tensor) -> int:
    """Counts the C++ references to the storage, plus the Python references to its wrapper."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)


@functools.cache
def _references_for_one_tensor() -> int:
    """The count is measured because it depends on the versions of torch and Python."""
    return _references(torch.empty(1, device="cpu"))
