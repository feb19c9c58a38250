"""Describes a payload in bytes, and rebuilds it from a description that it does not trust.

A description is a table of the tensors, then the payload's values in prefix order. Each value is a
letter and what that letter calls for. Numbers are little-endian, and counts have 32 bits. The
tensors' data is not part of it, and their table comes first so that their total size is known
before any is allocated.
"""

import math
import numbers
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from multiworld._c10d.private import async_tensors

MAX_BYTES = 2**33  # Unless a channel is given another limit.
MAX_DEPTH = 64
MAX_VALUES = 2**20
MAX_TENSORS = 2**14
MAX_DIMENSIONS = 64
MAX_DESCRIPTION = 2**28

_COUNT = struct.Struct("<I")
_INTEGER = struct.Struct("<q")
_FLOAT = struct.Struct("<d")
_COMPLEX = struct.Struct("<dd")
_TENSOR = struct.Struct("<?BB")  # On a GPU; dimensions; the length of the dtype's name.

_CONSTANTS = {b"0": None, b"+": True, b"-": False}
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.").encode()
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class Outline(NamedTuple):
    """All that a receiver must know of a tensor to make room for it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_gpu: bool


def require(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise ValueError(f"the payload has too many {what}: {amount:,}, and the limit is {limit:,}")


class Encoded:
    """One item of a tuple, encoded ahead of time. No earlier item may hold a tensor."""

    def __init__(self, item: object) -> None:
        writer = _Writer()
        writer.write(item, 1)
        writer.table(MAX_BYTES)
        self.parts = writer.parts
        self.tensors = writer.tensors
        self.nested_values = writer.values - 1


def describe(payload: object, max_bytes: int) -> tuple[bytes, list[torch.Tensor]]:
    """The description of `payload`, and its tensors. Raises TypeError or ValueError."""
    writer = _Writer()
    writer.write(payload, 0)
    return b"".join(writer.table(max_bytes) + writer.parts), writer.tensors


def rebuild(
    description: memoryview, max_bytes: int, allocate: Callable[[Outline], torch.Tensor]
) -> tuple[Any, list[torch.Tensor]]:
    """The payload, and the tensors in it that are still to be filled. Raises ValueError."""
    reader = _Reader(description)
    try:
        outlines = reader.outlines()
        size = sum(math.prod(each.shape) * each.dtype.itemsize for each in outlines)
        require("bytes", len(description) + size, max_bytes)
        tensors = list(map(allocate, outlines))
        return reader.payload(tensors), tensors
    except (struct.error, LookupError, TypeError) as error:
        raise ValueError(f"the payload's description is corrupt: {error!r}") from None


def _require_possible(shape: tuple[int, ...]) -> None:
    """An empty tensor passes the limit on bytes, but its strides must still fit in 64 bits."""
    if 0 in shape and math.prod(filter(None, shape)) >= 2**63:
        raise ValueError(f"the payload has a tensor of an impossible shape: {tuple(shape)}")


def _outline_of(tensor: torch.Tensor) -> bytes:
    name = _DTYPE_NAMES.get(tensor.dtype)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(f"a payload cannot hold a {type(tensor).__name__}, only plain tensors")
    if tensor.layout != torch.strided or tensor.is_nested or name is None:
        raise TypeError("a payload's tensors must be dense, not sparse, nested or quantized")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"a payload holds CPU and CUDA tensors, not ones on {tensor.device}")
    shape = tensor.shape
    require("dimensions in a tensor", len(shape), MAX_DIMENSIONS)
    _require_possible(shape)
    start = _TENSOR.pack(tensor.is_cuda, len(shape), len(name))
    return start + name + struct.pack(f"<{len(shape)}Q", *shape)


def _is_numpy_scalar(value: Any) -> bool:
    """For those that are no `numbers.Number`: NumPy's booleans, and arrays with no dimension."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) not in (numpy.bool_, numpy.ndarray):
        return False
    return value.ndim == 0 and value.dtype.kind in "biufc"


class _Writer:
    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.tensors: list[torch.Tensor] = []
        self.values = 1

    def table(self, max_bytes: int) -> list[bytes]:
        """The table of the tensors. Raises if one is unfit, or the payload is too large."""
        require("tensors", len(self.tensors), MAX_TENSORS)
        table = [_COUNT.pack(len(self.tensors)), *map(_outline_of, self.tensors)]
        size = sum(map(len, table)) + sum(map(len, self.parts))
        require("bytes outside tensors", size, MAX_DESCRIPTION)
        require("bytes", size + sum(tensor.nbytes for tensor in self.tensors), max_bytes)
        return table

    def write(self, value: Any, depth: int) -> None:
        if value is None:
            self.parts.append(b"0")
        elif isinstance(value, bool):
            self.parts.append(b"+" if value else b"-")
        elif isinstance(value, int):
            self._integer(value)
        elif isinstance(value, str):
            self._sized(b"s", value.encode(errors="surrogatepass"))
        elif isinstance(value, tuple | list):
            self._open(b"(" if isinstance(value, tuple) else b"[", len(value), depth)
            for item in value:
                self.write(item, depth + 1)
        elif isinstance(value, dict):
            self._open(b"{", 2 * len(value), depth)
            for key, item in value.items():
                self.write(key, depth + 1)
                self.write(item, depth + 1)
        elif isinstance(value, torch.Tensor):
            self.parts.append(b"t" + _COUNT.pack(len(self.tensors)))
            self.tensors.append(async_tensors.wait(value))
        elif isinstance(value, Encoded):
            assert not self.tensors  # Its parts number its tensors from 0.
            self._count(value.nested_values)
            self.parts += value.parts
            self.tensors += value.tensors
        elif isinstance(value, bytes | bytearray):
            self._sized(b"b", bytes(value))
        elif isinstance(value, numbers.Integral):
            self._integer(int(value))
        elif isinstance(value, numbers.Real):
            self.parts.append(b"f" + _FLOAT.pack(value))
        elif isinstance(value, numbers.Complex):
            self.parts.append(b"c" + _COMPLEX.pack(value.real, value.imag))
        elif _is_numpy_scalar(value):
            self.write(value.item() if value.dtype.kind == "b" else value[()], depth)
        else:
            raise TypeError(
                f"a payload cannot hold a {type(value).__name__}: only tensors, numbers, strings,"
                " bytes and None, in dicts, lists and tuples"
            )

    def _integer(self, value: int) -> None:
        if value.bit_length() < 64:
            self.parts.append(b"i" + _INTEGER.pack(value))
        else:
            self._sized(b"I", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))

    def _sized(self, letter: bytes, data: bytes) -> None:
        require("bytes outside tensors", len(data), MAX_DESCRIPTION)
        self.parts += letter + _COUNT.pack(len(data)), data

    def _open(self, letter: bytes, count: int, depth: int) -> None:
        require("levels of nesting", depth + 1, MAX_DEPTH)
        self._count(count)
        self.parts.append(letter + _COUNT.pack(count))

    def _count(self, values: int) -> None:
        self.values += values
        require("values", self.values, MAX_VALUES)


class _Reader:
    def __init__(self, description: memoryview) -> None:
        self._bytes = description
        self._at = 0
        self._values = 1

    def outlines(self) -> list[Outline]:
        (count,) = self._unpack(_COUNT)
        require("tensors", count, MAX_TENSORS)
        return [self._outline() for _ in range(count)]

    def payload(self, tensors: list[torch.Tensor]) -> Any:
        payload = self._value(tensors, 0)
        if self._at != len(self._bytes):
            raise LookupError("it goes on after its last value")
        return payload

    def _outline(self) -> Outline:
        on_gpu, dimensions, length = self._unpack(_TENSOR)
        require("dimensions in a tensor", dimensions, MAX_DIMENSIONS)
        if (name := self._take(length)) not in _DTYPES:
            raise ValueError(f"the payload has a dtype that this torch lacks: {name!r}")
        shape = struct.unpack(f"<{dimensions}Q", self._take(8 * dimensions))
        _require_possible(shape)
        return Outline(shape, _DTYPES[name], on_gpu)

    def _value(self, tensors: list[torch.Tensor], depth: int) -> Any:
        match letter := self._take(1):
            case b"i":
                return self._unpack(_INTEGER)[0]
            case b"s":
                return self._sized().decode(errors="surrogatepass")
            case b"t":
                return tensors[self._unpack(_COUNT)[0]]
            case b"(":
                return tuple(self._items(tensors, depth))
            case b"[":
                return self._items(tensors, depth)
            case b"{":
                items = self._items(tensors, depth)
                return dict(zip(items[::2], items[1::2], strict=True))
            case b"f":
                return self._unpack(_FLOAT)[0]
            case b"c":
                return complex(*self._unpack(_COMPLEX))
            case b"b":
                return self._sized()
            case b"I":
                return int.from_bytes(self._sized(), "little", signed=True)
            case _:
                return _CONSTANTS[letter]

    def _items(self, tensors: list[torch.Tensor], depth: int) -> list[Any]:
        (count,) = self._unpack(_COUNT)
        self._values += count
        require("levels of nesting", depth + 1, MAX_DEPTH)
        require("values", self._values, MAX_VALUES)
        return [self._value(tensors, depth + 1) for _ in range(count)]

    def _unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        self._at += layout.size
        return layout.unpack_from(self._bytes, self._at - layout.size)

    def _sized(self) -> bytes:
        return self._take(self._unpack(_COUNT)[0])

    def _take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._bytes):
            raise LookupError("it ends too soon")
        return self._bytes[self._at - count : self._at].tobytes()
