"""Does all that can fail for a payload's tensors before any part of the payload is sent."""

import re

import torch

# Torch cannot copy these dtypes, so they are copied as integers of their size.
_COPIED_AS = {
    dtype: torch.uint8 if dtype.itemsize == 1 else torch.int16
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    and re.fullmatch(r"torch\.(u?int[1-7]|bits.*|float4.*)", str(dtype))
}


def pack(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with the same values, which shares their memory if it can.

    It keeps its shape if `tensor` is reshaped in place before the transfer is launched.
    """
    _require_storage(tensor)
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor if tensor.is_contiguous() else copy(tensor)


def copy(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with the same values, in new memory."""
    if tensor.dtype in _COPIED_AS:
        return copy(tensor.view(_COPIED_AS[tensor.dtype])).view(tensor.dtype)
    return tensor.clone(memory_format=torch.contiguous_format)


def _require_storage(tensor: torch.Tensor) -> None:
    """A storage can be shrunk under its tensors, as FSDP does with idle parameters."""
    if (span := tensor.numel()) == 0:
        return
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(f"a payload's tensor needs {needed:,} bytes, but its storage has {held:,}")
