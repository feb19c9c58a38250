"""The names and the stored record by which the members of one service find each other."""

import abc
import json
import logging
import math
import re
from typing import Any, Generic, Protocol, TypeVar

import multiworld as mw

_ID = re.compile(r"[0-9a-z]{1,32}")


class Member(Protocol):
    """A named tuple. The record lists its fields, of which the id is the first."""

    @property
    def id(self) -> str: ...

    def __iter__(self) -> Any: ...


M = TypeVar("M", bound=Member)


class Service(abc.ABC, Generic[M]):
    """The parts of discovery that differ between `serving` and `weights`.

    A record's entries map each member to the wall-clock time at which it last renewed its lease.
    """

    layer: str  # Part of the keys in the store, and of the logger's name.
    kind: str  # What messages call a service of this layer.
    format: int  # Of the record. It also versions the messages on a connection.

    def __init__(self, name: str) -> None:
        self.title = f"{self.kind} {name!r}"
        self.key = f"multiworld/{self.layer}/{name}"
        self.world_prefix = f"{self.layer}/{name}/"
        self.log = logging.getLogger(f"multiworld.{self.layer}")

    @staticmethod
    @abc.abstractmethod
    def member(*fields: Any) -> M:
        """Converts the fields of an entry. Raises TypeError or ValueError for invalid ones."""

    @staticmethod
    @abc.abstractmethod
    def pair(one: M, other: M) -> tuple[M, M] | None:
        """The two members in the order of their world's name, or None if they never connect.

        The first has rank 1.
        """

    @staticmethod
    @abc.abstractmethod
    def describe(member: M) -> str:
        """What messages call the member."""

    def world_name(self, pair: tuple[M, M]) -> str:
        return f"{self.world_prefix}{pair[0].id}-{pair[1].id}"

    @classmethod
    def encode(cls, entries: dict[M, float]) -> str:
        members = [[*member, renewed] for member, renewed in entries.items()]
        return json.dumps({"format": cls.format, "members": members}, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> dict[M, float]:
        found = "is"
        try:
            record = json.loads(text)
            if (version := record["format"]) == cls.format:
                listed = {cls.member(*fields): float(t) for *fields, t in record["members"]}
                # Anyone may write to a store, and ids become part of the names of worlds.
                return {m: t for m, t in listed.items() if _ID.fullmatch(m.id) and math.isfinite(t)}
            if isinstance(version, int):
                found = f"is in format {version},"
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            pass
        raise ValueError(
            f"its record {found} not in format {cls.format}, the one that multiworld"
            f" {mw.__version__} reads"
        )
