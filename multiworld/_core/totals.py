"""A member's counts over all its epochs. The core counts each epoch from zero."""

from typing import NamedTuple

from multiworld._extension import C

COUNTS = "operations", "collectives", "bytes_sent", "bytes_received"

# A long job meets ever more labels. Those that were dropped longest ago are forgotten beyond this.
_MAX_FORMER_PEERS = 256


class Totals(NamedTuple):
    counts: dict[str, int]
    waited_for: dict[str, float]  # By label, since a regroup changes ranks.

    def plus(self, epoch: C.Epoch) -> "Totals":
        stats = epoch.stats()
        counts = {name: self.counts.get(name, 0) + stats[name] for name in COUNTS}
        former = self.waited_for.copy()
        current: dict[str, float] = {}
        for rank in range(epoch.size):
            label = epoch.label(rank)
            if label in former or rank in stats["waited_for"]:
                earlier = former.pop(label, current.get(label, 0.0))  # Members may share a label.
                current[label] = earlier + stats["waited_for"].get(rank, 0.0)
        return Totals(counts, dict(list(former.items())[-_MAX_FORMER_PEERS:]) | current)
