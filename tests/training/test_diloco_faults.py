"""DiLoCo with deaths, newcomers, hangs, preemption, checkpoints and replicas that differ."""

import dataclasses
import json
import math
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import multiworld as mw
from multiworld.training import Checkpoints, Replicas

from clients.settings import forked
from harness import Flags, die, freeze, results, until
from regrouping import spare_labels
from training.diloco import OVERLAPPING, PLAIN, STREAMING, Method, Reference, weights
from training.runs import Net, join, raises_if, solo_world, train
from training.unattended import LONG, logged, shorten_step_timeout, survivors

STORED = Path(__file__).parent / "stored" / "diloco-format-1"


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


def run_alone(folder, method, steps, stop=None, every=100):
    """Trains one replica, which is drained in step `stop`. Returns its first step and weights."""
    checkpoints = Checkpoints(folder, every=every, keep=None)
    world, options = solo_world(), {"checkpoints": checkpoints, "drain_on": signal.SIGTERM}
    replicas, model = method.start(world, **options)

    def at(*here):
        replicas._upkeep.end_loop()  # A save that is under way would put off the next.
        if here == ("start", stop):
            signal.raise_signal(signal.SIGTERM)

    return [step for step, *_ in train(replicas, model, steps, at)][:1], weights(model)


@pytest.mark.parametrize(
    ("method", "saved"), [(PLAIN, [4, 8, 12]), (STREAMING, [5, 7, 9, 12])], ids=repr
)
def test_checkpoints_follow_rounds_and_hold_the_outer_state(cluster, tmp_path, method, saved):
    cluster.start(run_alone, tmp_path, method, 12, 6, 3).result()
    first, final = cluster.start(run_alone, tmp_path, method, 12, None, 3).result()
    assert first == [saved[1]]
    assert sorted(int(each.name[5:]) for each in tmp_path.glob("step-*")) == saved
    Reference(method, 1, 12).check([final])
    assert cluster.start(run_alone, tmp_path, method, 12).result() == ([], final)


def test_a_resumed_run_passes_over_the_loops_that_have_ended(cluster, tmp_path):
    def main(stop):
        options = {"checkpoints": Checkpoints(tmp_path), "drain_on": signal.SIGTERM}
        replicas, model = STREAMING.start(solo_world(), **options)

        def at(*here):
            if here == ("start", stop):
                signal.raise_signal(signal.SIGTERM)

        for total in 3, 10:
            train(replicas, model, total, at)
        return replicas.step, weights(model)

    assert cluster.start(main, 6).result()[0] == 7
    Reference(STREAMING, 1, 10, loop_ends=(3,)).check([cluster.start(main, None).result()[1]])


def test_the_last_round_replaces_a_checkpoint_of_its_step(cluster, tmp_path):
    method = Method(fragments=2)

    def main(world):
        replicas, model = method.start(world, checkpoints=Checkpoints(tmp_path, every=4, keep=1))
        with logged() as warnings:
            train(replicas, model, None, is_over=lambda step: step == 4)
            train(replicas, model, 4)
        assert not [each for each in warnings if "was there before" in each]
        return weights(model)

    finals = cluster.run_world(main, 2)
    assert [each.name for each in tmp_path.iterdir()] == ["step-00000004"]
    assert cluster.start(run_alone, tmp_path, method, 4).result() == ([], finals[0])


def test_an_fsdp2_replica_is_drained_and_resumes(cluster, store, tmp_path):
    def main(rank, store, stop):
        options = {"checkpoints": Checkpoints(tmp_path), "drain_on": signal.SIGTERM}
        _, replicas, model = STREAMING.start_sharded(store, rank, 1, **options)

        def at(*here):
            if (rank, *here) == (1, "start", stop):
                signal.raise_signal(signal.SIGTERM)

        return train(replicas, model, 10, at)[0][0], weights(model)

    cluster.run_ranks(lambda rank: main(rank, store, 5), 2)
    other = cluster.start_store()
    firsts, finals = zip(*cluster.run_ranks(lambda rank: main(rank, other, None), 2), strict=True)
    assert firsts == (7, 7)
    Reference(STREAMING, 1, 10, shards=2).check(finals)


def test_a_round_that_was_under_way_in_a_checkpoint_is_made_up(cluster, tmp_path):
    def main(world, stop):
        options = {"checkpoints": Checkpoints(tmp_path), "drain_on": signal.SIGTERM}
        replicas = Replicas(world, **options)
        model = replicas.diloco(Net(), every=6, fragments=3, delay=5)
        for step in replicas.steps(20):
            assert replicas.commit()
            if step == 0:
                nn.init.zeros_(model.first.weight)
            if step == stop:
                signal.raise_signal(signal.SIGTERM)
        return (
            replicas.step,
            replicas._progress._outer.rounds,
            model.first.weight.abs().max().item(),
        )

    assert cluster.run_world(lambda world: main(world, 1)[:2], 2) == [(11, 1)] * 2
    assert (
        cluster.run_world(lambda world: main(world, None), 3)
        == [(20, 6, pytest.approx(0, abs=1e-12))] * 3
    )


def test_the_stored_checkpoint_still_resumes(cluster, tmp_path):
    """`run_alone(folder, STREAMING, 12, 6)` wrote it on torch 2.13. Never regenerate it."""
    shutil.copytree(STORED, folder := tmp_path / "run")
    first, final = cluster.start(run_alone, folder, STREAMING, 12).result()
    assert first == [7]
    Reference(STREAMING, 1, 12).check([final])


@forked
def test_a_checkpoint_of_other_fragments_or_a_later_format_is_refused(tmp_path):
    shutil.copytree(STORED, folder := tmp_path / "run")
    with pytest.raises(ValueError, match="fragments is 1 here, but 2 there"):
        run_alone(folder, PLAIN, 12)
    mw.get_world("solo").destroy()
    manifest = next(folder.glob("*/multiworld-0.json"))
    text = json.dumps(json.loads(manifest.read_text()))
    manifest.write_text(text.replace('["format", 1]', '["format", 2]'))
    with pytest.raises(ValueError, match="DiLoCo's state has format 2"):
        run_alone(folder, STREAMING, 12)


def _other_rate(replicas, model):
    replicas._state.extras["<outer optimizer>"].param_groups[0]["lr"] /= 2


@pytest.mark.parametrize(
    ("method", "steps", "mistake", "message"),
    [
        (Method(every=5), 10, None, r"diloco\(\) is \(every=5.* here, but \(every=4"),
        (PLAIN, 6, None, "ends a round at step 6, but the others at step 8"),
        (PLAIN, 8, None, "at step 8 this replica averages other parameters"),
        (PLAIN, 10, _other_rate, "at step 8 the outer optimizer's learning rate differs"),
        (PLAIN, 10, lambda _, model: model.last.bias.data.fill_(math.nan), "are not finite"),
    ],
    ids=["every", "an earlier end", "an end at a round", "outer rate", "NaN"],
)
def test_a_replica_that_differs_leaves_alone(cluster, method, steps, mistake, message):
    def main(world):
        if world.rank != 0:
            replicas, model = PLAIN.start(world)
            train(replicas, model, 10)
            return weights(model)
        replicas, model = method.start(world)

        def at(*here):
            if mistake and here == ("start", 5):
                mistake(replicas, model)

        with pytest.raises(ValueError, match=message):
            train(replicas, model, steps, at)
        return None

    reference = Reference(PLAIN, 3, 10, deaths={0: 5})
    if method != PLAIN:
        reference = Reference(PLAIN, 2, 10)
    reference.check(cluster.run_world(main, 3)[1:])


@pytest.mark.parametrize("rates", [(0.3, 0.4), (0.4, 0.3)], ids=str)
def test_a_difference_in_one_shard_is_found_whatever_the_other_holds(cluster, store, rates):
    def main(rank):
        _, replicas, model = PLAIN.start_sharded(store, rank, 2)
        group = replicas._state.extras["<outer optimizer>"].param_groups[0]

        def at(*_):
            group["lr"] = rates[(replicas.rank, rank % 2) == (1, 1)]

        try:
            train(replicas, model, 4, at)
        except (ValueError, mw.BrokenWorldError) as error:
            return str(error)
        return None

    errors = list(filter(None, cluster.run_ranks(main, 4)))
    assert len(errors) == 2
    assert any("learning rate differs" in each for each in errors)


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


@pytest.mark.parametrize(("starts", "raises"), [([0, 0, 1], [0, 0, 1]), ([0, 1], [1, 1])], ids=str)
def test_replicas_that_read_other_data_raise(cluster, starts, raises):
    class Numbers(IterableDataset):
        def __init__(self, start):
            self._start = start

        def __iter__(self):
            return iter(range(self._start, self._start + 24))

    def main(world):
        replicas, loader = Replicas(world), DataLoader(Numbers(starts[world.rank]), batch_size=4)
        replicas.diloco(nn.Linear(1, 1), every=4)
        with raises_if(raises[world.rank], "shared out other batches than the others"):
            for _ in replicas.batches(loader, 1):
                replicas.commit()
        return replicas.step

    assert cluster.run_world(main, len(starts)) == [4 if each else 6 for each in raises]


def test_a_replica_that_rounds_differently_still_ends_with_the_same_bits(cluster):
    def main(world):
        replicas, model = PLAIN.start(world)
        if world.rank == 0:
            outer = replicas._state.extras["<outer optimizer>"]
            outer.register_step_post_hook(lambda *_: model.last.bias.data.add_(1e-13))
        with logged() as warnings:
            train(replicas, model, 6)
        assert ["copies theirs" in each for each in warnings] == [True] * (world.rank == 0)
        return weights(model)

    Reference(PLAIN, 3, 6).check(cluster.run_world(main, 3))
