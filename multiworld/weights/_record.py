"""The value in the store that lists the publishers and subscribers of one name.

It is JSON: {"format": 1, "members": [[id, role, renewed], ...]}.
"""

import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

from multiworld._discovery.service import Service

FORMAT = 1  # Also versions manifests, layouts and the messages on a connection.
PUBLISHER, SUBSCRIBER = "publisher", "subscriber"


class Member(NamedTuple):
    id: str
    role: str  # Each rank of a trainer is a publisher.

    @staticmethod
    def new(role: str) -> "Member":
        return Member(secrets.token_hex(8), role)


class Weights(Service[Member]):
    layer, kind, format = "weights", "weight stream", FORMAT

    @staticmethod
    def member(*fields: Any) -> Member:
        id, role = fields
        if role not in (PUBLISHER, SUBSCRIBER):
            raise ValueError("unknown role")
        return Member(str(id), role)

    @staticmethod
    def pair(one: Member, other: Member) -> tuple[Member, Member] | None:
        """A publisher has rank 0, so it launches an NCCL send only once the receiver is ready."""
        second, first = sorted([one, other], key=lambda each: (each.role != PUBLISHER, each.id))
        return (first, second) if first.role == SUBSCRIBER and one != other else None

    @staticmethod
    def describe(member: Member) -> str:
        return f"a {member.role}"


def neighbours(me: Member, members: Iterable[Member]) -> set[Member]:
    """The subscribers at a distance of 3 or 2**k from `me`, on the ring of their ids.

    The relation is symmetric. Up to nine subscribers are all neighbours, and among n, a piece
    reaches everyone within log2 n hops.
    """
    ring = sorted({me, *(each for each in members if each.role == SUBSCRIBER)})
    place, size = ring.index(me), len(ring)
    distances = 3, *(1 << k for k in range(size.bit_length()))
    return {ring[(place + way * far) % size] for far in distances for way in (1, -1)} - {me}
