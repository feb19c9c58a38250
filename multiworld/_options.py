"""A world's settings: from arguments, then the environment, then the defaults."""

import dataclasses
import math
import numbers
import operator
import os
from datetime import timedelta
from typing import Any, TypeVar

import torch

Seconds = float | timedelta

_TRANSPORTS = ("auto", "tcp", "host", "fake")
_ARBITERS = ("auto", "store", "majority")
_SHORTEST_HEARTBEAT_TIMEOUT = 0.25

_T = TypeVar("_T")


class _Default:
    """Marks a default value, which the environment may override; an equal argument is kept."""


def _default(value: _T) -> _T:
    marked: _T = type("Default", (type(value), _Default), {})(value)
    return marked


AUTO = _default("auto")
JOIN_TIMEOUT = _default(300.0)
HEARTBEAT_TIMEOUT = _default(5.0)
MIN_SIZE = _default(1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `create_world`, for `pg_options=` in `init_process_group`.

    A setting that is not given comes from the environment: `MULTIWORLD_` and its name in capitals.
    """

    device: torch.device | str | int | None = None
    transport: str = AUTO
    timeout: Seconds | None = None
    join_timeout: Seconds = JOIN_TIMEOUT
    heartbeat_timeout: Seconds = HEARTBEAT_TIMEOUT
    min_size: int = MIN_SIZE
    arbiter: str = AUTO
    secret: str | bytes | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        Settings.of(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Options that are complete and checked. Times are seconds, and may be infinite."""

    device: torch.device | None
    transport: str
    timeout: float
    join_timeout: float
    heartbeat_timeout: float
    min_size: int
    arbiter: str
    secret: bytes = dataclasses.field(repr=False)
    interface: str

    @staticmethod
    def of(options: Options, group_timeout: timedelta | None = None) -> "Settings":
        """`group_timeout` is torch's own, which stands in for timeouts that are not set."""

        def pick(name: str, fallback: object = None) -> tuple[str, Any]:
            value = getattr(options, name)
            if value is not None and not isinstance(value, _Default):
                return name, value
            variable = f"MULTIWORLD_{name.upper()}"
            if os.environ.get(variable, "").strip():
                return variable, os.environ[variable]
            return name, value if fallback is None else fallback

        return Settings(
            device=_device(options.device),
            transport=_choice(*pick("transport"), _TRANSPORTS),
            timeout=seconds(*pick("timeout", group_timeout or math.inf)),
            join_timeout=seconds(*pick("join_timeout", group_timeout)),
            heartbeat_timeout=seconds(*pick("heartbeat_timeout"), _SHORTEST_HEARTBEAT_TIMEOUT),
            min_size=integer(*pick("min_size"), lowest=1),
            arbiter=_choice(*pick("arbiter"), _ARBITERS),
            secret=_secret(pick("secret", "")[1]),
            interface=os.environ.get("MULTIWORLD_SOCKET_IFNAME", "").strip(),
        )


def integer(name: str, value: Any, *, lowest: int, highest: int = 65536) -> int:
    value = _parsed(name, value, int)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be {lowest} to {highest}, not {value}")
    return operator.index(value)


def wait_limit(timeout: Seconds | None) -> timedelta:
    """As c10d's waits take it: zero stands for no limit."""
    limit = math.inf if timeout is None else seconds("timeout", timeout)
    return timedelta(seconds=limit if limit < 1e9 else 0)


def _parsed(name: str, value: Any, number: type) -> Any:
    """Reads a number from the environment. An argument must be one already."""
    if not name.isupper():
        return value
    try:
        return number(value)
    except ValueError:
        raise ValueError(f"{name} must be a number, not {value!r}") from None


def seconds(name: str, value: Any, shortest: float = 0.001) -> float:
    value = _parsed(name, value, float)
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not float(value) >= shortest:
        raise ValueError(f"{name} must be at least {shortest} seconds, not {value}")
    return float(value)


def _choice(name: str, value: object, valid: tuple[str, ...]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if value.strip().lower() not in valid:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}")
    return value.strip().lower()


def _secret(value: object) -> bytes:
    if not isinstance(value, str | bytes):
        raise TypeError(f"secret must be str or bytes, not {type(value).__name__}")
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def _device(value: torch.device | str | int | None) -> torch.device | None:
    if value is None:
        return None
    try:
        device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except RuntimeError as error:
        raise ValueError(f"device {value!r} is not a device: {error}") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be a CUDA device or the CPU, not {device}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"{device} does not exist: torch sees {torch.cuda.device_count()} GPUs")
    return device
