"""Digests by which replicas find out whether they hold the same samples or the same tensors."""

import contextlib
import dataclasses
import datetime
import enum
import hashlib
import numbers
import os
import pathlib
import uuid
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from multiworld._codec.digest import as_integers, condense, is_dense, memory_of

DIGEST_BYTES = 32

# A spot check reads about this many elements.
_SPOTS = 256
# A CUDA tensor of more bytes than this is condensed on its GPU.
_CONDENSED_ABOVE = 1 << 16
_MAX_THREADS = 8

_TYPECODES: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}
_PRINTABLE = (
    *(type(None), numbers.Number, enum.Enum, pathlib.PurePath, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta),
)


def _spots(tensor: torch.Tensor) -> bytes | memoryview:
    stride = tensor.numel() // _SPOTS | 1  # An odd one does not stay in the same columns.
    if stride == 1:
        return memory_of(tensor)
    if is_dense(tensor) and not tensor.is_complex():  # Far cheaper than the calls below.
        return memory_of(tensor).cast("B").cast(_TYPECODES[tensor.itemsize])[::stride].tobytes()
    tensor = as_integers(tensor)
    return memory_of(tensor.take(torch.arange(0, tensor.numel(), stride, device=tensor.device)))


def _hashed(tensor: torch.Tensor, read: Callable[[torch.Tensor], bytes | memoryview]) -> bytes:
    try:
        return hashlib.sha256(read(tensor)).digest()
    except RuntimeError:  # Such as a full GPU. The tensor then matches no other, and is sent.
        return os.urandom(DIGEST_BYTES)


def _stacked(digests: list[bytes]) -> torch.Tensor:
    return torch.frombuffer(bytearray().join(digests), dtype=torch.uint8).view(len(digests), -1)


def spot_checks(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Hashes a few elements of each tensor, which tells most changed ones apart at little cost."""
    return _stacked([_hashed(each, _spots) for each in tensors])


def tensor_digests(tensors: list[torch.Tensor], seed: bytes) -> torch.Tensor:
    """Hashes every bit of each tensor. The device's type matters, but the strides do not."""

    def read(tensor: torch.Tensor) -> memoryview:
        is_large = tensor.is_cuda and tensor.nbytes > _CONDENSED_ABOVE
        return memory_of(condense(tensor, seed) if is_large else tensor)

    futures: dict[int, Future[bytes]] = {}
    with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        # A pool refuses work once the main thread has ended, but another thread may still train.
        with contextlib.suppress(RuntimeError):
            for index, tensor in enumerate(tensors):
                if is_dense(tensor):  # The others need a copy, or the current CUDA stream.
                    futures[index] = pool.submit(_hashed, tensor, read)
        return _stacked(
            [
                futures[i].result() if i in futures else _hashed(t, read)
                for i, t in enumerate(tensors)
            ]
        )


def samples_digest(samples: Sequence[Any], previous: str = "") -> str:
    """Extends the digest of earlier samples. Equal samples give equal digests in any process."""
    digest = hashlib.sha256(previous.encode())
    for part in _parts(list(samples)):
        part = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(b"%d:" % memoryview(part).nbytes)
        digest.update(part)
    return digest.hexdigest()[:32]


def _parts(value: Any) -> Iterator[str | bytes | bytearray | memoryview]:
    if isinstance(value, str | bytes | bytearray | memoryview):
        yield from ("text" if isinstance(value, str) else "bytes", value)
    elif isinstance(value, _PRINTABLE):
        yield from ("value", str(value))
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype} {list(value.shape)}"
        if value.layout == torch.strided:
            yield memory_of(value)
        else:
            sparse = value.to_sparse_coo().coalesce()
            yield from _parts([sparse.indices(), sparse.values()])
    elif isinstance(value, Mapping):
        yield f"mapping {len(value)}"
        for key in sorted(value, key=str):
            yield from (*_parts(key), *_parts(value[key]))
    elif isinstance(value, set | frozenset):
        yield from ("set", " ".join(sorted(samples_digest([each]) for each in value)))
    elif isinstance(value, Sequence | array):
        yield f"sequence {len(value)}"
        if set(map(type, value)) <= {int, float}:  # Such as tokens, which are many.
            yield repr(list(value))
        else:
            yield from (part for each in value for part in _parts(each))
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, each.name) for each in dataclasses.fields(value)])
    elif interface := getattr(value, "__array_interface__", None):  # NumPy's arrays, PIL's images.
        yield f"{interface['typestr']} {interface['shape']}"
        yield from _parts(value.tolist() if "O" in interface["typestr"] else value.tobytes())
    else:
        raise TypeError(
            f"a sample of the stream holds a value of type {type(value).__name__}, which cannot be"
            " compared between replicas. Yield tensors, arrays, images, numbers, strings, bytes,"
            " containers or dataclasses, and build anything else in collate_fn"
        )
