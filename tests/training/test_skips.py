"""`commit(ok=False)`, and steps that cost replicas."""

import math
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from multiworld.training import Checkpoints, Replicas, Sampler, _status
from multiworld.training._status import Status, SyncState

from clients.settings import forked
from harness import Flags, die, results, until
from training.runs import BATCH, apply, batch, join, loss_of, snapshot, solo_world, train
from training.unattended import after_steps, ddp, hsdp, logged, survivors


def assert_trained_on(snapshots, steps):
    assert all(each == snapshots[0] for each in snapshots)
    assert snapshots[0] == pytest.approx(after_steps(steps), rel=1e-7, abs=1e-10)


def train_on_finite_losses(replicas, model, steps, bad, skips_backward=False, at=lambda step: None):
    """The last sample of each `bad` step is NaN. Returns the steps that were attempted."""
    attempted = []
    for step in replicas.steps(steps):
        attempted.append(step)
        x = batch(step)
        x[-1] *= math.nan if step in bad else 1
        replicas.state["optimizer"].zero_grad()
        loss = loss_of(model(x[replicas.share(BATCH)]))
        if loss.isfinite() or not skips_backward:
            loss.backward()
        at(step)
        if replicas.commit(ok=loss.isfinite()):
            apply(replicas.state)
        else:
            assert all(each.grad is None for each in model.parameters())
    return attempted


@pytest.mark.parametrize("skips_backward", [False, True])
def test_a_step_that_one_replica_rejects_is_skipped_by_all(cluster, skips_backward):
    def main(world):
        replicas, model = ddp(world)
        attempted = train_on_finite_losses(replicas, model, 6, {0, 2, 5}, skips_backward)
        # A missing backward breaks the world, which a replica may see before it begins that step.
        optional = {0, 2, 5} if skips_backward else set()
        assert attempted == [each for each in range(6) if each in attempted or each not in optional]
        stats = replicas.stats()
        assert (replicas.step, stats["steps"], stats["skips"], stats["heals"]) == (6, 3, 3, 0)
        assert replicas.size == 3
        assert skips_backward or world.epoch == 0
        return snapshot(replicas.state)

    assert_trained_on(cluster.run_world(main, 3), [1, 3, 4])


def test_the_log_shows_which_process_rejected_a_step(cluster):
    def main(world):
        with logged() as messages:
            train_on_finite_losses(*ddp(world), 2, {1})
        return [each for each in messages if each.startswith("skipped step 1")]

    (first,), (last,) = cluster.run_world(main, 2)
    assert first.endswith("because another process passed ok=False")
    assert last.endswith("because this process passed ok=False")


def test_one_shard_can_reject_a_step(cluster, store):
    def main(rank):
        _, replicas, model = hsdp(store, rank, 2)
        assert train_on_finite_losses(replicas, model, 3, {1}) == [0, 1, 2]
        return snapshot(replicas.state)

    assert_trained_on(cluster.run_ranks(main, 4), [0, 2])


@pytest.mark.parametrize("heard_by", [None, 0, 2])
def test_replicas_that_miss_the_rejection_skip_too(cluster, monkeypatch, heard_by):
    voted = Flags(3)

    def main(world):
        rank, all_reduce, (replicas, model) = world.rank, dist.all_reduce, ddp(world)

        def lose_the_result(tensor, *args, **kwargs):
            work = all_reduce(tensor, *args, **kwargs)
            if tensor.dtype == torch.int64 and replicas.step == 1:
                voted.barrier(rank)
                world.abort()
                if rank != heard_by:
                    raise world.error
            return work

        monkeypatch.setattr(dist, "all_reduce", lose_the_result)
        assert train_on_finite_losses(replicas, model, 3, {1}).count(1) == 1
        assert replicas.stats()["heals"] == 0
        return snapshot(replicas.state)

    assert_trained_on(cluster.run_world(main, 3), [0, 2])


def test_a_nan_is_not_applied_when_its_replica_dies_before_it_can_reject_it(cluster, monkeypatch):
    voting = Flags(2)

    def main(world):
        rank, all_reduce, (replicas, model) = world.rank, dist.all_reduce, ddp(world)

        def announce_the_vote(tensor, *args, **kwargs):
            if tensor.dtype == torch.int64 and replicas.step == 1:
                voting.set(rank)
            return all_reduce(tensor, *args, **kwargs)

        def at(step):
            if (rank, step) == (2, 1):
                voting.wait()
                die()

        monkeypatch.setattr(dist, "all_reduce", announce_the_vote)
        assert train_on_finite_losses(replicas, model, 3, {1}, at=at) == [0, 1, 1, 2]
        return snapshot(replicas.state)

    assert_trained_on(results(cluster.start_world(main, 3)[:2]), [0, 2])


@forked
def test_a_skip_rolls_back_buffers_and_moves_on_to_the_next_batch():
    replicas = Replicas(solo_world(), {"norm": (norm := nn.BatchNorm1d(1, affine=False))})
    data = torch.tensor([0, 0, math.nan, 0, 10, 10]).reshape(6, 1)
    answers = []
    for x in replicas.batches(DataLoader(data, batch_sampler=Sampler(6, 2, shuffle=False)), 1):
        for wrong in None, x.sum(), torch.ones(2, dtype=torch.bool):
            with pytest.raises(TypeError, match="ok must be a bool"):
                replicas.commit(wrong)
        answers.append(replicas.commit(ok=norm(x).isfinite().all()))
    assert answers == [True, False, True]
    assert norm.running_mean.tolist() == [1.0]


def test_the_rules_for_skips_never_split_the_replicas():
    ready, waiting = (Status(SyncState.CURRENT, 5, is_ready, 0) for is_ready in (1, 0))
    ahead = waiting._replace(step=6, skipped=1)
    assert not _status.should_commit(ready, [ready, ahead])
    assert not _status.should_commit(ready, [ready, ready._replace(not_finite=1)])
    assert _status.select_skipped_step([waiting, ahead._replace(rejects=1)]) == 5
    assert _status.select_skipped_step([ahead, ahead]) is None
    assert _status.select_skipped_step([waiting, waiting._replace(rejects=1)]) == 5
    assert _status.select_skipped_step([waiting, Status(SyncState.NEW, 5, 0, 0, rejects=1)]) is None


def die_of_a_bad_sample(replicas, fatal_step=2):
    """Returns an `at` for `train` that kills the replica that gets the batch's last sample."""

    def at(*here):
        if here == ("forward", fatal_step) and replicas.rank == replicas.size - 1:
            die()

    return at


def test_a_step_is_skipped_once_it_has_cost_enough_replicas(cluster, store):
    def main(_):
        replicas, model = ddp(join(store, 4), skip_after=2)
        with logged() as messages:
            train(replicas, model, 4, die_of_a_bad_sample(replicas))
        assert "skipped step 2 of world 'dp', which has cost 2 replicas" in messages
        assert (replicas.size, replicas.stats()["skips"]) == (2, 1)
        return snapshot(replicas.state)

    assert_trained_on(survivors(cluster.start_ranks(main, 4)), [0, 1, 3])


def test_deaths_in_different_steps_do_not_add_up(cluster):
    def main(world):
        rank, (replicas, model) = world.rank, ddp(world, skip_after=2)
        train(replicas, model, 4, lambda *here: rank and here == ("forward", rank) and die())
        return snapshot(replicas.state)

    assert_trained_on(survivors(cluster.start_world(main, 3, min_size=1)), range(4))


def test_a_replica_of_several_shards_counts_once(cluster, store):
    def main(rank):
        _, replicas, model = hsdp(store, rank, 3, skip_after=2)
        attempts = train(replicas, model, 3, die_of_a_bad_sample(replicas, 1))
        assert attempts == [(0, 3, True), (1, 3, False), (1, 2, False), (2, 1, True)]
        return snapshot(replicas.state)

    members = cluster.start_ranks(main, 6)
    until(lambda: all(each.process.exitcode is not None for each in members))
    assert_trained_on(results([each for each in members if each.status() == 0]), [0, 2])
    assert [each.status() for each in members].count(0) == 2


def test_the_count_reaches_a_newcomer_that_outlives_all_who_saw_it(cluster, store):
    wanted, has_begun = Flags(), Flags()

    def founder(rank):
        replicas, model = ddp(world := join(store, 2), skip_after=2)

        def at(*here):
            if here == ("forward", 2):
                wanted.set()
                if world.epoch == 0:
                    until(lambda: world.waiting)
                else:
                    has_begun.wait()  # Or the newcomer might make no failed attempt.
                if rank == 1 or world.epoch > 0:
                    die()

        train(replicas, model, 4, at)

    def newcomer():
        wanted.wait()
        replicas, model = ddp(join(store), seed=1, skip_after=2)
        attempts = train(replicas, model, 4, lambda *_: has_begun.set())
        assert attempts == [(2, 2, False), (3, 1, True)]
        return snapshot(replicas.state)

    cluster.start_ranks(founder, 2)
    assert_trained_on([cluster.start(newcomer).result()], [0, 1, 3])


def test_a_step_that_has_cost_two_replicas_is_named_and_saved_first(cluster, store, tmp_path):
    def main(_):
        replicas, model = ddp(join(store, 3), checkpoints=Checkpoints(tmp_path))
        with logged() as messages:

            def at(*here):
                if (replicas.size, *here) == (1, "forward", 2):
                    assert any("step 2 of world 'dp' has cost 2 replicas" in m for m in messages)
                    assert (tmp_path / "step-00000002").exists()
                die_of_a_bad_sample(replicas)(*here)

            train(replicas, model, 4, at)

    def resume():
        replicas, model = ddp(solo_world(), 1, checkpoints=Checkpoints(tmp_path), skip_after=3)
        assert train(replicas, model, 4) == [(3, 1, True)]
        return snapshot(replicas.state)

    assert [each.status() for each in cluster.start_ranks(main, 3)] == [-signal.SIGKILL] * 3
    assert_trained_on([cluster.start(resume).result()], [0, 1, 3])


def test_the_count_survives_a_restart_from_an_earlier_step(cluster, store, tmp_path):
    def main(name):
        world = join(store, 2, name)
        replicas, model = ddp(world, checkpoints=Checkpoints(tmp_path), skip_after=2)
        attempts = train(replicas, model, 4, die_of_a_bad_sample(replicas))
        assert attempts == [(0, 2, True), (1, 2, True), (3, 2, True)]
        return snapshot(replicas.state)

    assert survivors([cluster.start(main, "first") for _ in range(2)]) == []
    assert_trained_on(results([cluster.start(main, "second") for _ in range(2)]), [0, 1, 3])
    assert [each.name for each in tmp_path.iterdir()] == ["step-00000004"]
