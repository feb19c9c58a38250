"""Sends a trainer's weights to the processes that use them, through failures on both sides.

Each call of `publish` makes a *release*: a version's tensors cut into *pieces*, and a *manifest*
with the digest of each piece. Every rank of the trainer keeps a snapshot of its own pieces. A
subscriber forms a two-member world with each of those ranks, and with a few other subscribers. It
fetches from a rank only the pieces that no subscriber has yet, and the rest from its peers.
"""

from multiworld.weights._publisher import Publisher
from multiworld.weights._subscriber import Subscriber

__all__ = ["Publisher", "Subscriber"]
