"""Reads the bytes of tensors, and hashes them at the speed of memory on any device."""

import ctypes
import functools
import hashlib
from typing import Any

import torch

from multiworld._extension import C

_KEYS, _ROW_WORDS = 3, 1024  # The core's kRowKeys and kRowWords.

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether host memory holds the elements as they are, in their order."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Returns the bytes of the elements in their order. They are a copy only where they must be."""
    dense = tensor if is_dense(tensor) else tensor.resolve_conj().resolve_neg().contiguous().cpu()
    if not dense.nbytes:
        return memoryview(b"")
    if not dense.data_ptr():  # A subclass that only wraps other tensors.
        raise RuntimeError(f"a {type(tensor).__name__} has no memory of its own to compare")
    memory: Any = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    memory.owner = dense
    return memoryview(memory)


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Views the elements as integers, which every kernel accepts and copies bit for bit.

    A complex tensor gains a last dimension of size 2.
    """
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(INTEGERS[tensor.element_size()])


@functools.lru_cache(4)
def _keys(seed: bytes) -> bytes:
    return hashlib.shake_128(seed).digest(4 * _KEYS * _ROW_WORDS)


def condense(tensor: torch.Tensor, seed: bytes) -> torch.Tensor:
    """Hashes each 4 KiB of the elements to 24 bytes, on their device. All devices agree.

    The hash is NH (csrc/base/row_hash.h), which is universal: two given rows that do not depend on
    the seed collide with a probability of at most 2**-96, whatever their structure.
    """
    if tensor.is_cpu:
        return C.hash_rows(
            tensor if is_dense(tensor) else as_integers(tensor).contiguous(), _keys(seed)
        )
    return condense_with_kernels(tensor, seed)


def condense_with_kernels(tensor: torch.Tensor, seed: bytes) -> torch.Tensor:
    values = as_integers(tensor)
    rows = -(-values.nbytes // (4 * _ROW_WORDS))
    words = torch.zeros(rows, _ROW_WORDS, dtype=torch.int32, device=tensor.device)
    words.view(-1).view(values.dtype)[: values.numel()].view(values.shape).copy_(values)
    keys = torch.frombuffer(bytearray(_keys(seed)), dtype=torch.int32).view(_KEYS, -1)

    def hash_rows(key: torch.Tensor) -> torch.Tensor:
        left, right = words.long().add_(key).bitwise_and_(2**32 - 1).chunk(2, dim=1)
        return left.mul_(right).sum(1)

    return torch.stack([hash_rows(key) for key in keys.long().to(tensor.device)], dim=1)
