"""With DDP, a step commits on every surviving replica or on none."""

import contextlib
import os
import random
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import multiworld as mw
from multiworld.training import Replicas, _status
from multiworld.training._status import Status, SyncState

from harness import Flags, die, freeze, results, until
from training.runs import (
    BATCH,
    CommitLog,
    Net,
    StepBarrier,
    StopStep,
    apply,
    assert_fault_free,
    batch,
    ddp_replicas,
    in_backward,
    in_subprocess,
    join,
    kill_or_freeze,
    loss_of,
    snapshot,
    train,
    training_state,
)


def test_replicas_start_from_the_first_ones_weights_and_match_one_process(cluster):
    def main(world):
        replicas, ddp = ddp_replicas(world, Net(seed=world.rank))
        assert isinstance(ddp, DistributedDataParallel)
        assert ddp.process_group is world.group
        assert train(replicas, ddp, 4) == [(step, 3, True) for step in range(4)]
        assert train(replicas, ddp, 6) == [(4, 3, True), (5, 3, True)]
        assert (replicas.step, world.epoch) == (6, 0)
        return snapshot(replicas.state)

    assert_fault_free(cluster.run_world(main, 3), 6)


def test_buckets_are_under_way_before_backward_ends(cluster):
    def main(world):
        replicas, ddp = ddp_replicas(world)
        events = []
        in_backward(ddp.module, lambda: events.append("first layer"))

        def hook(group, bucket):
            events.append("bucket")
            return allreduce_hook(group, bucket)

        ddp.register_comm_hook(world.group, hook)
        train(replicas, ddp, 2, lambda point, step: point == "start" and events.clear())
        assert events[0] == events[-1] == "bucket"
        return snapshot(replicas.state)

    assert_fault_free(cluster.run_world(main, 2), 2)


@pytest.mark.parametrize("fatal_step", [0, 1, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"find_unused_parameters": True}, {"static_graph": True, "gradient_as_bucket_view": True}],
    ids=["plain", "unused", "static"],
)
def test_a_death_in_backward_drops_the_step_and_the_next_has_the_right_divisor(
    cluster, options, fatal_step
):
    barrier = StepBarrier(fatal_step, 3)

    def main(world):
        replicas, ddp = ddp_replicas(world, Net(spare=bool(options)), **options)
        if world.rank == 1:
            in_backward(ddp.module, lambda: die() if replicas.step == fatal_step else None)
        attempts = train(replicas, ddp, 6, barrier.at(world.rank))
        assert attempts[fatal_step:][:2] == [(fatal_step, 3, False), (fatal_step, 2, True)]
        assert len(attempts) == 7
        return snapshot(replicas.state)

    first, _, last = cluster.start_world(main, 3)
    assert_fault_free(results([first, last]), 6, spare=bool(options))


@pytest.mark.parametrize(
    ("point", "fatal_step", "end"),
    [
        ("start", 1, die),  # The others are rebuilding their buckets.
        ("forward", 2, die),
        ("backward", 2, die),
        ("commit", 2, die),
        ("backward", 3, die),
        ("commit", 3, die),
        ("forward", 2, freeze),
        ("backward", 2, freeze),
    ],
)
def test_survivors_give_the_same_answers_wherever_the_first_replica_ends(
    cluster, point, fatal_step, end
):
    done = Flags(3)

    def main(world):
        rank = world.rank
        replicas, ddp = ddp_replicas(world)
        attempts = train(
            replicas, ddp, 4, lambda *here: rank == 0 and here == (point, fatal_step) and end()
        )
        assert len(attempts) <= 5
        done.set(rank)
        done.wait(1, 2)  # Each survivor must finish while the other is still alive.
        return [step for step, _, committed in attempts if committed], snapshot(replicas.state)

    members = cluster.start_world(main, 3, heartbeat_timeout=1)
    steps, snapshots = zip(*results(members[1:]), strict=True)
    assert steps == ([0, 1, 2, 3],) * 2
    assert_fault_free(snapshots, 4)


@pytest.mark.parametrize("steps", [3, 5], ids=["last step", "earlier step"])
@pytest.mark.parametrize("committer", ["survives", "dies"])
def test_replicas_whose_vote_failed_commit_if_another_did(cluster, monkeypatch, committer, steps):
    def main(world):
        rank, all_reduce = world.rank, dist.all_reduce
        replicas, ddp = ddp_replicas(world)

        def lose_the_result(tensor, *args, **kwargs):
            work = all_reduce(tensor, *args, **kwargs)
            if tensor.dtype == torch.int64 and replicas.step == 2:
                voted.barrier(rank)
                if rank != 0:
                    raise until(lambda: world.error)
            return work

        def after_commit(*here):
            if (rank, *here) == (0, "commit", 2):
                die() if committer == "dies" else world.abort()

        monkeypatch.setattr(dist, "all_reduce", lose_the_result)
        assert all(committed for *_, committed in train(replicas, ddp, steps, after_commit))
        return snapshot(replicas.state)

    voted = Flags(3)
    assert_fault_free(results(cluster.start_world(main, 3)[committer == "dies" :]), steps)


def test_the_rule_for_a_step_in_doubt_never_splits_the_survivors():
    ready, unready, committed = (
        Status(SyncState.CURRENT, step, is_ready, 0) for step, is_ready in [(5, 1), (5, 0), (6, 0)]
    )
    for newcomers in [], [Status(SyncState.NEW, 9, 0, 0)], [Status(SyncState.STALE, 0, 0, 0)]:
        assert _status.should_commit(ready, [ready, ready, *newcomers])
        assert _status.should_commit(ready, [ready, committed, *newcomers])
        assert not _status.should_commit(ready, [ready, unready, *newcomers])


def test_a_dropped_attempt_leaves_no_trace_in_buffers_or_gradients(cluster):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(6).double()
            self.register_buffer("calls", torch.zeros(()), persistent=False)

        def forward(self, x):
            self.calls = self.calls + 1
            return self.norm(x)

    def main(world):
        model, rank = Counting(), world.rank
        replicas = Replicas(world)
        ddp, dropped = replicas.ddp(model), 0
        for step in replicas.steps(4):
            before = [buffer.clone() for buffer in model.buffers()]
            loss_of(ddp(batch(step)[replicas.share(BATCH)])).backward()
            if (rank, step) == (2, 2):
                die()
            if not replicas.commit():
                dropped += 1
                assert all(map(torch.equal, before, model.buffers()))
                assert all(parameter.grad is None for parameter in model.parameters())
        assert (dropped, model.calls, model.norm.num_batches_tracked) == (1, 4, 4)
        return model.norm.running_mean.tolist()

    first, second = results(cluster.start_world(main, 3)[:2])
    assert first == second


@pytest.mark.parametrize("sync_each", [False, True])
def test_micro_batches_of_any_size_accumulate_to_the_mean(cluster, sync_each):
    def main(world):
        rank, (replicas, ddp) = world.rank, ddp_replicas(world)
        for step in replicas.steps(3):
            replicas.state["optimizer"].zero_grad()
            for index, micro in enumerate(batch(step).split([1, 5, 3, 2])):
                if (rank, step, index) == (1, 1, 2):
                    die()
                with contextlib.nullcontext() if sync_each or index == 3 else ddp.no_sync():
                    loss = loss_of(ddp(micro[replicas.share(len(micro))]))
                    (loss * len(micro) / BATCH).backward()
            if replicas.commit():
                apply(replicas.state)
        return snapshot(replicas.state)

    first, _, *others = cluster.start_world(main, 4)
    assert_fault_free(results([first, *others]), 3)


def test_an_evaluation_inside_a_step_leaves_its_weights_alone(cluster):
    def main(world):
        replicas, ddp = ddp_replicas(world)

        def evaluate(point, step):
            if point != "commit":
                with torch.no_grad():
                    ddp(batch(step)[replicas.share(4)])

        train(replicas, ddp, 2, evaluate)
        return snapshot(replicas.state)

    assert_fault_free(cluster.run_world(main, 2), 2)


def test_mixed_precision_with_a_scaler_that_unscales_before_the_vote(cluster):
    def run(world=None):
        state = training_state(Net().float()) | {
            "scaler": torch.amp.GradScaler("cpu", growth_interval=2)
        }
        model, optimizer, scaler = state["model"], state["optimizer"], state["scaler"]
        replicas = world and Replicas(world, state)
        ddp = replicas.ddp(model) if world else model
        for step in replicas.steps(5) if world else range(5):
            optimizer.zero_grad()
            x = batch(step).float()[replicas.share(BATCH) if world else slice(None)]
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(ddp(x).float())
            overflows = step == 1 and (not world or world.rank == 0)
            scaler.scale(loss * (torch.inf if overflows else 1)).backward()
            scaler.unscale_(optimizer)
            if world and (world.rank, step) == (2, 3):
                die()
            if not world or replicas.commit():
                scaler.step(optimizer)
                scaler.update()
        return scaler.get_scale(), model.last.bias.tolist()

    first, second = results(cluster.start_world(run, 3)[:2])
    scale, bias = in_subprocess(run)
    assert first == second == (scale, pytest.approx(bias, abs=2e-3))


@pytest.mark.slow
def test_a_compiled_model_outlives_a_death_while_buckets_are_rebuilt(cluster):
    def main(world):
        rank, replicas = world.rank, Replicas(world, training_state(Net()))
        ddp = torch.compile(replicas.ddp(replicas.state["model"]), backend="eager")
        train(replicas, ddp, 4, lambda *here: (rank, *here) == (0, "start", 1) and die())
        return snapshot(replicas.state)

    assert_fault_free(results(cluster.start_world(main, 3)[1:]), 4)


def test_sparse_gradients_are_weighted_too(cluster):
    def main(world):
        table, indices = nn.Embedding(4, 1, sparse=True), torch.tensor([0, 1, 1, 3, 3])
        replicas = Replicas(world)
        ddp = replicas.ddp(table)
        for _ in replicas.steps(1):
            ddp(indices[replicas.share(5)]).mean().backward()
            assert replicas.commit()
        return table.weight.grad.to_dense().flatten().tolist()

    assert cluster.run_world(main, 2) == [pytest.approx([0.2, 0.4, 0, 0.4])] * 2


def test_a_comm_hook_and_the_programs_own_collectives_may_fail(cluster):
    def main(world):
        rank, (replicas, ddp) = world.rank, ddp_replicas(world)
        ddp.register_comm_hook(world.group, allreduce_hook)
        for step in replicas.steps(4):
            if (rank, step) == (3, 1):
                die()
            try:
                dist.barrier(world.group)
            except mw.BrokenWorldError:
                continue
            if (rank, step) == (2, 2):
                die()
            replicas.state["optimizer"].zero_grad()
            loss_of(ddp(batch(step)[replicas.share(BATCH)])).backward()
            if replicas.commit():
                apply(replicas.state)
        return snapshot(replicas.state)

    assert_fault_free(results(cluster.start_world(main, 4)[:2]), 4)


def test_a_replica_may_leave_between_steps(cluster):
    def main(world):
        replicas, ddp = ddp_replicas(world)
        if world.rank == 0:
            with world:
                return train(replicas, ddp, 2)
        train(replicas, ddp, 5)
        return snapshot(replicas.state)

    assert_fault_free(cluster.run_world(main, 3)[1:], 5)


def test_a_replica_that_was_frozen_learns_that_it_was_evicted(cluster):
    moved_on, notified = Flags(), Flags()

    def main(world):
        replicas, ddp = ddp_replicas(world)
        if world.rank == 1:
            with pytest.raises(mw.EvictedError):
                train(replicas, ddp, 4, lambda *here: here == ("backward", 1) and freeze())
            return replicas.step
        train(replicas, ddp, 4)
        moved_on.set()
        notified.wait()
        return snapshot(replicas.state)

    first, frozen, last = cluster.start_world(main, 3, heartbeat_timeout=1)
    moved_on.wait()
    frozen.signal(signal.SIGCONT)
    assert frozen.result() == 1
    notified.set()
    assert_fault_free(results([first, last]), 4)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_kills_freezes_and_joins_at_random_moments(cluster, store, tmp_path, seed):
    log, rng, stop = CommitLog(tmp_path), random.Random(seed), StopStep()

    def main(initial_size):
        model = Net(seed=0 if initial_size else os.getpid())
        replicas, ddp = ddp_replicas(join(store, initial_size, heartbeat_timeout=1), model)
        train(replicas, ddp, None, log.record_commit, stop.is_reached)
        return snapshot(replicas.state)

    members = [cluster.start(main, 3) for _ in range(3)]
    for _ in range(6):
        log.wait_for_commit_by(members)
        victim = members.pop(rng.randrange(3))
        members.append(cluster.start(main, None))
        kill_or_freeze(victim, rng)
    log.wait_for_commit_by(members)
    steps = stop.set(log, members)
    assert_fault_free(results(members), steps)


def test_one_replica_of_a_fake_world_runs_alone(cluster):
    def main():
        replicas, ddp = ddp_replicas(mw.create_world("dry", 3, 4, None, transport="fake"))
        assert replicas.share(BATCH) == slice(9, 11)
        return train(replicas, ddp, 3)

    assert cluster.start(main).result() == [(step, 4, True) for step in range(3)]
