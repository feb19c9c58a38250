"""Worlds with default settings on networks with packet loss or high latency."""

import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags, blame, broken_by, die, results, until
from networks.traffic import exchange
from regrouping import gather_pids, pids, recover

pytestmark = pytest.mark.slow


@pytest.fixture(params=[(0.05, 0), (0, 0.05)], ids=["5% loss", "50 ms delay"])
def site(request, make_site):
    loss, delay = request.param
    site = make_site(3, delay=delay)
    site.lose(loss)
    yield site
    assert (site.frames_lost() > 0) == (loss > 0)


def test_a_world_forms_works_without_alarm_regroups_and_grows(site):
    store, done, shrunk = site.start_store(0), Flags(3), Flags()

    def main(rank):
        world = mw.create_world("w", rank, 3, store)
        exchange(world, 2**15)
        time.sleep(6)  # Longer than the heartbeat timeout.
        exchange(world, 1)
        done.barrier(rank)
        if rank == 0:
            die()
        assert blame(until(lambda: world.error)) == ("exited", (0,))
        assert len(recover(world)) == 2
        shrunk.set()
        until(lambda: world.waiting)
        world.regroup()
        return gather_pids(world)

    def newcomer():
        shrunk.wait()
        return gather_pids(mw.join_world("w", store))

    members = [*site.start_ranks(main, [0, 1, 2])[1:], site.start(0, newcomer)]
    assert results(members) == [pids(members)] * 3


def test_data_and_the_leave_notice_sent_just_before_an_exit_arrive(site):
    message = torch.arange(2**17 + 1)

    def main(rank):
        world = mw.create_world("w", rank, 3, site.address(0))
        if rank < 2:
            return dist.send(message + rank, group=world.group, group_dst=2)
        for peer in (0, 1):
            dist.recv(got := torch.empty_like(message), group=world.group, group_src=peer)
            assert torch.equal(got, message + peer)
        until(lambda: world.error or len(world.departed) == 2)
        return world.error

    assert results(site.start_ranks(main, [0, 1, 2])) == [None] * 3


def test_a_timeout_blames_the_member_that_is_late_and_not_one_that_is_far_away(make_site):
    site, done = make_site(4, delay=0.05), Flags(4)

    def main(rank):
        world = mw.create_world("w", rank, 4, site.address(0), timeout=2)
        dist.barrier(world.group)
        error = until(lambda: world.error) if rank == 2 else broken_by(dist.barrier, world.group)
        done.barrier(rank)
        return blame(error)

    assert results(site.start_ranks(main, range(4))) == [("timeout", (2,))] * 4
