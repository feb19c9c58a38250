"""A layout says which tensors a state dict has, and how they are cut into pieces.

Successive versions usually have the same layout, so it is sent only when it changes.
"""

import hashlib
import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from multiworld._codec.digest import INTEGERS
from multiworld._codec.tensors import DTYPES

# A piece in host memory is small enough to stay in the CPU's cache between its arrival and its
# digest. One on a GPU is larger, since its digest costs a wait for the GPU.
MAX_PIECE_BYTES = {False: 8 << 20, True: 32 << 20}  # By `is_cuda`.

Shape = tuple[int, ...]


def id_of(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:32]


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def word_of(dtype: torch.dtype) -> torch.dtype:
    """The integer type, or *word*, as which a tensor is sent. A complex element takes two."""
    return INTEGERS[dtype.itemsize // (2 if dtype.is_complex else 1)]


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    is_cuda: bool


class Segment(NamedTuple):
    """A rectangular part of a tensor."""

    tensor: int
    offsets: Shape
    sizes: Shape

    def of(self, tensor: torch.Tensor, origin: Shape = ()) -> torch.Tensor:
        """The view of this part. A shard has an `origin`: its offsets in the whole tensor."""
        origin = origin or (0,) * len(self.offsets)
        bounds = zip(self.offsets, origin, self.sizes, strict=True)
        return tensor[tuple(slice(at - base, at - base + size) for at, base, size in bounds)]


class Piece(NamedTuple):
    """The unit of transfer: the elements of its segments in a row, as words of one size."""

    owner: int  # The rank of the trainer that has it.
    segments: list[Segment]
    word: torch.dtype
    nbytes: int
    is_cuda: bool

    @property
    def words(self) -> int:
        return self.nbytes // self.word.itemsize


class Layout:
    """Reads the JSON that `plan` writes. Raises ValueError if this process cannot use it."""

    def __init__(self, text: bytes) -> None:
        self.text, self.id = text, id_of(text)
        try:
            fields = json.loads(text)
            self.tensors = [_tensor(*each) for each in fields["tensors"]]
            # Each key's tensor, or None for another value. Tied keys have the same one.
            self.keys = {str(key): self._index(index) for key, index in fields["keys"]}
            self.pieces = [self._piece(*each) for each in fields["pieces"]]
        except (LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"its layout is corrupt: {error!r}") from None
        unsent = [math.prod(each.shape) for each in self.tensors]
        for piece in self.pieces:
            for segment in piece.segments:
                unsent[segment.tensor] -= math.prod(segment.sizes)
        if any(unsent):
            raise ValueError("its layout is corrupt: the pieces do not add up to the tensors")

    def _index(self, index: Any) -> int | None:
        return None if index is None else range(len(self.tensors)).index(index)

    def _piece(self, owner: int, listed: list[Any]) -> Piece:
        segments = [Segment(index, _shape(at), _shape(sizes)) for index, at, sizes in listed]
        first, nbytes = self.tensors[segments[0].tensor], 0
        for segment in segments:
            dtype, shape, _ = self.tensors[segment.tensor]
            bounds = zip(segment.offsets, segment.sizes, shape, strict=True)
            if word_of(dtype) != word_of(first.dtype) or any(at + n > end for at, n, end in bounds):
                raise ValueError(
                    "its layout is corrupt: a segment does not fit its piece or tensor"
                )
            nbytes += math.prod(segment.sizes) * dtype.itemsize
        return Piece(owner, segments, word_of(first.dtype), nbytes, first.is_cuda)


def _shape(sizes: Iterable[Any]) -> Shape:
    shape = tuple(sizes)
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise TypeError("a size is invalid")
    return shape


def _tensor(dtype: str, shape: Any, is_cuda: bool) -> TensorSpec:
    if dtype not in DTYPES:
        raise ValueError(f"it has a dtype that this torch lacks: {dtype!r:.100}")
    return TensorSpec(DTYPES[dtype], _shape(shape), bool(is_cuda))
