"""A shard keeps taking part in its world's regroups while it waits for its replica's others."""

import contextlib
import itertools
import math
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.training import Replicas, _regrouper
from multiworld.training._status import SyncState

from harness import Flags, die, results, until
from training.runs import commit_one_step, join


def replicas_of(store, rank, count):
    replica, shard = divmod(rank, 2)
    inner = mw.create_world(f"replica{replica}", shard, 2, store)
    world = join(store, count, f"shard{shard}")
    return world, Replicas(world, {"weight": torch.zeros(1)}, replica=inner)


def test_an_abort_before_one_replicas_status_exchange_and_during_anothers(cluster, store):
    exchanging = Flags(2)

    def main(rank):
        world, replicas = replicas_of(store, rank, 2)
        for _ in replicas.steps(1):  # A status exchange follows the last step.
            assert replicas.commit()
            if rank < 2:
                exchanging.set(rank)
            elif rank == 2:
                exchanging.wait()
                time.sleep(0.2)
                world.abort()
        return replicas.step

    assert cluster.run_ranks(main, 4) == [1] * 4


def test_a_replica_starts_no_status_exchange_while_one_of_its_worlds_is_broken(cluster, store):
    """Such an attempt would fail, and break the healthy world too."""
    began, aborted = Flags(4), Flags()

    def main(rank):
        world, replicas = replicas_of(store, rank, 2)
        own_status = replicas._progress._own_status

        def after_an_abort(*arguments):
            if world.epoch == 0:  # The shard has just found its world healthy.
                world.abort()
                aborted.set()
            return own_status(*arguments)

        began.barrier(rank)
        if rank == 2:
            replicas._progress._own_status = after_an_abort
        elif rank == 0:
            aborted.wait()
            until(lambda: world.error or world.epoch)  # It regroups by itself until its first step.
        return commit_one_step(replicas, lambda: None), world.epoch

    assert cluster.run_ranks(main, 4) == [([True], 1), ([True], 0)] * 2


def test_replicas_whose_status_exchanges_are_out_of_step_catch_up(cluster, store):
    """Replica 1 exchanges in epochs (0, 0) of the two worlds, and replica 0 in epochs (1, 0).

    Unless both then abort both worlds, they can stay one epoch apart until one of them gives up.
    """
    began, aborted = Flags(4), Flags()

    def main(rank):
        world, replicas = replicas_of(store, rank, 2)
        all_gather = replicas._quorum._all_gather

        def slow_all_gather(mine):
            if rank == 2 and world.epoch == 0:
                world.abort()
                aborted.set()
            messages = all_gather(mine)
            if rank == 1 and world.epoch == 0:  # The abort overtakes the result, as under load.
                until(lambda: world.error)
                return []
            return messages

        replicas._quorum._all_gather = slow_all_gather
        if rank != 2:  # On a loaded machine, these shards would regroup while they wait.
            _regrouper._SHARD_GRACE_PERIOD = math.inf
        began.barrier(rank)
        if rank == 0:
            aborted.wait()
            until(lambda: world.error or world.epoch)  # It regroups by itself until its first step.
        return commit_one_step(replicas, lambda: None), world.epoch

    assert cluster.run_ranks(main, 4) == [([True], 2), ([True], 1)] * 2


@pytest.mark.parametrize("moment", ["before the first exchange", "at the end of an exchange"])
def test_two_replicas_whose_shards_regroup_in_different_worlds(cluster, store, moment):
    """Each regroup needs a shard of the other replica, whose own sibling is busy regrouping."""
    arrived, regrouping = Flags(4), Flags(2)

    def main(rank):
        world, replicas = replicas_of(store, rank, 2)
        quorum = replicas._quorum
        wait_for_shards, all_gather = quorum.wait_for_shards, quorum._all_gather

        def announced_regroup(*arguments):
            regrouping.set(rank // 2)
            return mw.World.regroup(world, *arguments)

        def abort_or_wait(result=None):
            if world.epoch == 0:
                arrived.barrier(rank)
                if rank in (0, 3):
                    world.regroup = announced_regroup
                    world.abort()
                else:
                    regrouping.wait()
            return result

        if moment == "before the first exchange":
            quorum.wait_for_shards = lambda: (abort_or_wait(), wait_for_shards())
        else:
            quorum._all_gather = lambda mine: abort_or_wait(all_gather(mine))
        return commit_one_step(replicas, lambda: None), replicas.size

    assert cluster.run_ranks(main, 4) == [([True], 2)] * 4


@pytest.mark.parametrize("reduction", range(6))
def test_a_shard_stalls_while_its_siblings_world_breaks(cluster, store, reduction):
    """The stall precedes a reduction of the replica, counted from the end of the first sync."""
    is_stalled, may_go_on = Flags(), Flags()

    def main(rank):
        world, replicas = replicas_of(store, rank, 2)
        quorum, shards = replicas._quorum, replicas._shards
        all_gather, reduce, calls = quorum._all_gather, shards.max, itertools.count()

        def stalling_max(values, on_poll=None):
            if next(calls) != reduction:
                return reduce(values, on_poll)
            if rank == 1:
                is_stalled.set()
                may_go_on.wait()
                return reduce(values, on_poll)
            is_stalled.wait()
            world.abort()
            if on_poll is None:  # The shard starts no regroup in this reduction.
                may_go_on.set()
            return reduce(values, on_poll)

        def announced_regroup(*arguments):
            may_go_on.set()
            return mw.World.regroup(world, *arguments)

        def last_all_gather(mine):
            messages = all_gather(mine)
            if all(each.status.sync_state == SyncState.CURRENT for each in messages):
                shards.max, quorum._all_gather = stalling_max, all_gather
            return messages

        def step():
            reduce([0])  # Stands for FSDP's collectives within the replica.
            with contextlib.suppress(mw.BrokenWorldError):
                dist.barrier(world.group)

        if rank < 2:
            quorum._all_gather = last_all_gather
        if rank == 0:
            world.regroup = announced_regroup
        commit_one_step(replicas, step)
        return replicas.step, replicas.size

    assert cluster.run_ranks(main, 4) == [(1, 2)] * 4
    assert is_stalled.is_set()


@pytest.mark.parametrize("waits", ["before Replicas", "after Replicas"])
def test_two_half_admitted_replicas_that_wait_for_their_other_halves(cluster, store, waits):
    """Each admitted shard is blocked in its replica's barrier, delaying the other's admission."""
    has_begun, half_admitted = Flags(2), Flags(2)
    options = {"heartbeat_timeout": 2, "join_timeout": 20}

    def run(replicas):
        for _ in replicas.steps(2):
            replicas.commit()
        return replicas.size

    def incumbent(shard):
        inner = mw.create_world("incumbent", shard, 2, store)
        world = join(store, 1, f"shard{shard}", **options)
        replicas = Replicas(world, replica=inner)
        next(steps := replicas.steps())
        has_begun.set(shard)
        until(lambda: world.waiting)
        half_admitted.barrier(shard)
        world.abort()
        replicas.commit()
        steps.close()
        return run(replicas)

    def newcomer(replica, shard):
        inner = mw.create_world(f"replica{replica}", shard, 2, store)
        if shard != replica:
            admitted.wait()
        world = join(store, None, f"shard{shard}", **options)
        admitted.set(replica)
        replicas = Replicas(world, replica=inner) if waits == "after Replicas" else None
        try:
            dist.barrier(inner.group)
            return run(replicas or Replicas(world, replica=inner))
        except (mw.EvictedError, mw.BrokenWorldError):
            return "evicted"

    admitted = Flags(2)
    members = cluster.start_ranks(incumbent, 2)
    has_begun.wait()  # Otherwise a shard that waits for its sibling may admit newcomers early.
    members += [cluster.start(newcomer, *divmod(rank, 2)) for rank in range(4)]
    expected = [3] * 6 if waits == "after Replicas" else [2, 2, "evicted", "evicted", 2, 2]
    assert results(members) == expected


def test_an_interrupted_mesh_leaves_no_regroup_behind(cluster, store):
    joined, finished = Flags(2), Flags()

    def is_regrouping():
        return any(each.name == "mw-regroup" for each in threading.enumerate())

    def interrupt(world):
        world.abort()
        until(is_regrouping)
        os.kill(os.getpid(), signal.SIGINT)

    def main(rank):
        inner, world = (mw.create_world(name, rank, 2, store) for name in ("inner", "dp"))
        joined.barrier(rank)
        if rank == 1:  # It stands for both a late shard and a member that is late to regroup.
            return finished.wait()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        replicas = Replicas(world, replica=inner)
        wait_for_shards = replicas._quorum.wait_for_shards
        interrupter = threading.Thread(target=interrupt, args=(world,))
        replicas._quorum.wait_for_shards = lambda: (interrupter.start(), wait_for_shards())
        with pytest.raises(KeyboardInterrupt):
            replicas.mesh("cpu", (2, 2), ("replicate", "shard"))
        until(lambda: not is_regrouping())
        assert world not in mw.worlds()
        return finished.set()

    cluster.run_ranks(main, 2)


def test_a_blocked_callback_does_not_keep_half_a_replica_in_the_run(cluster, store):
    finished = Flags(2)

    def main(rank):
        replica, shard = divmod(rank, 2)
        inner = mw.create_world(f"replica{replica}", shard, 2, store)
        inner.on_broken(lambda _: finished.wait())
        replicas = Replicas(join(store, 2, f"shard{shard}"), replica=inner)

        def run():
            for step in replicas.steps(3):
                if (rank, step) == (3, 1):
                    die()
                dist.barrier(inner.group)
                replicas.commit()

        if replica == 0:
            run()
            finished.set(shard)
        else:
            with pytest.raises(mw.BrokenWorldError):
                run()
            finished.wait()
        return replicas.step

    assert results(cluster.start_ranks(main, 4)[:3]) == [3, 3, 1]


def test_a_shard_in_a_regroup_learns_that_the_rest_of_its_replica_has_died(cluster, store):
    began, regrouping, finished = Flags(2), Flags(2), Flags()

    def main(rank):
        replica, shard = divmod(rank, 2)
        inner = mw.create_world(f"replica{replica}", shard, 2, store)
        world = join(store, 2, f"shard{shard}")
        replicas = Replicas(world, replica=inner)
        if replica == 0:
            for _ in replicas.steps(2):
                began.set(shard)
                finished.wait()  # The other replica's regroup waits for this one.
                replicas.commit()
            return replicas.step

        def announced_regroup(*arguments):
            regrouping.set(shard)
            return mw.World.regroup(world, *arguments)

        def run():
            for _ in replicas.steps(2):
                began.wait()
                world.regroup = announced_regroup
                world.abort()
                replicas.commit()

        with pytest.raises(mw.BrokenWorldError) as caught:
            run()
        return caught.value.world, caught.value.ranks

    members = cluster.start_ranks(main, 4)
    regrouping.wait()
    members.pop(2).kill()
    assert members.pop().result() == ("replica1", (0,))
    finished.set()
    assert results(members) == [2, 2]


def test_a_shard_that_leaves_its_world_drops_only_its_own_replica(cluster, store):
    def train(world, replicas, leaves):
        for step in replicas.steps(3):
            if leaves and step == 1:
                world.destroy()
            replicas.commit()
        return replicas.step, replicas.size

    def main(rank):
        if rank < 4:
            return train(*replicas_of(store, rank, 3), leaves=False)
        with pytest.raises((mw.BrokenWorldError, mw.RegroupError)):
            train(*replicas_of(store, rank, 3), leaves=rank == 5)
        return None

    assert cluster.run_ranks(main, 6) == [(3, 2)] * 4 + [None] * 2


def test_a_replica_that_leaves_its_world_in_a_step_gets_an_error(cluster):
    def main(world):
        replicas = Replicas(world)
        next(steps := replicas.steps())
        world.destroy()
        with pytest.raises(mw.BrokenWorldError, match="this member has left it"):
            replicas.commit()
        steps.close()

    cluster.run_world(main, 1)
