"""Ranks make calls that do not match."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from faults.calls import CALLS, blocks
from harness import Flags, blame, broken_by, free_address, until


@pytest.mark.parametrize("size", [2, 3, 6])
def test_different_calls_fail_on_every_rank_and_show_both(cluster, transport, size):
    rng, address = random.Random(size), free_address()
    pairs = rng.sample(list(itertools.permutations(CALLS, 2)), 240 // size)
    cases = [(usual, odd, rng.randrange(size)) for usual, odd in pairs]

    def main(rank):
        for usual, odd, odd_rank in cases:
            with mw.create_world("w", rank, size, address, transport=transport) as world:
                error = broken_by(CALLS[odd if rank == odd_rank else usual], world.group)
            assert error.cause == "mismatch", error
            assert odd_rank in error.ranks
            assert f"rank {odd_rank} called {odd}" in str(error)
            assert usual in str(error)

    cluster.run_ranks(main, size)


def test_blocks_that_differ_between_two_ranks_fail_the_others_too(cluster):
    def main(world):
        outputs = blocks(world.group, 2)
        if world.rank == 2:
            outputs[1] = torch.ones(3)
        error = broken_by(dist.all_to_all, outputs, blocks(world.group, 2), world.group)
        assert "to send 2 elements to rank 2" in str(error)
        assert "to get 3 elements from rank 1" in str(error)
        return blame(error)

    assert cluster.run_world(main, 4) == [("mismatch", (1, 2))] * 4


def test_uneven_blocks_with_one_total_must_still_agree(cluster):
    def main(world):
        counts = [1, 2, 3] if world.rank else [1, 3, 2]
        outputs = [torch.ones(count) for count in counts]
        return broken_by(dist.all_gather, outputs, outputs[world.rank].clone(), world.group).cause

    assert cluster.run_world(main, 3) == ["mismatch"] * 3


@pytest.mark.parametrize("receiver_is_early", [True, False])
@pytest.mark.parametrize(
    ("count", "dtype"), [(9, "float32"), (7, "float32"), (8, "int32"), (2**20, "float32")]
)
def test_a_message_must_fit_its_receive(cluster, transport, count, dtype, receiver_is_early):
    posted = Flags()

    def main(world):
        memory = torch.zeros(16)
        if world.rank == 0:
            if receiver_is_early:
                posted.wait()
            dist.isend(torch.ones(count, dtype=getattr(torch, dtype)), 1, world.group)
        else:
            until(lambda: receiver_is_early or world.stats()["bytes_received"])
            work = dist.irecv(memory[:8], 0, world.group)
            posted.set()
            broken_by(work.wait)
        assert not memory.any()
        error = until(lambda: world.error)
        assert f"rank 0 called send({dtype}[{count}], dst=1, tag=0)" in str(error)
        assert "rank 1 called recv(float32[8], src=0, tag=0)" in str(error)
        return blame(error)

    assert cluster.run_world(main, 2, transport=transport) == [("mismatch", (0, 1))] * 2
