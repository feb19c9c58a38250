"""The value in the store that lists a pipeline's members.

It is JSON: {"format": 1, "members": [[id, stage, stages, renewed], ...]}.
"""

import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

from multiworld._discovery.service import Service

FORMAT = 1  # Also versions the messages on a connection.
CLIENT = -1  # A client's stage.

# A member's id begins with the version of its wire protocol, since release 0.3.0 keeps ids when it
# rewrites the record. The ids of that release consist of hex digits only.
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


Entries = dict[Member, float]  # The wall-clock time at which each member last renewed its lease.


def deciding_workers(members: Iterable[Member]) -> list[Member]:
    """The workers whose `stages` count. Those of another release do only if there are no others.

    They cannot connect to this one, and those of release 0.3.0 register without any check.
    """
    workers = [member for member in members if member.stage != CLIENT]
    return [worker for worker in workers if worker.id.startswith(_ID_PREFIX)] or workers


class Pipeline(Service[Member]):
    layer, kind, format = "serving", "pipeline", FORMAT

    @staticmethod
    def member(*fields: Any) -> Member:
        id, stage, stages = fields
        return Member(str(id), int(stage), int(stages))

    @staticmethod
    def pair(one: Member, other: Member) -> tuple[Member, Member] | None:
        """The caller, and then the replica."""
        return (one, other) if one.calls(other) else (other, one) if other.calls(one) else None

    @staticmethod
    def describe(member: Member) -> str:
        return "a client" if member.stage == CLIENT else f"a replica of stage {member.stage}"
