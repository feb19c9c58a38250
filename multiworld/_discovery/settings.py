"""Checks the arguments from which a service names and configures the worlds of its pairs."""

import dataclasses
import math
from typing import Any

from multiworld._extension import C
from multiworld._options import Settings

# A world's name is limited to 255 bytes, and a pair's name also holds two member ids.
_MAX_NAME_BYTES = 200


def service_name(kind: str, name: object) -> str:
    """`kind` is what messages call the service, such as "a pipeline"."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"{kind}'s name may have {_MAX_NAME_BYTES} bytes at most")
    return name


def pair_settings(kind: str, options: dict[str, Any]) -> Settings:
    """Reads the environment once, and raises now for a setting that would fail every connection."""
    # A connection may be idle for any time and never regroups, whatever the environment says.
    no_regroup = {"min_size": 1, "arbiter": "auto"}
    settings = Settings.of(no_regroup | options | {"timeout": math.inf})
    if settings.transport == "fake":
        raise ValueError(f"{kind} cannot use the fake transport")
    if settings.min_size > 2:
        raise ValueError(f"min_size cannot be {settings.min_size}: {kind}'s worlds are pairs")
    if settings.network.interface:
        try:
            C.check_interface(settings.network.interface)
        except ValueError as error:
            raise ValueError(f"MULTIWORLD_SOCKET_IFNAME: {error}") from None
    return dataclasses.replace(settings, min_size=1, arbiter="auto")
