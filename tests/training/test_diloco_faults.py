"""DiLoCo with deaths, newcomers, hangs and preemption."""

import dataclasses
import math
import random
import signal
import time

import pytest
import torch.distributed as dist
from torch import nn

import multiworld as mw
from multiworld.training import Replicas

from harness import Flags, die, freeze, results, until
from regrouping import spare_labels
from training.diloco import OVERLAPPING, PLAIN, STREAMING, Method, Reference, weights
from training.runs import Net, join, raises_if, train
from training.unattended import LONG, shorten_step_timeout, survivors


def when_all_reach(step, flags, index, action):
    """Returns an `at` that runs `action` once no replica can still be in the previous round."""

    def at(*here):
        if here == ("start", step):
            flags.barrier(index)
            action()

    return at


@pytest.mark.parametrize(
    ("method", "victim", "step", "fault"),
    [
        (PLAIN, 0, 5, die),
        (PLAIN, 2, 13, die),
        (PLAIN, 1, 4, freeze),
        (STREAMING, 1, 6, die),
        (OVERLAPPING, 2, 10, die),
    ],
    ids=lambda value: getattr(value, "__name__", repr(value)),
)
def test_a_death_loses_only_that_replicas_share_of_the_round(cluster, method, victim, step, fault):
    flags = Flags(3)

    def main(world):
        rank, (replicas, model) = world.rank, method.start(world)
        at = when_all_reach(step, flags, rank, lambda: rank == victim and fault())
        attempts = train(replicas, model, 14, at)
        assert [(each, ok) for each, _, ok in attempts] == [(each, True) for each in range(14)]
        assert (replicas.size, replicas.stats()["drops"], replicas.stats()["heals"]) == (2, 0, 0)
        return weights(model)

    members = cluster.start_world(main, 3, **({"heartbeat_timeout": 3} if fault is freeze else {}))
    del members[victim]
    Reference(method, 3, 14, deaths={victim: step}).check(results(members))


def test_the_steps_after_a_death_wait_for_nobody_and_a_slow_survivor_is_awaited(cluster):
    flags, arrived = Flags(3), Flags()

    def main(world):
        rank, (replicas, model) = world.rank, PLAIN.start(world)
        # A regroup would evict a replica that is later than this.
        world._state.settings = dataclasses.replace(world._settings, join_timeout=0.05)

        def at(*here):
            if here == ("start", 1):
                flags.barrier(rank)
                die() if rank == 2 else until(lambda: world.error)
                if rank == 1:
                    arrived.wait()
                    time.sleep(0.3)
            if (rank, *here) == (0, "commit", 3):
                arrived.set()

        assert [size for _, size, _ in train(replicas, model, 6, at)] == [3, 3, 3, 3, 2, 2]
        return weights(model)

    Reference(PLAIN, 3, 6, deaths={2: 1}).check(survivors(cluster.start_world(main, 3)))


@pytest.mark.parametrize(
    ("method", "step"), [(PLAIN, 8), (STREAMING, 7), (OVERLAPPING, 13)], ids=repr
)
def test_a_newcomer_gets_the_outer_state_at_the_end_of_a_round(cluster, store, method, step):
    wanted = Flags()

    def founder(_):
        world = join(store, 2)
        replicas, model = method.start(world)

        def at(*here):
            if here == ("start", step - 1):
                wanted.set()
                until(lambda: world.waiting)

        train(replicas, model, 22, at)
        assert replicas.stats()["heals"] == 1
        return weights(model)

    def newcomer():
        wanted.wait()
        replicas, model = method.start(join(store), Net(seed=9))
        assert train(replicas, model, 22)[0] == (step, 3, True)
        return weights(model)

    members = [*cluster.start_ranks(founder, 2), cluster.start(newcomer)]
    Reference(method, 2, 22, joins={2: step}).check(results(members))


@pytest.mark.parametrize(("method", "step"), [(PLAIN, 8), (STREAMING, 9)], ids=repr)
def test_a_newcomer_passes_over_the_loops_that_have_ended(cluster, store, method, step):
    wanted = Flags()

    def main(index):
        if index == 2:
            wanted.wait()
        world = join(store, None if index == 2 else 2)
        replicas, model = method.start(world)

        def at(*here):
            if here == ("start", step - 1):
                wanted.set()
                until(lambda: world.waiting)

        for total in 3, 6, 14:
            train(replicas, model, total, at)
        return weights(model)

    reference = Reference(method, 2, 14, joins={2: step}, loop_ends=(3, 6))
    reference.check(cluster.run_ranks(main, 3))


def test_a_spare_takes_no_part_in_the_round_that_a_death_has_interrupted(cluster, store):
    flags, founded = Flags(3), Flags(3)

    def main(index):
        if index == 3:
            founded.wait()
        world = join(store, 3, max_size=3)
        rank, (replicas, model) = world.rank, PLAIN.start(world)
        if index == 3:
            assert train(replicas, model, 10)[0] == (8, 3, True)
        else:
            founded.set(index)
            until(lambda: spare_labels(store, "dp"))
            train(replicas, model, 10, when_all_reach(5, flags, rank, lambda: rank == 2 and die()))
        return weights(model)

    reference = Reference(PLAIN, 3, 10, deaths={2: 5}, joins={3: 8})
    reference.check(survivors(cluster.start_ranks(main, 4)))


def test_an_fsdp2_replica_dies_and_another_joins(cluster, store):
    flags, wanted = Flags(4), Flags()

    def main(rank):
        if rank >= 4:
            wanted.wait()
        world, replicas, model = STREAMING.start_sharded(store, rank, None if rank >= 4 else 2)

        def at(*here):
            if here == ("start", 5):
                flags.barrier(rank)
                if (replicas.rank, rank % 2) == (1, 0):
                    die()
            if here == ("start", 8):
                wanted.set()
                until(lambda: world.waiting)

        try:
            train(replicas, model, 12, at)
        except mw.BrokenWorldError:
            return None
        return weights(model)

    finals = list(filter(None, survivors(cluster.start_ranks(main, 6))))
    assert len(finals) == 4
    Reference(STREAMING, 2, 12, deaths={1: 5}, joins={2: 9}, shards=2).check(finals)


@pytest.mark.parametrize(("call", "step"), [("vote", 4), ("barrier", 0)])
def test_a_replica_that_alone_sees_a_failure_catches_up(cluster, monkeypatch, call, step):
    went_on = Flags()

    def main(world):
        rank, (replicas, model) = world.rank, PLAIN.start(world)
        owner = replicas._quorum if call == "vote" else dist
        original = getattr(owner, call)

        def fails_once_the_other_has_gone_on(*arguments):
            monkeypatch.undo()
            original(*arguments)
            went_on.wait()
            replicas._quorum.abort("injected")

        if rank == 1:
            monkeypatch.setattr(owner, call, fails_once_the_other_has_gone_on)
        attempts = train(replicas, model, 10, lambda *at: at == ("start", step) and went_on.set())
        assert attempts == [(each, 2, True) for each in range(10)]
        assert (world.epoch, replicas.stats()["heals"]) == (1, 0)
        return weights(model)

    Reference(PLAIN, 2, 10).check(cluster.run_world(main, 2))


@pytest.mark.parametrize(
    ("method", "shards", "tolerance"),
    [(Method(every=2), 1, 1e-9), (OVERLAPPING, 1, 1e-9), (STREAMING, 2, 1e-9)],
    ids=repr,
)
def test_failures_of_any_call_on_any_process_change_no_result(
    cluster, store, method, shards, tolerance
):
    size, steps = 4 // shards, 24

    def main(rank):
        if shards == 1:
            replicas, model = method.start(world := join(store, size))
        else:
            world, replicas, model = method.start_sharded(store, rank, size)
        rng, succeeds = random.Random(rank), replicas._quorum._succeeds

        def unreliable(action):
            # After the last step, replicas that have ended cannot help one that fails.
            draw = 1 if replicas._progress.is_finished else rng.random()
            if draw < 0.015:
                world.abort("injected before the call")
            succeeded = succeeds(action)
            if succeeded and 0.015 <= draw < 0.06:
                time.sleep(0.01)  # The others will most likely have succeeded by then.
                world.abort("injected after the call")
                return False
            return succeeded

        replicas._quorum._succeeds = unreliable
        assert train(replicas, model, steps) == [(step, size, True) for step in range(steps)]
        assert world.epoch > 0
        return weights(model)

    Reference(method, size, steps, shards=shards).check(cluster.run_ranks(main, 4), tolerance)


def test_a_step_whose_own_collective_fails_is_skipped(cluster):
    flags = Flags(2)

    def main(world):
        (replicas, _), failed = PLAIN.start(world), []
        for step in replicas.steps(6):
            if step == 2:
                flags.barrier(world.rank)
                world.abort()
            try:
                if step >= 2:
                    world.synchronize()
            except mw.BrokenWorldError:
                failed.append(step)
                continue
            assert replicas.commit()
        return failed, replicas.stats()["skips"]

    assert cluster.run_world(main, 2) == [([2, 3], 2)] * 2


@pytest.mark.parametrize(("method", "step"), [(PLAIN, 5), (Method(delay=2, bits=8), 4)], ids=repr)
def test_a_replica_that_hangs_is_dropped(cluster, method, step):
    flags, finished = Flags(3), Flags(2)

    def main(world):
        rank, (replicas, model) = world.rank, method.start(world, step_timeout=LONG)

        def hang():
            if rank == 2:
                shorten_step_timeout(world)
                finished.wait()

        with raises_if(rank == 2, "", mw.EvictedError):
            train(replicas, model, 10, when_all_reach(step, flags, rank, hang))
            finished.set(rank)
        return weights(model)

    reference = Reference(method, 3, 10, deaths={2: step})
    reference.check(cluster.run_world(main, 3)[:2], 3e-3 if method.bits else 1e-9)


def test_a_replica_that_hangs_after_a_death_is_dropped_from_the_regroup(cluster):
    flags, finished = Flags(4), Flags(2)

    def main(world):
        rank, (replicas, model) = world.rank, PLAIN.start(world, step_timeout=LONG)

        def fail():
            die() if rank == 3 else until(lambda: world.error)
            if rank == 2:
                shorten_step_timeout(world)
                finished.wait()

        with raises_if(rank == 2, "", mw.EvictedError):
            train(replicas, model, 10, when_all_reach(5, flags, rank, fail))
            finished.set(rank)
        return weights(model)

    Reference(PLAIN, 4, 10, deaths={2: 5, 3: 5}).check(survivors(cluster.start_world(main, 4))[:2])


def test_step_timeout_applies_to_each_step_and_not_to_the_round(cluster):
    timeout, steps = 3, 70

    def main(world):
        replicas = Replicas(world, step_timeout=LONG)
        replicas.diloco(nn.Linear(1, 1), every=steps)
        for step in replicas.steps(steps):
            if world.rank == 1:
                if step == 0:
                    world._core.watch_stalls(timeout, math.inf)
                time.sleep(1.3 * timeout / steps)
            replicas.commit()
        return world.epoch

    assert cluster.run_world(main, 2) == [0, 0]


def test_a_drained_replica_leaves_once_the_round_has_its_steps(cluster):
    def main(world):
        rank, (replicas, model) = world.rank, PLAIN.start(world, drain_on=signal.SIGTERM)

        def at(*here):
            if (rank, *here) == (1, "start", 5):
                signal.raise_signal(signal.SIGTERM)

        train(replicas, model, 10, at)
        assert (replicas.step, replicas.stats()["drained"]) == (
            (8, True) if rank == 1 else (10, False)
        )
        return weights(model)

    Reference(PLAIN, 3, 10, drains={1: 8}).check(cluster.run_world(main, 3)[::2])


def test_a_replica_whose_outer_step_raises_leaves_at_once(cluster):
    finished = Flags()

    def fail(*_):
        raise MemoryError("injected")

    def main(world):
        rank, (replicas, model) = world.rank, PLAIN.start(world)
        if rank == 1:
            replicas._state.extras["<outer optimizer>"].register_step_pre_hook(fail)
        with raises_if(rank == 1, "injected", MemoryError):
            train(replicas, model, 10)
            finished.set()
        finished.wait()
        return replicas.step

    assert cluster.run_world(main, 2) == [10, 4]
