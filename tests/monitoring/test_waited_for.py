"""`world.stats()["waited_for"]`.

A stall of any process is a real wait for it. So a late rank sleeps in rounds, until it has been
charged with far more than the stalls.
"""

import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import HANG_TIMEOUT, Flags, broken_by, die, results, until

DELAY = 0.1

CALLS = {
    "barrier": dist.barrier,
    "small all_reduce": lambda group: dist.all_reduce(torch.ones(2), group=group),
    "large all_reduce": lambda group: dist.all_reduce(torch.ones(1 << 16), group=group),
    "future": lambda group: group.allreduce(torch.ones(2)).get_future().wait(),
    "all_gather": lambda group: dist.all_gather_object([None] * group.size(), 1, group),
}


@pytest.mark.parametrize(
    ("call", "size", "late"),
    [*((call, 4, 3) for call in CALLS), ("barrier", 7, 2), ("small all_reduce", 7, 6)],
)
def test_everyone_charges_the_late_rank_even_through_a_neighbour(cluster, call, size, late):
    def main(world):
        start = time.monotonic()
        while time.monotonic() < start + HANG_TIMEOUT / 2:
            time.sleep(DELAY if world.rank == late else 0)
            CALLS[call](world.group)
            waited = world.stats()["waited_for"]
            assert world.rank not in waited
            assert all(0 < each <= time.monotonic() - start for each in waited.values())
            others = [seconds for rank, seconds in waited.items() if rank != late]
            share = waited.get(late, 0) - 2 * max(others, default=0)
            is_clear = torch.tensor([world.rank == late or share > DELAY / 2])
            dist.all_reduce(is_clear, dist.ReduceOp.MIN, group=world.group)
            if is_clear:
                return
        pytest.fail(f"rank {world.rank} waited for {waited}")

    cluster.run_world(main, size)


@pytest.mark.parametrize("source", [1, None])
def test_a_receive_is_charged_to_its_sender(cluster, transport, source):
    done = Flags()

    def main(world):
        if world.rank == 0:
            while world.stats()["waited_for"].get(1, 0) < DELAY:
                dist.recv(torch.ones(1), group=world.group, group_src=source)
            done.set()
            return set(world.stats()["waited_for"])
        while not done.is_set():
            time.sleep(DELAY)
            dist.send(torch.ones(1), group=world.group, group_dst=0)
        return None

    assert cluster.start_world(main, 2, transport=transport)[0].result() == {1}


def test_a_receive_that_was_only_posted_is_no_wait(cluster):
    posted = Flags()

    def main(world):
        if world.rank == 1:
            posted.wait()
            time.sleep(DELAY)
            return dist.send(torch.ones(1), group=world.group, group_dst=0)
        work = dist.irecv(torch.ones(1), group=world.group, group_src=1)
        posted.set()
        until(work.is_completed)
        return world.stats()["waited_for"]

    assert cluster.run_world(main, 2)[0] == {}


def test_a_wait_that_a_death_ends_is_charged_to_the_dead_rank(cluster, status):
    go = Flags()

    def main(rank):
        world = mw.create_world("w", rank, 4, status.store)
        if rank == 3:
            go.wait()
            die()
        broken_by(dist.barrier, world.group)
        before = world.stats()["waited_for"]
        world.regroup()
        return before[3] > 0, world.stats()["waited_for"]

    members = cluster.start_ranks(main, 4)
    status.until_members("state", ["waiting"] * 3 + ["running"])
    go.set()
    assert results(members[:3]) == [(True, {})] * 3
