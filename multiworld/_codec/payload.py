"""Encodes a channel's payload as metadata and tensors, and decodes metadata that is untrusted.

The metadata is a table of tensor specs, followed by the payload's values in prefix order. Each
value is a one-byte type code and the data of that type. Numbers are little-endian, and counts have
32 bits. The table comes first so that the tensors' total size is known before any is allocated.
"""

import functools
import math
import numbers
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from multiworld._c10d.private.tensors import unwrap_async
from multiworld._codec import limits
from multiworld._codec.tensors import DTYPES, copy_shared, pack

_COUNT = struct.Struct("<I")
_INTEGER = struct.Struct("<q")
_FLOAT = struct.Struct("<d")
_COMPLEX = struct.Struct("<dd")
_TENSOR = struct.Struct("<?BB")  # is_cuda, number of dimensions, length of the dtype's name.

_CACHED_SPECS = 256  # Most programs send a few shapes again and again.

_CONSTANTS = {b"0": None, b"+": True, b"-": False}
_DTYPES = {
    name.removeprefix("torch.").encode(): dtype
    for name, dtype in DTYPES.items()
    if not name.startswith("torch.q")  # Quantized tensors cannot be sent.
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cuda: bool


class Snapshot:
    """A payload that is encoded now and sent later, perhaps repeatedly, as an item of a tuple.

    No earlier item of that tuple may hold a tensor. The constructor raises as `encode` does.
    """

    def __init__(self, payload: object) -> None:
        writer = _Writer()
        writer.write(payload, 1)
        writer.table(limits.MAX_BYTES)
        self.parts = writer.parts
        self.tensors = writer.tensors
        self.nested_values = writer.values - 1

    def copy_shared_tensors(self) -> None:
        """Copies each tensor that anything else could change. Drop the original payload first."""
        # Packing makes new objects, so an original that is held elsewhere counts as another owner.
        self.tensors = list(map(pack, self.tensors))
        self.tensors = copy_shared(self.tensors)


def encode(payload: object, max_bytes: int) -> tuple[bytes, list[torch.Tensor]]:
    """Returns the metadata and the tensors of `payload`. Raises TypeError or ValueError."""
    writer = _Writer()
    writer.write(payload, 0)
    return b"".join(writer.table(max_bytes) + writer.parts), writer.tensors


def decode(
    metadata: memoryview, max_bytes: int, allocate: Callable[[TensorSpec], torch.Tensor]
) -> tuple[Any, list[torch.Tensor]]:
    """Returns the payload, and its tensors, which the caller must still fill. Raises ValueError."""
    reader = _Reader(metadata)
    try:
        specs = reader.specs()
        size = sum(math.prod(each.shape) * each.dtype.itemsize for each in specs)
        limits.check("bytes", len(metadata) + size, max_bytes)
        tensors = list(map(allocate, specs))
        return reader.payload(tensors), tensors
    except (struct.error, LookupError, TypeError) as error:
        raise ValueError(f"the payload's metadata is corrupt: {error!r}") from None


def _check_shape(shape: tuple[int, ...]) -> None:
    """An empty tensor passes the limit on bytes, but its strides must still fit in 64 bits."""
    if 0 in shape and math.prod(filter(None, shape)) >= 2**63:
        raise ValueError(f"the payload has a tensor of an impossible shape: {tuple(shape)}")


def _encode_spec(tensor: torch.Tensor) -> bytes:
    name = _DTYPE_NAMES.get(tensor.dtype)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(f"a payload cannot hold a {type(tensor).__name__}, only plain tensors")
    if tensor.layout != torch.strided or tensor.is_nested or name is None:
        raise TypeError("a payload's tensors must be dense, not sparse, nested or quantized")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"a payload holds CPU and CUDA tensors, not ones on {tensor.device}")
    return _pack_spec(name, tensor.shape, tensor.is_cuda)


@functools.lru_cache(_CACHED_SPECS)
def _pack_spec(name: bytes, shape: tuple[int, ...], is_cuda: bool) -> bytes:
    limits.check("dimensions in a tensor", len(shape), limits.MAX_DIMENSIONS)
    _check_shape(shape)
    start = _TENSOR.pack(is_cuda, len(shape), len(name))
    return start + name + struct.pack(f"<{len(shape)}Q", *shape)


@functools.lru_cache(_CACHED_SPECS)
def _unpack_spec(is_cuda: bool, dimensions: int, data: bytes) -> TensorSpec:
    """`data` is the dtype's name and then the shape."""
    length = len(data) - 8 * dimensions
    if (name := data[:length]) not in _DTYPES:
        raise ValueError(f"the payload has a dtype that this torch lacks: {name!r}")
    shape = struct.unpack_from(f"<{dimensions}Q", data, length)
    _check_shape(shape)
    return TensorSpec(shape, _DTYPES[name], is_cuda)


def _is_numpy_scalar(value: Any) -> bool:
    """Matches the scalars that are no `numbers.Number`: booleans and zero-dimensional arrays."""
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
        """Encodes the tensor specs. Raises if a tensor is unsupported or the payload too large."""
        limits.check("tensors", len(self.tensors), limits.MAX_TENSORS)
        table = [_COUNT.pack(len(self.tensors)), *map(_encode_spec, self.tensors)]
        size = sum(map(len, table)) + sum(map(len, self.parts))
        limits.check("bytes outside tensors", size, limits.MAX_METADATA_BYTES)
        limits.check("bytes", size + sum(tensor.nbytes for tensor in self.tensors), max_bytes)
        return table

    def write(self, value: Any, depth: int) -> None:
        if value is None:
            self.parts.append(b"0")
        elif type(value) is torch.Tensor:  # The most common case, which needs no unwrapping.
            self._tensor(value)
        elif isinstance(value, bool):
            self.parts.append(b"+" if value else b"-")
        elif isinstance(value, int):
            self._integer(value)
        elif isinstance(value, str):
            self._sized(b"s", value.encode(errors="surrogatepass"))
        elif isinstance(value, tuple | list):
            self._begin_container(b"(" if isinstance(value, tuple) else b"[", len(value), depth)
            for item in value:
                self.write(item, depth + 1)
        elif isinstance(value, dict):
            self._begin_container(b"{", 2 * len(value), depth)
            for key, item in value.items():
                self.write(key, depth + 1)
                self.write(item, depth + 1)
        elif isinstance(value, torch.Tensor):
            self._tensor(unwrap_async(value))
        elif isinstance(value, Snapshot):
            assert not self.tensors  # A snapshot's parts index its tensors from 0.
            self._count_values(value.nested_values)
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

    def _tensor(self, tensor: torch.Tensor) -> None:
        self.parts.append(b"t" + _COUNT.pack(len(self.tensors)))
        self.tensors.append(tensor)

    def _integer(self, value: int) -> None:
        if value.bit_length() < 64:
            self.parts.append(b"i" + _INTEGER.pack(value))
        else:
            self._sized(b"I", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))

    def _sized(self, code: bytes, data: bytes) -> None:
        limits.check("bytes outside tensors", len(data), limits.MAX_METADATA_BYTES)
        self.parts += code + _COUNT.pack(len(data)), data

    def _begin_container(self, code: bytes, count: int, depth: int) -> None:
        limits.check("levels of nesting", depth + 1, limits.MAX_DEPTH)
        self._count_values(count)
        self.parts.append(code + _COUNT.pack(count))

    def _count_values(self, values: int) -> None:
        self.values += values
        limits.check("values", self.values, limits.MAX_VALUES)


class _Reader:
    def __init__(self, metadata: memoryview) -> None:
        self._bytes = metadata
        self._offset = 0
        self._values = 1

    def specs(self) -> list[TensorSpec]:
        (count,) = self._unpack(_COUNT)
        limits.check("tensors", count, limits.MAX_TENSORS)
        return [self._spec() for _ in range(count)]

    def payload(self, tensors: list[torch.Tensor]) -> Any:
        payload = self._value(tensors, 0)
        if self._offset != len(self._bytes):
            raise LookupError("it has trailing bytes")
        return payload

    def _spec(self) -> TensorSpec:
        is_cuda, dimensions, length = self._unpack(_TENSOR)
        limits.check("dimensions in a tensor", dimensions, limits.MAX_DIMENSIONS)
        return _unpack_spec(is_cuda, dimensions, self._take(length + 8 * dimensions))

    def _value(self, tensors: list[torch.Tensor], depth: int) -> Any:
        match code := self._take(1):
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
                return _CONSTANTS[code]

    def _items(self, tensors: list[torch.Tensor], depth: int) -> list[Any]:
        (count,) = self._unpack(_COUNT)
        self._values += count
        limits.check("levels of nesting", depth + 1, limits.MAX_DEPTH)
        limits.check("values", self._values, limits.MAX_VALUES)
        return [self._value(tensors, depth + 1) for _ in range(count)]

    def _unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        self._offset += layout.size
        return layout.unpack_from(self._bytes, self._offset - layout.size)

    def _sized(self) -> bytes:
        return self._take(self._unpack(_COUNT)[0])

    def _take(self, count: int) -> bytes:
        self._offset += count
        if self._offset > len(self._bytes):
            raise LookupError("it ends too soon")
        return self._bytes[self._offset - count : self._offset].tobytes()
