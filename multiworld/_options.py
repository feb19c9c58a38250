"""A world's settings: from arguments, then the environment, then the defaults."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch

from multiworld._checks import Seconds, choice, integer, seconds
from multiworld._nccl_settings import NcclSettings
from multiworld._network_settings import NETWORK_VARIABLES, NetworkSettings

_CHOICES = {"transport": ("auto", "tcp", "host", "fake"), "arbiter": ("auto", "store", "majority")}
_MIN_HEARTBEAT_TIMEOUT = 0.25
_MAX_LABEL_BYTES = 128  # The core's kMaxLabelSize.
_DEVICES = '"cpu", "cuda", "cuda:N", an index or a torch.device'
_UNITS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
}
_QUANTITY = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]+)\s*")


class _Default:
    """Marks a default value. The environment overrides it, but not an equal explicit argument."""


class _DefaultText(str, _Default): ...


class _DefaultFloat(float, _Default): ...


class _DefaultInteger(int, _Default): ...


AUTO: str = _DefaultText("auto")
JOIN_TIMEOUT: float = _DefaultFloat(300)
HEARTBEAT_TIMEOUT: float = _DefaultFloat(5)
MIN_SIZE: int = _DefaultInteger(1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `create_world`, for `pg_options=` in `init_process_group`.

    A setting that is not given, other than `device` and `nccl`, comes from the environment:
    `MULTIWORLD_` and its name in capitals. A blank variable counts as unset. A time may have units
    there, as in "500ms" or "1m30s", and a switch is 1 or 0, true or false, yes or no, or on or off.
    `MULTIWORLD_TIMEOUT=None` means no deadline.

    The object is immutable, and has an attribute for each setting. Its pickle holds the secret.
    """

    device: torch.device | str | int | None = None
    transport: str = AUTO
    timeout: Seconds | None = None
    join_timeout: Seconds = JOIN_TIMEOUT
    heartbeat_timeout: Seconds = HEARTBEAT_TIMEOUT
    min_size: int = MIN_SIZE
    arbiter: str = AUTO
    secret: str | bytes | None = dataclasses.field(default=None, repr=False)
    cuda_graphs: bool | None = None
    nccl: Any = None
    label: str | None = None
    keep_ranks: bool | None = None

    def __post_init__(self) -> None:
        checked = Settings.of(keywords_of(self))
        for name in _CHOICES:  # Normalized, so that readers need not know every spelling.
            if is_given(getattr(self, name)):
                object.__setattr__(self, name, getattr(checked, name))
        if isinstance(self.device, str):
            object.__setattr__(self, "device", str(checked.device))


Options.__module__ = "multiworld"  # Pickles name the public module, which never moves.

DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}

# Every variable that the package reads. MULTIWORLD_NCCL_LIBRARY is read in C++.
VARIABLES = (
    *(f"MULTIWORLD_{name.upper()}" for name in DEFAULTS if name not in ("device", "nccl")),
    *("MULTIWORLD_STORE", "MULTIWORLD_INITIAL_SIZE", "MULTIWORLD_MAX_SIZE"),  # Of join_world alone.
    *NETWORK_VARIABLES,
    "MULTIWORLD_NCCL_LIBRARY",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Options that have been resolved and checked. Times are in seconds, and may be infinite.

    The bindings in csrc/python read these fields, and those of `NcclSettings`, by name.
    """

    device: torch.device | None
    transport: str
    timeout: float
    join_timeout: float
    heartbeat_timeout: float
    min_size: int
    arbiter: str
    secret: bytes = dataclasses.field(repr=False)
    network: NetworkSettings
    cuda_graphs: bool
    nccl: NcclSettings
    label: str  # Empty for the default, which the core makes from the host's name and the pid.
    keep_ranks: bool | None  # None takes that of the other members, or else False.
    drop_in: bool = False  # Whether torch made this world's group, or its parent's.

    @property
    def shares_memory(self) -> bool:
        return self.transport != "tcp"

    @staticmethod
    def of(given: Mapping[str, Any], group_timeout: timedelta | None = None) -> "Settings":
        """`group_timeout` is the one that torch passes. It replaces timeouts that are not set."""
        for name in given:
            if name not in DEFAULTS:
                valid = ", ".join(DEFAULTS)
                raise TypeError(f"{name!r} is no setting; the valid ones are {valid}")

        def pick(name: str, read: Callable[[str], Any], fallback: object = None) -> tuple[str, Any]:
            """Returns the setting's name for error messages, and its value."""
            value, variable = given.get(name, DEFAULTS[name]), f"MULTIWORLD_{name.upper()}"
            if is_given(value):
                return name, value
            text = os.environ.get(variable, "")
            says_none = name not in ("secret", "label") and text.strip().lower() in ("none", "null")
            if says_none and name == "timeout":
                return variable, math.inf
            if says_none or not text.strip():
                return name, value if fallback is None else fallback
            try:
                return variable, read(text)
            except ValueError:
                valid = "an integer" if read is int else "a time such as 5, 500ms, 2m or inf"
                raise ValueError(f"{variable} must be {valid}, not {text!r}") from None

        heartbeat_timeout = pick("heartbeat_timeout", _duration)
        keep_ranks = pick("keep_ranks", str)
        return Settings(
            device=_device(given.get("device")),
            transport=choice(*pick("transport", str), _CHOICES["transport"]),
            timeout=seconds(*pick("timeout", _duration, group_timeout or math.inf)),
            join_timeout=seconds(*pick("join_timeout", _duration, group_timeout)),
            heartbeat_timeout=seconds(*heartbeat_timeout, _MIN_HEARTBEAT_TIMEOUT),
            min_size=integer(*pick("min_size", int), lowest=1),
            arbiter=choice(*pick("arbiter", str), _CHOICES["arbiter"]),
            secret=_secret(pick("secret", str, "")[1]),
            network=NetworkSettings.from_environment(),
            cuda_graphs=_boolean(*pick("cuda_graphs", str, False)),
            nccl=NcclSettings.of(given.get("nccl")),
            label=_label(*pick("label", str)),
            keep_ranks=None if keep_ranks[1] is None else _boolean(*keep_ranks),
        )


def keywords_of(options: Options) -> dict[str, Any]:
    """Leaves out any fields that a subclass has added."""
    return {name: getattr(options, name) for name in DEFAULTS}


def is_given(value: object) -> bool:
    return value is not None and not isinstance(value, _Default)


def _duration(text: str) -> float:
    """Seconds, from a plain number of them or from text such as "500ms" or "1m 30s"."""
    text = text.strip().lower()
    parts = _QUANTITY.findall(text)
    if not _QUANTITY.sub("", text) and all(unit in _UNITS for _, unit in parts):
        return sum(float(amount) * _UNITS[unit] for amount, unit in parts)
    return float(text)


def _boolean(name: str, value: object) -> bool:
    if name.startswith("MULTIWORLD_"):
        on, off = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
        return choice(name, value, on + off) in on
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def secret_from_environment() -> bytes:
    """The secret of a world that is given none. Unlike `Settings`, it reads no other variable."""
    text = os.environ.get("MULTIWORLD_SECRET", "")
    return _secret(text if text.strip() else "")


def _secret(value: object) -> bytes:
    if not isinstance(value, str | bytes):
        raise TypeError(f"secret must be str or bytes, not {type(value).__name__}")
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def _label(name: str, value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if not value.isprintable() or not value.strip():
        raise ValueError(f"{name} must be printable text that is not blank, not {value!r:.200}")
    if (size := len(value.encode())) > _MAX_LABEL_BYTES:
        raise ValueError(f"{name} must be at most {_MAX_LABEL_BYTES} bytes in UTF-8, not {size}")
    return value


def _device(value: object) -> torch.device | None:
    if value is None:
        return None
    message = f"device must be {_DEVICES}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, torch.device | str | int):
        raise TypeError(message)
    kind, colon, index = (f"cuda:{value}" if isinstance(value, int) else str(value)).partition(":")
    kind, index = kind.strip().lower(), index.strip()
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(message)
    if kind == "cpu":
        return torch.device(kind)
    # Checked first, since torch.device wraps an index around at 128.
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"{kind}{colon}{index} does not exist: torch sees {count} GPUs")
    return torch.device(kind, int(index)) if colon else torch.device(kind)
