"""Replicas that wait as spares, with one process or several."""

import contextlib
import itertools
import os
import socket

import pytest
import torch.distributed as dist

import multiworld as mw
from multiworld import _notices
from multiworld._core.spares import spare_order
from multiworld.training import _spares

from harness import Flags, die, free_address, results, until
from regrouping import spare_labels, status_of
from training.runs import (
    Net,
    StepBarrier,
    assert_fault_free,
    ddp_replicas,
    join,
    snapshot,
    solo_world,
    train,
)
from training.test_hsdp import sharded

# A regroup waits a twentieth of this timeout for a spare, which a stalled test host needs.
PATIENT = {"heartbeat_timeout": 200}


@pytest.mark.parametrize("keep_ranks", [False, True])
def test_a_failures_regroup_admits_a_spare_which_is_healed(cluster, store, keep_ranks):
    formed, has_spare, barrier = Flags(), Flags(), StepBarrier(2, 2)
    options = {"max_size": 2, "keep_ranks": keep_ranks, **PATIENT}

    def founder():
        world = join(store, 2, **options)
        formed.set()
        has_spare.wait()
        replicas, model = ddp_replicas(world)
        rank = world.rank
        at = barrier.at(rank, lambda *here: (rank, *here) == (0, "forward", 2) and die())
        attempts = train(replicas, model, 4, at)
        assert attempts == [(0, 2, True), (1, 2, True), (2, 2, False), (2, 2, True), (3, 2, True)]
        assert (world.epoch, world.rank) == (1, int(keep_ranks))
        return snapshot(replicas.state)

    def spare():
        replicas, model = ddp_replicas(join(store, 2, **options), Net(seed=4))
        assert train(replicas, model, 4) == [(2, 2, True), (3, 2, True)]
        return snapshot(replicas.state)

    founders = [cluster.start(founder) for _ in range(2)]
    formed.wait()
    late = cluster.start(spare)
    until(lambda: spare_labels(store, "dp"))
    has_spare.set()
    (survivor,) = (each for each in founders if each.status() >= 0)
    assert_fault_free(results([survivor, late]), 4)


def test_a_spare_whose_donors_die_first_does_not_start_the_run_again(cluster, store):
    formed, admitted = Flags(), Flags()

    def founder():
        world = join(store, 2, max_size=2, **PATIENT)
        formed.set()
        until(lambda: spare_labels(store, "dp") or world.error)
        if world.rank == 1:
            die()
        until(lambda: world.error)
        world.regroup()
        admitted.wait()
        die()

    def spare():
        replicas, model = ddp_replicas(join(store, 2, **PATIENT))
        admitted.set()
        with pytest.raises(mw.RegroupError, match="every replica that held the state"):
            train(replicas, model, 4)

    for _ in range(2):
        cluster.start(founder)
    formed.wait()
    cluster.start(spare).result()


def test_a_spare_that_has_trained_can_start_a_second_run_alone(cluster, store):
    formed = Flags()

    def founder():
        world = join(store, 2, max_size=2, **PATIENT)
        formed.set()
        if world.rank == 1:
            until(lambda: spare_labels(store, "dp"))
            die()
        until(lambda: world.error)
        train(*ddp_replicas(world), 1)

    def spare():
        world = join(store, **PATIENT)
        train(*ddp_replicas(world), 1)
        until(lambda: world.departed)
        replicas, model = ddp_replicas(world)
        train(replicas, model, 2)
        return snapshot(replicas.state)

    for _ in range(2):
        cluster.start(founder)
    formed.wait()
    assert_fault_free([cluster.start(spare).result()], 2)


def test_a_replica_that_became_complete_during_the_last_check_stays(cluster, monkeypatch):
    def main():
        watch, checks = _spares.AdmissionWatch(world := solo_world()), itertools.count()

        def must_give_way(*_):
            if next(checks) == 1:
                watch.stop()
            return True

        monkeypatch.setattr(_spares, "must_give_way", must_give_way)
        monkeypatch.setattr(_spares, "_CHECK_PERIOD", 0)
        watch._run(dist.HashStore(), None)
        watch.raise_if_evicted()
        dist.barrier(world.group)
        return next(checks)

    assert cluster.start(main).result() == 2


class Hsdp:
    """Two replicas of two shards, of which one dies in step 1, and two spare replicas."""

    def __init__(self, cluster, store, backend):
        self._cluster, self._store, self._backend = cluster, store, backend
        self.may_die, self.may_join = Flags(), Flags(4)
        self.survivor = self._start(self._founder, "survivor")
        self._start(self._founder, "victim")
        until(lambda: all(status_of(store, f"shard{i}")["state"] == "formed" for i in range(2)))
        # The processes compare their places, so that "early" is the one that the worlds prefer.
        self._orders = cluster.start_store()
        self.spares = [self._start(self._spare, index) for index in range(2)]

    def _start(self, function, role):
        address = free_address()

        def main(shard):
            os.environ["MULTIWORLD_HEARTBEAT_TIMEOUT"] = "200"
            dist.init_process_group(self._backend, f"tcp://{address}", rank=shard, world_size=2)
            return function(shard, role)

        return self._cluster.start_ranks(main, 2)

    def _join(self, shard, label):
        return join(self._store, 2, f"shard{shard}", max_size=2, label=label)

    def _founder(self, shard, role):
        replicas, model, _ = sharded(self._join(shard, role))

        def at(*here):
            if (role, *here) == ("victim", "forward", 1):
                self.may_die.wait()
                die()

        assert train(replicas, model, 3, at)[-2:] == [(1, 2, True), (2, 2, True)]
        return snapshot(replicas.state)

    def _spare(self, shard, index):
        orders = mw.connect_store(self._orders)
        orders.set(str(index), str(spare_order()))
        until(lambda: orders.check(["0", "1"]))
        is_late = int(orders.get(str(index))) > int(orders.get(str(1 - index)))
        self.may_join.wait(2 * is_late + shard)
        try:
            world = self._join(shard, "late" if is_late else "early")
            replicas, model, _ = sharded(world, Net(seed=4))
            train(replicas, model, 3)
        except (mw.JoinError, mw.BrokenWorldError, mw.RegroupError) as error:
            return str(error)
        assert not is_late
        return snapshot(replicas.state)

    def let_join(self, label, shard):
        self.may_join.set(2 * (label == "late") + shard)
        until(lambda: label in spare_labels(self._store, f"shard{shard}"))

    def finish(self):
        """Checks that the early replica has trained, and returns the errors of the late one."""
        early, late = sorted(map(results, self.spares), key=lambda each: isinstance(each[0], str))
        assert_fault_free(results(self.survivor) + early, 3)
        return late


def test_all_worlds_admit_the_same_replica_whatever_order_its_shards_came_in(cluster, store):
    run = Hsdp(cluster, store, "multiworld")
    for label, shard in ("early", 0), ("late", 0), ("late", 1), ("early", 1):
        run.let_join(label, shard)
    run.may_die.set()
    assert all("ended while this process waited as a spare" in each for each in run.finish())


@pytest.mark.parametrize("backend", ["multiworld", "gloo"])
def test_of_two_half_admitted_replicas_the_later_gives_way(cluster, store, backend, monkeypatch):
    launcher, sender = socket.socketpair(type=socket.SOCK_SEQPACKET)
    monkeypatch.setenv(_notices.VARIABLE, f"{sender.fileno()}:{os.fstat(sender.fileno()).st_ino}")
    run = Hsdp(cluster, store, backend)
    for label, shard in ("early", 0), ("late", 0), ("late", 1):
        run.let_join(label, shard)
    run.may_die.set()
    until(lambda: "late" in [each["label"] for each in status_of(store, "shard1")["members"]])
    run.may_join.set(1)
    still_a_spare, gave_way = run.finish()
    assert "ended while this process waited as a spare" in still_a_spare
    assert "gives way to another" in gave_way
    # A launcher would otherwise count the exception as the script's error, and give up its slot.
    notices = []
    with launcher, sender, contextlib.suppress(BlockingIOError):
        while True:
            notices.append(launcher.recv(4096, socket.MSG_DONTWAIT).decode().split("\n"))
    (evicted,) = [each[1] for each in notices if each[0] == "evicted"]
    assert ["joining", evicted, "shard1"] in notices
