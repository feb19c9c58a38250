"""The table of dtypes, and the copies that a tensor may need before it is sent."""

import collections
import ctypes
import re

import torch

from multiworld._c10d.private.tensors import is_shared, storage_id

CPU = torch.device("cpu")

# Every dtype of the installed torch, by a name such as "torch.float32".
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

# Torch cannot copy these dtypes, so they are copied as integers of the same size.
_COPIED_AS = {
    dtype: torch.uint8 if dtype.itemsize == 1 else torch.int16
    for name, dtype in DTYPES.items()
    if re.fullmatch(r"torch\.(u?int[1-7]|bits.*|float4.*)", name)
}


def pack(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a contiguous tensor with the same values, which shares their memory if it can.

    The result is a new object, so reshaping `tensor` in place does not affect a pending transfer.
    """
    return _contiguous(tensor.detach())


def to_bytes(tensor: torch.Tensor) -> bytes:
    """Copies the values of a CPU tensor. For a small one, torch's own copies take far longer."""
    tensor = _contiguous(tensor)
    return ctypes.string_at(_address(tensor), size) if (size := tensor.nbytes) else b""


def from_bytes(data: bytes, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Returns a CPU tensor that owns its memory. `data` must have exactly the tensor's size."""
    tensor = torch.empty(size=shape, dtype=dtype, device=CPU)
    assert len(data) == tensor.nbytes
    if data:
        ctypes.memmove(_address(tensor), data, len(data))
    return tensor


def copy_shared(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Replaces each tensor with a copy if anything outside the list can reach its memory."""
    keys = list(map(storage_id, tensors))
    listed = collections.Counter(keys)
    return [
        _copy(tensor) if is_shared(tensor, listed[key]) else tensor
        for key, tensor in zip(keys, tensors, strict=True)
    ]


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    _check_storage_size(tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor if tensor.is_contiguous() else _copy(tensor.detach())


def _address(tensor: torch.Tensor) -> int:
    """Some tensors have a size but no memory, such as the zeros that autograd makes."""
    if not tensor.untyped_storage().data_ptr():
        raise ValueError("a payload's tensor has no memory")
    return tensor.data_ptr()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in _COPIED_AS:
        return _copy(tensor.view(_COPIED_AS[tensor.dtype])).view(tensor.dtype)
    return tensor.clone(memory_format=torch.contiguous_format)


def _check_storage_size(tensor: torch.Tensor) -> None:
    """A storage can be shrunk under its tensors, as FSDP does with idle parameters."""
    if (span := tensor.numel()) == 0:
        return
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(f"a payload's tensor needs {needed:,} bytes, but its storage has {held:,}")
