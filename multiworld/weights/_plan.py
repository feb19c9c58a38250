"""Makes one layout out of what each rank of the trainer holds. It does no I/O."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from multiworld._codec.tensors import DTYPES
from multiworld.weights._layout import MAX_PIECE_BYTES, Layout, Segment, Shape, to_json, word_of
from multiworld.weights._ranks import Ranks

# A subscriber passes on only whole pieces, so each hop delays the end by the time of one piece.
_FEWEST_PIECES = 32
_MIN_PIECE_BYTES = 256 << 10


class Shard(NamedTuple):
    """What one rank has of a tensor. A plain tensor is a shard that covers everything."""

    dtype: str
    shape: Shape
    is_cuda: bool
    offsets: Shape
    sizes: Shape
    first_key: str | None  # The first key with this very memory. None if the shard is empty.

    @staticmethod
    def from_json(fields: list[Any]) -> "Shard":
        return Shard._make(tuple(each) if isinstance(each, list) else each for each in fields)


# A rank's state dict. A value that is not a tensor has None.
Description = dict[str, Shard | None]
_Part = tuple[int, Segment]  # With the rank that sends it.


def plan(descriptions: list[Description], ranks: Ranks) -> Layout:
    """Every rank gets the same layout, or the same ValueError."""
    keys: dict[str, int | None] = {}
    tensors: list[Shard] = []
    parts: list[_Part] = []
    for key in dict.fromkeys(itertools.chain(*descriptions)):
        _check_alike(key, descriptions, ranks)
        shards = _shards_of(key, descriptions)
        if not shards:
            keys[key] = None
        elif (twin := _tied_to(key, shards, descriptions)) in keys:
            keys[key] = keys[twin]
        else:
            keys[key] = len(tensors)
            parts += _parts(key, len(tensors), shards)
            tensors.append(next(iter(shards.values())))
    specs = [(each.dtype, each.shape, each.is_cuda) for each in tensors]
    fields = {"keys": list(keys.items()), "tensors": specs, "pieces": _pieces(tensors, parts)}
    return Layout(to_json(fields))


def _check_alike(key: str, descriptions: list[Description], ranks: Ranks) -> None:
    """Raises unless the ranks that have `key` agree on its dtype, shape and kind of device."""

    def kind(shard: Shard | None) -> str:
        if shard is None:
            return "no tensor"
        return f"{shard.dtype}{list(shard.shape)} on {'a GPU' if shard.is_cuda else 'the CPU'}"

    held = {rank: each[key] for rank, each in enumerate(descriptions) if key in each}
    kinds = {kind(shard): rank for rank, shard in reversed(held.items())}
    if len(kinds) > 1:
        texts = sorted(kinds, key=kinds.__getitem__)
        raise ValueError(
            ranks.with_labels(
                f"{key!r} is " + ", but ".join(f"{text} at rank {kinds[text]}" for text in texts)
            )
        )


def _shards_of(key: str, descriptions: list[Description]) -> dict[int, Shard]:
    """By rank. Ranks may have different keys, as the stages of a pipeline do."""
    return {rank: shard for rank, each in enumerate(descriptions) if (shard := each.get(key))}


def _tied_to(key: str, shards: dict[int, Shard], descriptions: list[Description]) -> str:
    """The first key of the same tensor. Every rank that has elements of it must agree."""
    firsts = {shard.first_key for shard in shards.values()} - {None}
    if len(firsts) == 1 and (first := firsts.pop()):
        return first if _shards_of(first, descriptions) == shards else key
    return key


def _parts(key: str, index: int, shards: dict[int, Shard]) -> list[_Part]:
    """Gives each distinct shard to the lowest rank that has it, and checks that they fit."""
    owners: dict[Segment, int] = {}
    for rank, shard in shards.items():
        if math.prod(shard.sizes):
            owners.setdefault(Segment(index, shard.offsets, shard.sizes), rank)
    shape = next(iter(shards.values())).shape
    if _ranges_overlap(list(owners), shape):
        raise ValueError(
            f"the shards of {key!r} are interleaved or overlap, which is not supported."
            " Redistribute it to Shard or Replicate placements, the same on every rank"
        )
    if math.prod(shape) and not _is_grid(list(owners), shape):
        raise ValueError(
            f"the shards of {key!r} that these ranks hold do not make up the tensor. Give the"
            " Publisher a group with every rank of the tensor's mesh"
        )
    return [(rank, segment) for segment, rank in owners.items()]


def _ranges(segments: list[Segment], dim: int) -> list[tuple[int, int]]:
    """The distinct offsets and sizes along one dimension, in order."""
    return sorted({(each.offsets[dim], each.sizes[dim]) for each in segments})


def _ranges_overlap(segments: list[Segment], shape: Shape) -> bool:
    """Torch describes an interleaved shard as one block, which overlaps that of the next rank."""
    return any(
        start + size > next_start
        for dim in range(len(shape))
        for (start, size), (next_start, _) in itertools.pairwise(_ranges(segments, dim))
    )


def _is_grid(segments: list[Segment], shape: Shape) -> bool:
    """Whether the segments, which are distinct, cover every element exactly once."""
    cells = 1
    for dim, length in enumerate(shape):
        ranges = _ranges(segments, dim)
        ends = itertools.accumulate((size for _, size in ranges), initial=0)
        if [*(start for start, _ in ranges), length] != list(ends):
            return False
        cells *= len(ranges)
    return cells == len(segments)


def _split(segment: Segment, most: int, dim: int = 0) -> Iterator[Segment]:
    """Cuts it evenly into parts of at most `most` elements, along the outermost dimensions."""
    tensor, offsets, sizes = segment
    if math.prod(sizes) <= most:
        yield segment
        return
    rows = max(1, most // math.prod(sizes[dim + 1 :]))
    count = -(-sizes[dim] // rows)
    for start, end in itertools.pairwise(sizes[dim] * i // count for i in range(count + 1)):
        at = (*offsets[:dim], offsets[dim] + start, *offsets[dim + 1 :])
        part = Segment(tensor, at, (*sizes[:dim], end - start, *sizes[dim + 1 :]))
        yield from _split(part, most, dim + 1)


def _pieces(tensors: list[Shard], parts: list[_Part]) -> list[tuple[int, list[Segment]]]:
    """A large segment is a piece of its own, which needs no packing. Small ones fill buckets."""
    total = sum(math.prod(each.shape) * DTYPES[each.dtype].itemsize for each in tensors)
    pieces: list[tuple[int, list[Segment]]] = []
    buckets: dict[object, list[Segment]] = {}
    room: collections.Counter[object] = collections.Counter()
    for rank, part in parts:
        dtype, is_cuda = DTYPES[tensors[part.tensor].dtype], tensors[part.tensor].is_cuda
        limit = min(max(total // _FEWEST_PIECES, _MIN_PIECE_BYTES), MAX_PIECE_BYTES[is_cuda])
        for segment in _split(part, limit // dtype.itemsize):
            if (nbytes := math.prod(segment.sizes) * dtype.itemsize) > limit // 4:
                pieces.append((rank, [segment]))
                continue
            if room[kind := (rank, is_cuda, word_of(dtype))] < nbytes:
                buckets[kind], room[kind] = [], limit
                pieces.append((rank, buckets[kind]))
            buckets[kind].append(segment)
            room[kind] -= nbytes
    return pieces
