"""The arguments of `join_world` that are no settings, and their defaults from the environment."""

import dataclasses
import math
import os

import torch.distributed as dist

from multiworld._checks import Seconds, integer, seconds


@dataclasses.dataclass(frozen=True, kw_only=True)
class JoinArguments:
    """The bindings in csrc/python read `max_size`, `settle` and `order` by name."""

    initial_size: int = 0  # With 0, the caller never founds a world.
    max_size: int = 0  # With 0, the caller takes the world's, if that has one.
    settle: float = math.inf
    order: int = 0  # The caller's place among the spares.

    @staticmethod
    def of(
        initial_size: int | None, max_size: int | None, settle: Seconds | None, order: int
    ) -> "JoinArguments":
        initial_name, initial = _size("initial_size", initial_size)
        max_name, maximum = _size("max_size", max_size)
        if 0 < maximum < initial:
            raise ValueError(
                f"{max_name} must be at least {initial_name}, which is {initial}, not {maximum}"
            )
        limit = math.inf if settle is None else seconds("settle", settle)
        return JoinArguments(initial_size=initial, max_size=maximum, settle=limit, order=order)


def store_or_default(store: str | dist.Store | None) -> str | dist.Store:
    if store is not None:
        return store
    if address := _variable("MULTIWORLD_STORE"):
        return address
    raise TypeError("store must be given to join_world, or MULTIWORLD_STORE must be set")


def _variable(name: str) -> str:
    """Returns an empty string if the variable is unset, blank or "None"."""
    text = os.environ.get(name, "").strip()
    return "" if text.lower() in ("none", "null") else text


def _size(name: str, value: object) -> tuple[str, int]:
    """Returns the size's name for error messages, and its value, or 0 if it has none."""
    if value is None:
        variable = f"MULTIWORLD_{name.upper()}"
        if not (text := _variable(variable)):
            return name, 0
        try:
            name, value = variable, int(text)
        except ValueError:
            raise ValueError(f"{variable} must be an integer, not {text!r}") from None
    return name, integer(name, value, lowest=1)
