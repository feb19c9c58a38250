import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from guards.outsider import SECRET, all_reduce_works, members_at
from harness import Flags, free_address, results


class Pair:
    """A world of two members, which open their point-to-point link only in `finish`."""

    def __init__(self, cluster, prepare=lambda: None, **options):
        self.address, formed, self._go = free_address(), Flags(2), Flags()

        def main(rank):
            prepare()
            world = mw.create_world("w", rank, 2, self.address, **{"secret": SECRET} | options)
            assert all_reduce_works(world)
            formed.set(rank)
            self._go.wait()
            assert world.waiting == 0
            sending = dist.isend(torch.full((8,), rank), 1 - rank, world.group)
            dist.recv(got := torch.full((8,), -1), 1 - rank, world.group)
            assert sending.wait()
            assert got.tolist() == [1 - rank] * 8
            assert all_reduce_works(world)
            return world.stats()["transports"][1 - rank]

        self.members = cluster.start_ranks(main, 2)
        formed.wait()
        self.infos = members_at(self.address)

    def finish(self):
        """Checks that the world still works, and returns its transports."""
        self._go.set()
        return set(results(self.members))


@pytest.fixture
def start_pair(cluster):
    return lambda *args, **options: Pair(cluster, *args, **options)
