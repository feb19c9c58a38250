"""The variables that say where a process listens, and where its peers reach it."""

import contextlib
import dataclasses
import ipaddress
import os
import re

NETWORK_VARIABLES = ("MULTIWORLD_SOCKET_IFNAME", "MULTIWORLD_PORTS", "MULTIWORLD_ADVERTISE")

_BORROWED_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_LAST_PORT = 65535
_RANGE = re.compile(r"([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?")
_HOST_AND_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", re.ASCII)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """What is not set is empty or 0. The bindings in csrc/python read these fields by name."""

    interface: str
    borrowed_interfaces: tuple[tuple[str, str], ...]  # Each variable's name and value.
    ports: tuple[int, int]  # The first and the last.
    advertise: tuple[str, int]

    @staticmethod
    def from_environment() -> "NetworkSettings":
        first, last = _ports(_read("MULTIWORLD_PORTS"))
        host, port = _advertise(_read("MULTIWORLD_ADVERTISE"))
        if port + last - first > _LAST_PORT:
            raise ValueError(
                f"the port of MULTIWORLD_ADVERTISE stands for the first of {last - first + 1} in"
                f" MULTIWORLD_PORTS, so it must be at most {_LAST_PORT - last + first}, not {port}"
            )
        return NetworkSettings(
            interface=_read("MULTIWORLD_SOCKET_IFNAME"),
            borrowed_interfaces=tuple(
                (name, value) for name in _BORROWED_INTERFACES if (value := _read(name))
            ),
            ports=(first, last),
            advertise=(host, port),
        )


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _is_unset(text: str) -> bool:
    return text.lower() in ("", "none", "null")


def _ports(text: str) -> tuple[int, int]:
    if _is_unset(text):
        return 0, 0
    if match := _RANGE.fullmatch(text):
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last <= _LAST_PORT:
            return first, last
    raise ValueError(
        f"MULTIWORLD_PORTS must be a port or a range such as 30000-30099, within 1 to {_LAST_PORT},"
        f" not {text!r}"
    )


def _advertise(text: str) -> tuple[str, int]:
    if _is_unset(text):
        return "", 0
    with contextlib.suppress(ValueError):  # Without a port, an IPv6 address needs no brackets.
        return str(ipaddress.IPv6Address(text)), 0
    match = _HOST_AND_PORT.fullmatch(text)
    # A resolver would read a lone number, which was surely meant as a port, as an IPv4 address.
    if match and not (match[2] or "").isdecimal() and 1 <= int(match[3] or 1) <= _LAST_PORT:
        return match[1] or match[2], int(match[3] or 0)
    raise ValueError(
        'MULTIWORLD_ADVERTISE must be "host", "host:port" or "[::1]:port", with a port of 1 to'
        f" {_LAST_PORT}, not {text!r}"
    )
