"""Worlds that grow in place, and `join_world`."""

import signal
import threading

import pytest

import multiworld as mw

from harness import (
    HANG_TIMEOUT,
    Flags,
    client_of,
    die,
    free_address,
    freeze,
    results,
    until,
)
from regrouping import gather_pids, pids, recover


@pytest.mark.parametrize("victim", [0, 1])
def test_a_paused_member_is_evicted_and_joins_as_new(cluster, world_args, victim):
    ready, regrouped = Flags(3), Flags()

    def main(rank):
        world = mw.create_world("w", rank, 3, **world_args)
        old_id = world.members[rank]
        ready.barrier(rank)
        if rank == victim:
            freeze()
            with pytest.raises(mw.EvictedError, match="without this member"):
                world.regroup()
            world = mw.join_world("w", world_args["store"])
            assert old_id not in world.members
        else:
            assert len(recover(world)) == 2
            regrouped.set()
            until(lambda: world.waiting == 1)
            world.regroup()
        return world.epoch, world.waiting, gather_pids(world)

    members = cluster.start_ranks(main, 3)
    regrouped.wait()
    members[victim].signal(signal.SIGCONT)
    members.append(members.pop(victim))
    assert results(members) == [(2, 0, pids(members))] * 3


def test_min_size_is_respected_until_a_newcomer_makes_it_up(cluster, world_args):
    ready, refused = Flags(3), Flags(2)

    def main(rank):
        world = mw.create_world("w", rank, 3, min_size=3, **world_args)
        ready.barrier(rank)
        if rank == 2:
            die()
        until(lambda: world.error)
        with pytest.raises(mw.RegroupError, match=r"too few members: . remain and min_size is 3"):
            world.regroup(timeout=0.5)
        refused.barrier(rank)
        return recover(world)

    members = cluster.start_ranks(main, 3)[:2]
    refused.wait()
    members.append(cluster.start(lambda: gather_pids(mw.join_world("w", world_args["store"]))))
    assert results(members) == [pids(members)] * 3


def test_every_replica_can_make_the_same_join_world_call(cluster):
    address = cluster.start_store()

    def main(size):
        world = mw.join_world("w", address, initial_size=3)
        while world.size < size:
            until(lambda: world.waiting)
            world.regroup()
        return gather_pids(world)

    # Two rounds, so that the second finds the record of a world whose members are all dead.
    stale = [cluster.start(main, 99) for _ in range(3)]
    cluster.start(
        lambda: until(lambda: client_of(address).get("multiworld/world/w")[2:3] == b"\1")
    ).result()
    for member in stale:
        member.kill()
    members = [cluster.start(main, 7) for _ in range(7)]
    first, *others = results(members)
    assert sorted(first) == sorted(pids(members))
    assert all(other == first for other in others)


def test_join_world_says_why_it_failed_and_hosts_nothing(cluster):
    address, done = cluster.start_store(), Flags()

    def join_error(store, **options):
        with pytest.raises(mw.JoinError) as caught:
            mw.join_world("w", store, join_timeout=0.5, **options)
        return str(caught.value)

    def newcomer():
        assert "no store answers" in join_error(free_address(), initial_size=1)
        assert "no live world of this name" in join_error(address)
        assert "ranks 1 and 2 never came" in join_error(address, initial_size=3)
        may_create.set()
        created.wait()
        assert "has another secret" in join_error(address)
        assert "must call regroup()" in join_error(address, secret="s")
        done.set()

    def member():
        may_create.wait()
        world = mw.join_world("w", address, initial_size=1, secret="s")
        created.set()
        done.wait()
        until(lambda: world.waiting == 0)
        world.regroup()
        return world.size

    may_create, created = Flags(), Flags()
    assert results([cluster.start(newcomer), cluster.start(member)])[1] == 1


def test_destroy_ends_a_regroup_that_waits_for_a_frozen_newcomer(cluster):
    address, join_requested, frozen = cluster.start_store(), Flags(), Flags()

    def member():
        world = mw.join_world("w", address, initial_size=1, heartbeat_timeout=HANG_TIMEOUT)
        until(lambda: world.waiting)
        join_requested.set()
        frozen.wait()
        threading.Thread(target=lambda: until(lambda: world.epoch) and world.destroy()).start()
        with pytest.raises(mw.RegroupError, match="has left"):
            world.regroup()

    host, newcomer = cluster.start(member), cluster.start(mw.join_world, "w", address)
    join_requested.wait()
    newcomer.signal(signal.SIGSTOP)
    newcomer.wait_until_frozen()
    frozen.set()
    host.result()


def test_a_newcomer_that_is_frozen_during_its_admission_asks_again(cluster, world_args):
    join_requested, frozen, dropped = Flags(), Flags(), Flags()

    def member():
        world = mw.join_world("w", initial_size=1, **world_args)
        until(lambda: world.waiting)
        join_requested.set()
        frozen.wait()
        world.regroup()
        assert world.size == 1
        dropped.set()
        until(lambda: world.waiting)
        world.regroup()
        return gather_pids(world)

    members = [
        cluster.start(member),
        cluster.start(lambda: gather_pids(mw.join_world("w", **world_args))),
    ]
    join_requested.wait()
    members[1].signal(signal.SIGSTOP)
    members[1].wait_until_frozen()
    frozen.set()
    dropped.wait()
    members[1].signal(signal.SIGCONT)
    assert results(members) == [pids(members)] * 2


def test_a_newcomer_with_initial_size_1_never_replaces_a_live_world(cluster):
    """A newcomer may see itself in the record before it is admitted, and connect to itself."""
    address, created, joins = cluster.start_store(), Flags(), 200

    def member():
        world = mw.join_world("w", address, initial_size=1)
        created.set()
        for _ in range(joins):
            until(lambda: world.waiting)
            world.regroup()
        done.wait()

    def newcomer():
        created.wait()
        for _ in range(joins):
            with mw.join_world("w", address, initial_size=1) as world:
                assert world.rank > 0
        done.set()

    done = Flags()
    results([cluster.start(newcomer), cluster.start(member)])
