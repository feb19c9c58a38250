"""The first message of a payload.

It has a fixed size, so a receiver can post a receive for it without knowing the payload. It holds
the format, whether CUDA tensors go over NCCL, the length of the metadata, and as much of the
metadata as fits. In the inline format all of it fits, and the bytes of each tensor follow.
"""

import io
import math
import struct
from typing import Any

import torch

from multiworld._codec import limits, payload
from multiworld._codec.tensors import from_bytes, to_bytes

SPLIT = 1  # The format in which the tensors, and any rest of the metadata, are later messages.
INLINE = 2  # The format in which the header is the whole payload.

FIELDS = struct.Struct("<H?I")
SIZE = 512
CAPACITY = SIZE - FIELDS.size


def fits_inline(metadata: bytes, tensors: list[torch.Tensor]) -> bool:
    size = len(metadata)
    for tensor in tensors:
        if not tensor.is_cpu:
            return False
        size += tensor.nbytes
    return size <= CAPACITY


def encode_inline(metadata: bytes, tensors: list[torch.Tensor]) -> bytearray:
    parts = FIELDS.pack(INLINE, False, len(metadata)), metadata, *map(to_bytes, tensors)
    return bytearray().join(parts).ljust(SIZE, b"\0")


def encode_split(metadata: bytes, over_nccl: bool) -> bytearray:
    fields = FIELDS.pack(SPLIT, over_nccl, len(metadata))
    return bytearray(fields + metadata[:CAPACITY]).ljust(SIZE, b"\0")


def decode_inline(header: bytearray, max_bytes: int) -> Any:
    """Returns the payload, which shares no memory with `header`. Raises ValueError."""
    _, _, length = FIELDS.unpack_from(header)
    limits.check("bytes for its header", length, CAPACITY)
    end = FIELDS.size + length
    rest = io.BytesIO(header[end:])

    def read_tensor(spec: payload.TensorSpec) -> torch.Tensor:
        size = math.prod(spec.shape) * spec.dtype.itemsize
        if spec.is_cuda or len(data := rest.read(size)) < size:
            raise ValueError("the payload's header lacks the data of a tensor")
        return from_bytes(data, spec.shape, spec.dtype)

    return payload.decode(memoryview(header)[FIELDS.size : end], max_bytes, read_tensor)[0]


def decode_split(header: bytearray, max_bytes: int) -> bytearray:
    """Returns a buffer for the whole metadata, which starts with the part that is in `header`."""
    version, _, length = FIELDS.unpack_from(header)
    if version != SPLIT:
        raise ValueError(f"it has format {version}, and this release reads {SPLIT} and {INLINE}")
    limits.check("bytes outside tensors", length, limits.MAX_METADATA_BYTES)
    limits.check("bytes", length, max_bytes)
    return header[FIELDS.size : FIELDS.size + length].ljust(length)
