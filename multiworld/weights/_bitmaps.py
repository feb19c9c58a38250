"""Sets of pieces, as integers in which bit i stands for piece i."""

import functools
import operator
import random
from collections.abc import Iterable

_random = random.SystemRandom()  # It leaves the program's own generator alone.


def full(count: int) -> int:
    return (1 << count) - 1


def union(bitmaps: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bitmaps, 0)


def first(bitmap: int) -> int:
    return (bitmap & -bitmap).bit_length() - 1


def any_of(bitmap: int) -> int:
    """A random piece, so that subscribers with the same needs fetch different ones."""
    start = _random.randrange(bitmap.bit_length())
    return start + first(bitmap >> start)
