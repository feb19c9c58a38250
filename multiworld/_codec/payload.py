"""Encodes a payload as metadata and tensors, and decodes metadata that is untrusted.

The codec itself is in csrc/python/payload.h. This module tells it of dtypes and of uncommon types.
"""

import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from multiworld._c10d.private.tensors import unwrap_async
from multiworld._codec.tensors import DTYPES
from multiworld._extension import C

Snapshot = C.Snapshot

_DTYPES = {
    name.removeprefix("torch.").encode(): dtype
    for name, dtype in DTYPES.items()
    if not name.startswith("torch.q")  # Quantized tensors cannot be sent.
}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cuda: bool


def dtype_names() -> list[bytes]:
    """The dtypes that this process can receive, which depend on its release of torch."""
    return list(_DTYPES)


def dtypes_except(names: list[bytes]) -> set[torch.dtype]:
    """The dtypes that this process cannot send to one whose `dtype_names` are `names`."""
    return {_DTYPES[name] for name in _DTYPES.keys() - names}


def encode(payload: object, max_bytes: int) -> tuple[bytes, list[torch.Tensor]]:
    """Returns the metadata and the tensors of `payload`. Raises TypeError or ValueError."""
    snapshot = Snapshot(payload, max_bytes, 0)
    return snapshot.metadata, snapshot.tensors


def decode(
    metadata: memoryview, max_bytes: int, allocate: Callable[[TensorSpec], torch.Tensor]
) -> tuple[Any, list[torch.Tensor]]:
    """Returns the payload, and its tensors, which the caller must still fill. Raises ValueError."""

    def allocate_spec(shape: list[int], dtype: torch.dtype, is_cuda: bool) -> torch.Tensor:
        return allocate(TensorSpec(tuple(shape), dtype, is_cuda))

    return C.decode_payload(bytes(metadata), max_bytes, allocate_spec)


def _to_plain(value: Any) -> Any:
    """Converts a value that the codec does not know to one that it does, or raises TypeError."""
    if isinstance(value, torch.Tensor):
        if type(tensor := unwrap_async(value)) in (torch.Tensor, torch.nn.Parameter):
            return tensor
        raise TypeError(f"a payload cannot hold a {type(tensor).__name__}, only plain tensors")
    if isinstance(value, tuple | list):
        return tuple(value) if isinstance(value, tuple) else list(value)
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, numbers.Complex):
        return complex(value)
    if _is_numpy_scalar(value):
        return value.item() if value.dtype.kind == "b" else value[()]
    raise TypeError(
        f"a payload cannot hold a {type(value).__name__}: only tensors, numbers, strings, bytes and"
        " None, in dicts, lists and tuples"
    )


def _is_numpy_scalar(value: Any) -> bool:
    """Matches the scalars that are no `numbers.Number`: booleans and zero-dimensional arrays."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) not in (numpy.bool_, numpy.ndarray):
        return False
    return value.ndim == 0 and value.dtype.kind in "biufc"


C.install_payload_types(_DTYPES, {dtype: name for name, dtype in _DTYPES.items()}, _to_plain)
