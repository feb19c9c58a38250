"""Checks of the arguments that `serve` and `Client` share."""

import dataclasses
import math
from datetime import timedelta
from typing import Any

from multiworld._extension import C
from multiworld._options import Settings

# A world's name has 255 bytes, and an edge's holds two member ids as well.
_LONGEST_NAME = 200


def name(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"name must be a string, not {value!r}")
    if len(value.encode()) > _LONGEST_NAME:
        raise ValueError(f"a pipeline's name may have {_LONGEST_NAME} bytes at most")
    return value


def integer(what: str, value: object, lowest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if value < lowest:
        raise ValueError(f"{what} must be at least {lowest}, not {value}")
    return value


def seconds(what: str, value: object) -> float | None:
    """None stands for no limit, as it does in asyncio."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be seconds or a timedelta, not {value!r}")
    if not value > 0:
        raise ValueError(f"{what} must be positive, not {value}")
    return None if value == math.inf else value


def edge_settings(options: dict[str, Any]) -> Settings:
    """Reads the environment once, and raises now for what would keep every edge from forming."""
    if "timeout" in options:
        raise TypeError("serve takes no timeout: a call's deadline is set by its Client")
    # An edge may be idle for any time and never regroups, whatever the environment says.
    no_regroup = {"min_size": 1, "arbiter": "auto"}
    settings = Settings.of_keywords(no_regroup | options | {"timeout": math.inf})
    if settings.transport == "fake":
        raise ValueError("a pipeline cannot use the fake transport")
    if "min_size" in options and settings.min_size > 2:
        raise ValueError(f"min_size cannot be {settings.min_size}: a pipeline's worlds are pairs")
    if settings.interface:
        try:
            C.ip_of_interface(settings.interface)
        except ValueError as error:
            raise ValueError(f"MULTIWORLD_SOCKET_IFNAME: {error}") from None
    return dataclasses.replace(settings, min_size=1, arbiter="auto")
