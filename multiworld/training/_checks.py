"""Checks of arguments."""

import operator
from typing import Any


def whole_number(name: str, value: Any, lowest: int, highest: int = 2**62) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not lowest <= value <= highest:
        bound = f"at least {lowest}" if value < lowest else f"at most {highest}"
        raise ValueError(f"{name} must be {bound}, not {value}")
    return operator.index(value)
