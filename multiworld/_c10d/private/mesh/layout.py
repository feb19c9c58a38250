"""The rank arithmetic of meshes, independent of torch's version.

An axis is one dimension of a mesh, as (size, stride) pairs over the world's ranks, outermost first.
It has several pairs if it was flattened from dimensions that are not adjacent.
"""

import functools
import math
from collections.abc import Sequence

from multiworld._checks import integer

Axis = tuple[tuple[int, int], ...]
Axes = tuple[Axis, ...]


def row_major(shape: Sequence[int], members: int) -> Axes:
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise TypeError(f"a mesh's shape must be a sequence of integers, not {shape!r}")
    sizes = [integer("a mesh's dimension", size, lowest=1) for size in shape]
    if not sizes or math.prod(sizes) != members:
        raise ValueError(f"a mesh of shape {tuple(sizes)} does not fit {members} members")
    return tuple(((size, math.prod(sizes[i + 1 :])),) for i, size in enumerate(sizes))


def flatten(axes: Axes) -> Axis:
    pairs: list[tuple[int, int]] = []
    for size, stride in sum(axes, ()):
        if pairs and pairs[-1][1] == size * stride:
            size *= pairs.pop()[0]
        if size > 1:
            pairs.append((size, stride))
    return tuple(pairs)


@functools.lru_cache(maxsize=256)
def ranks_along(axis: Axis, rank: int) -> tuple[int, ...]:
    """The ranks in the group of `rank` along `axis`, in order."""
    ranks = [rank]
    for size, stride in axis:
        own = rank // stride % size if size > 1 else 0
        ranks = [start + (step - own) * stride for start in ranks for step in range(size)]
    return tuple(ranks)
