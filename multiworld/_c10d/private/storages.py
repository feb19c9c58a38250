"""Finds out whether anything else can reach a tensor's memory."""

import functools
import sys

import torch


def identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that have the same storage."""
    return int(tensor.untyped_storage()._cdata)


def is_shared(tensor: torch.Tensor, known: int) -> bool:
    """Whether more than `known` tensors, this one included, or any other owner, can reach it."""
    if _is_external(tensor):
        return True
    return _references(tensor) != _references_for_one_tensor() + known - 1


def _is_external(tensor: torch.Tensor) -> bool:
    """Whether the memory has users that torch does not count.

    Torch cannot resize memory that it does not own, such as NumPy's, or the outputs of the CUDA
    graphs that torch.compile records. It calls every CUDA storage shared.
    """
    storage = tensor.untyped_storage()
    return not storage.resizable() or (tensor.is_cpu and bool(storage.is_shared()))


def _references(tensor: torch.Tensor) -> int:
    """To the storage: from tensors in C++, and to its one Python object."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)


@functools.cache
def _references_for_one_tensor() -> int:
    """It is measured, since it depends on the versions of torch and Python."""
    return _references(torch.empty(1, device="cpu"))
