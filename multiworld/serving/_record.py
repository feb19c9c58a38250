"""The value in the store that lists a pipeline's members."""

import json
import math
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

import multiworld as mw

FORMAT = 1  # Also versions the messages on a connection.
CLIENT = -1  # A client's stage.

_ID = re.compile(r"[0-9a-z]{1,32}")
# Names the wire protocol, in a field that release 0.3.0 keeps. Its own ids are all hex digits.
_ID_PREFIX = "p2"


class Member(NamedTuple):
    id: str
    stage: int
    stages: int  # 0 for a client, which does not know the number.

    @staticmethod
    def new(stage: int, stages: int) -> "Member":
        return Member(_ID_PREFIX + secrets.token_hex(8), stage, stages)

    def calls(self, other: "Member") -> bool:
        return other.stage == self.stage + 1 and self.stages in (0, other.stages)

    def is_adjacent(self, other: "Member") -> bool:
        return self.calls(other) or other.calls(self)


Entries = dict[Member, float]  # The wall-clock time at which each member last renewed its lease.


def deciding_workers(members: Iterable[Member]) -> list[Member]:
    """The workers whose `stages` count. Those of another release do only if there are no others.

    They cannot connect to this one, and those of release 0.3.0 register without any check.
    """
    workers = [member for member in members if member.stage != CLIENT]
    return [worker for worker in workers if worker.id.startswith(_ID_PREFIX)] or workers


def connection_name(pipeline: str, one: Member, other: Member) -> str:
    caller, replica = (one, other) if one.calls(other) else (other, one)
    return f"serving/{pipeline}/{caller.id}-{replica.id}"


def encode(entries: Entries) -> str:
    members = [[*member, renewed] for member, renewed in entries.items()]
    return json.dumps({"format": FORMAT, "members": members}, separators=(",", ":"))


def decode(text: str) -> Entries:
    found = "is"
    try:
        record = json.loads(text)
        if (version := record["format"]) == FORMAT:
            listed = {Member(str(i), int(s), int(n)): float(t) for i, s, n, t in record["members"]}
            # Anyone may write to a store, and ids become part of the names of worlds.
            return {m: t for m, t in listed.items() if _ID.fullmatch(m.id) and math.isfinite(t)}
        if isinstance(version, int):
            found = f"is in format {version},"
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        pass
    raise ValueError(
        f"its record {found} not in format {FORMAT}, the one that multiworld {mw.__version__} reads"
    )
