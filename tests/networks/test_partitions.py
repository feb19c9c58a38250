"""Hosts that vanish, and networks that split and heal."""

import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import HANG_TIMEOUT, Flags, blame, broken_by, results, until
from networks.traffic import exchange, work_until_broken
from regrouping import gather_pids, pids

pytestmark = pytest.mark.slow

QUICK = {"heartbeat_timeout": 1}


def test_a_host_that_vanishes_breaks_only_the_worlds_of_its_members(make_site):
    site, ready = make_site(3), Flags(5)

    def main(rank):
        world = mw.create_world("all", rank, 5, site.address(0), **QUICK)
        rest = rank < 3 and mw.create_world("rest", rank, 3, site.address(0), **QUICK)
        error = work_until_broken(world, lambda: ready.set(rank))
        if not rest:
            time.sleep(HANG_TIMEOUT)
        assert blame(error) in [("silent", (3,)), ("silent", (4,))]
        exchange(rest, 1000)
        world.regroup()
        exchange(world, 1000)
        assert (rest.epoch, world.epoch) == (0, 1)
        return gather_pids(world)

    members = site.start_ranks(main, [0, 0, 1, 2, 2])[:3]
    ready.wait()
    site.isolate(site.hosts[2])
    assert results(members) == [pids(members)] * 3


def test_a_path_that_drops_only_large_frames_is_found_by_the_timeout(make_site):
    site, linked = make_site(2), Flags(2)

    def main(rank):
        world = mw.create_world("w", rank, 2, site.address(0), timeout=3, **QUICK)
        linked.barrier(rank)
        site.limit_frames(500)
        return broken_by(dist.all_reduce, torch.ones(1000), group=world.group).cause

    assert results(site.start_ranks(main, [0, 1])) == ["timeout"] * 2


def test_a_wait_for_the_data_of_a_member_that_left_ends_if_its_host_vanishes(make_site):
    site, linked = make_site(2), Flags(2)

    def main(rank):
        world = mw.create_world("w", rank, 2, site.address(0), **QUICK)
        exchange(world, 10)
        linked.barrier(rank)
        if rank == 1:
            site.limit_frames(500)  # The leave notice fits, but the message does not.
            dist.send(torch.ones(1000), group=world.group, group_dst=0)
            return world.destroy()
        until(lambda: world.departed)
        site.isolate(site.hosts[1])
        return blame(broken_by(lambda: dist.recv(torch.ones(1000), group=world.group, group_src=1)))

    assert results(site.start_ranks(main, [0, 1])) == [("left", (1,)), None]


@pytest.mark.parametrize(
    ("arbiter", "store_host", "winners"),
    [("majority", 0, [2, 3, 4]), ("store", 0, [0, 1]), ("store", 1, [2, 3, 4])],
)
def test_one_side_of_a_partition_goes_on_and_the_other_rejoins_when_it_heals(
    make_site, arbiter, store_host, winners
):
    site, ready, decided, healed = make_site(2), Flags(5), Flags(5), Flags()
    store = site.start_store(store_host)

    def main(rank):
        world = mw.create_world("w", rank, 5, store, arbiter=arbiter, **QUICK)
        assert work_until_broken(world, lambda: ready.set(rank)).cause == "silent"
        if rank in winners:
            world.regroup()
            assert (world.epoch, len(gather_pids(world))) == (1, len(winners))
            decided.set(rank)
            until(lambda: world.waiting == 5 - len(winners))
            world.regroup()
        else:
            with pytest.raises(mw.RegroupError, match=r"no majority|no store"):
                world.regroup(timeout=3)
            assert world.epoch == 0
            decided.set(rank)
            healed.wait()
            with pytest.raises(mw.EvictedError):
                world.regroup()
            world = mw.join_world("w", store, **QUICK)
        exchange(world, 1000)
        return world.epoch, sorted(gather_pids(world))

    members = site.start_ranks(main, [0, 0, 1, 1, 1])
    ready.wait()
    site.isolate(site.hosts[0])
    decided.wait()
    site.heal()
    healed.set()
    assert results(members) == [(2, sorted(pids(members)))] * 5


@pytest.mark.parametrize("arbiter", ["store", "majority"])
@pytest.mark.parametrize(
    ("senders", "receivers", "suspects"),
    [([0], [1, 2], [0]), ([1, 2], [0], [0]), ([0], [2], [0, 2]), ([2], [1], [1, 2])],
    ids=[
        "cannot send",
        "cannot receive",
        "one path from the coordinator",
        "one path past the coordinator",
    ],
)
def test_a_one_way_partition_costs_one_member(make_site, arbiter, senders, receivers, suspects):
    """Every member still reaches the store."""
    site, ready, decided = make_site(4), Flags(3), Flags(3)
    store = site.start_store(3)

    def main(rank):
        world = mw.create_world("w", rank, 3, store, arbiter=arbiter, **QUICK)
        error = work_until_broken(world, lambda: ready.set(rank))
        try:
            world.regroup(timeout=5)
            exchange(world, 1000)
            assert error.cause == "silent", error
            return gather_pids(world)
        except mw.RegroupError:
            # This member may hear that it was dropped before its own heartbeat timeout expires.
            assert error.cause == "silent" or f"regrouped without rank {rank}" in str(error), error
            return None
        finally:
            decided.barrier(rank)

    members = site.start_ranks(main, [0, 1, 2])
    ready.wait()
    site.block([site.hosts[each] for each in senders], [site.hosts[each] for each in receivers])
    outcomes = results(members)
    (loser,) = (rank for rank, outcome in enumerate(outcomes) if outcome is None)
    assert loser in suspects
    del members[loser], outcomes[loser]
    assert outcomes == [pids(members)] * 2


def test_a_partition_that_heals_within_a_third_of_the_timeout_breaks_nothing(make_site):
    site, ready, cut = make_site(2), Flags(2), Flags()

    def main(rank):
        world = mw.create_world("w", rank, 2, site.address(0))
        exchange(world, 10)
        ready.set(rank)
        cut.wait()
        began = time.monotonic()
        exchange(world, 10000)
        assert time.monotonic() - began > 1
        time.sleep(5)
        exchange(world, 10)
        return world.error

    members = site.start_ranks(main, [0, 1])
    ready.wait()
    site.isolate(site.hosts[0])
    cut.set()
    time.sleep(1.6)
    site.heal()
    assert results(members) == [None] * 2


def test_min_size_keeps_a_member_that_was_silent_until_the_partition_healed(make_site):
    site, ready, broken, healed = make_site(2), Flags(2), Flags(2), Flags()

    def main(rank):
        world = mw.create_world("w", rank, 2, site.address(0), min_size=2, **QUICK)
        work_until_broken(world, lambda: ready.set(rank))
        broken.set(rank)
        healed.wait()
        world.regroup()
        return gather_pids(world)

    members = site.start_ranks(main, [0, 1])
    ready.wait()
    site.isolate(site.hosts[0])
    broken.wait()
    site.heal()
    healed.set()
    assert results(members) == [pids(members)] * 2


def test_a_cut_off_majority_whose_name_is_taken_runs_on_and_says_so(make_site, caplog):
    site, ready, warned = make_site(2), Flags(2), Flags()
    store = site.start_store(1)

    def old(rank):
        world = mw.create_world("w", rank, 2, store, arbiter="majority", **QUICK)
        ready.set(rank)
        if rank == 0:
            until(lambda: caplog.messages)
            warned.set()
        warned.wait()
        exchange(world, 10)
        return caplog.messages

    def new():
        ready.wait()
        site.isolate(site.hosts[0])
        with mw.join_world("w", store, initial_size=1, **QUICK) as world:
            site.heal()
            warned.wait()
            return world.size, world.error

    first, second, rival = results([*site.start_ranks(old, [0, 0]), site.start(1, new)])
    assert ["another has taken its name" in line for line in first] == [True]
    assert (second, rival) == ([], (1, None))
