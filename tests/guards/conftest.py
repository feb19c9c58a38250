import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from guards.stranger import SECRET, members_at, sums_up
from harness import Flags, free_address, results


class Pair:
    """A world of two that opens no link for messages until `finish`."""

    def __init__(self, cluster, prepare=lambda: None, **options):
        self.address, formed, self._go = free_address(), Flags(2), Flags()

        def main(rank):
            prepare()
            world = mw.create_world("w", rank, 2, self.address, **{"secret": SECRET} | options)
            assert sums_up(world)
            formed.set(rank)
            self._go.wait()
            assert world.waiting == 0
            sending = dist.isend(torch.full((8,), rank), 1 - rank, world.group)
            dist.recv(got := torch.full((8,), -1), 1 - rank, world.group)
            assert sending.wait()
            assert got.tolist() == [1 - rank] * 8
            assert sums_up(world)
            return world.stats()["transports"][1 - rank]

        self.members = cluster.start_ranks(main, 2)
        formed.wait()
        self.cards = members_at(self.address)

    def finish(self):
        """Checks that the world is unharmed, and gives its transports."""
        self._go.set()
        return set(results(self.members))


@pytest.fixture
def start_pair(cluster):
    return lambda *args, **options: Pair(cluster, *args, **options)
