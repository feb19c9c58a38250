"""Argument checks. Each takes the argument's name for its message, and returns a plain value."""

import numbers
import operator
from datetime import timedelta
from typing import Any

Seconds = float | timedelta


def integer(name: str, value: Any, *, lowest: int, highest: int | None = 65536) -> int:
    """`highest` defaults to the largest size of a world. None means no upper limit."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < lowest or (highest is not None and value > highest):
        valid = f"at least {lowest}" if highest is None else f"{lowest} to {highest}"
        raise ValueError(f"{name} must be {valid}, not {value}")
    return operator.index(value)


def large_integer(name: str, value: Any, *, lowest: int = 0) -> int:
    """Checks a number that has no natural upper limit but must fit in an int64 tensor."""
    value = integer(name, value, lowest=lowest, highest=None)
    return integer(name, value, lowest=lowest, highest=2**62)


def seconds(name: str, value: Any, shortest: float = 0.001) -> float:
    """With a `shortest` of 0, any positive time is valid."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not float(value) >= shortest or value == 0:
        valid = f"at least {shortest} seconds" if shortest else "positive"
        raise ValueError(f"{name} must be {valid}, not {value}")
    return float(value)


def choice(name: str, value: object, valid: tuple[str, ...]) -> str:
    """Ignores case and surrounding spaces."""
    if isinstance(value, str) and (word := value.strip().lower()) in valid:
        return word
    kind = ValueError if isinstance(value, str) else TypeError
    raise kind(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}")
