"""No step commits with gradients that differ between the replicas."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import multiworld as mw
from multiworld.training import Replicas

from clients.settings import forked
from harness import Flags, die, results
from training.runs import (
    BATCH,
    Net,
    apply,
    assert_fault_free,
    batch,
    commit_one_step,
    ddp_replicas,
    loss_of,
    raises_if,
    snapshot,
    solo_world,
    train,
    training_state,
)


def backward(model, x):
    loss_of(model(x)).backward()


def bypass(ddp, x):
    backward(ddp.module, x)


def end_without_sync(ddp, x):
    backward(ddp, x)
    with ddp.no_sync():
        backward(ddp, x)


def add_a_loss(ddp, x):
    backward(ddp, x)
    backward(ddp.module.first, x)


MISTAKES = [bypass, end_without_sync, add_a_loss]


def attempt(replicas, action):
    """Runs `action` on this replica's share in one attempt, and returns what `commit()` says."""
    with contextlib.closing(replicas.steps()) as steps:
        action(batch(next(steps))[replicas.share(BATCH)])
        return replicas.commit()


def test_if_all_make_the_mistake_all_raise_and_nothing_is_lost(cluster):
    def main(world):
        replicas, ddp = ddp_replicas(world)
        for mistake in MISTAKES:
            with pytest.raises(ValueError, match=r"of state\['model'\].* was never averaged"):
                attempt(replicas, lambda x: mistake(ddp, x))  # noqa: B023
        assert train(replicas, ddp, 2) == [(0, 2, True), (1, 2, True)]
        return snapshot(replicas.state)

    assert_fault_free(cluster.run_world(main, 2), 2)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_one_replica_that_makes_the_mistake_stops_alone(cluster, mistake):
    def main(world):
        rank, (replicas, ddp) = world.rank, ddp_replicas(world)
        if rank == 0:
            with pytest.raises(ValueError, match="never averaged in step 0"):
                attempt(replicas, lambda x: mistake(ddp, x))
            return mw.worlds()
        assert train(replicas, ddp, 2) == [(0, 2, False), (0, 1, True), (1, 1, True)]
        return snapshot(replicas.state)

    worlds, survivor = cluster.run_world(main, 2)
    assert worlds == []
    assert_fault_free([survivor], 2)


def test_parameters_outside_the_wrapped_module_count_if_they_are_trained(cluster):
    def main(world):
        model, teacher, scale = Net(), Net(), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), scale])
        replicas = Replicas(world, {"optimizer": optimizer, "teacher": teacher})
        ddp = replicas.ddp(model)
        with pytest.raises(ValueError, match=r"parameter 6 in group 0 .* was never averaged"):
            attempt(replicas, lambda x: backward(lambda x: ddp(x) * scale, x))
        return attempt(replicas, lambda x: backward(lambda x: ddp(x) - teacher(x), x))

    assert cluster.run_world(main, 2) == [True, True]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_program_may_average_for_itself(cluster, is_wrapped):
    def main(world):
        rank, replicas = world.rank, Replicas(world, training_state(model := Net()))
        ddp = replicas.ddp(model) if is_wrapped else model
        for step in replicas.steps(3):
            model.zero_grad()
            with ddp.no_sync() if is_wrapped else contextlib.nullcontext():
                x = batch(step)[replicas.share(BATCH)]
                (loss_of(ddp(x)) * len(x) / BATCH).backward()
            if (rank, step) == (0, 1):
                die()
            with contextlib.suppress(mw.BrokenWorldError):
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad, group=world.group)
            if replicas.commit():
                apply(replicas.state)
        return snapshot(replicas.state)

    assert_fault_free(results(cluster.start_world(main, 3)[1:]), 3)


def test_gradients_that_could_not_be_compared_do_not_commit(cluster, monkeypatch):
    voting = Flags(2)

    def main(world):
        replicas, all_reduce = Replicas(world, training_state(model := Net())), dist.all_reduce

        def fail_the_first_vote(*args, **kwargs):
            if world.epoch == 0:
                # A replica that saw the abort before its step would make the step alone afterwards.
                voting.barrier(world.rank)
                world.abort()
            return all_reduce(*args, **kwargs)

        monkeypatch.setattr(dist, "all_reduce", fail_the_first_vote)
        return attempt(replicas, lambda x: backward(model, x))

    assert cluster.run_world(main, 2) == [False, False]


@forked
def test_a_replica_that_is_alone_has_nothing_to_average():
    replicas, ddp = ddp_replicas(solo_world())
    assert attempt(replicas, lambda x: bypass(ddp, x))


@forked
def test_gradients_that_fsdp2_still_holds_are_refused():
    replicas = Replicas(solo_world())
    model = fully_shard(Net(), mesh=replicas.mesh("cpu", (1, 1), ("replicate", "shard")))
    replicas.hsdp(model)
    for require in model.set_requires_gradient_sync, model.set_requires_all_reduce:
        require(False)
        with pytest.raises(ValueError, match="HSDP 0 were never averaged"):
            attempt(replicas, lambda x: backward(model, x))
        require(True)
    assert attempt(replicas, lambda x: backward(model, x))


def test_all_shards_raise_if_one_holds_a_gradient_that_was_never_averaged(cluster, store):
    def main(rank):
        replica, shard = divmod(rank, 2)
        inner = mw.create_world(f"replica{replica}", shard, 2, store)
        world = mw.create_world(f"shard{shard}", replica, 3, store)
        weight = nn.Parameter(torch.ones(2))
        replicas = Replicas(world, {"weight": weight}, replica=inner)

        def backward():
            weight.grad = torch.full((2,), 2.0 if rank == 1 else 1.0)

        with raises_if(replica == 0, "never averaged", (ValueError, mw.BrokenWorldError)):
            return commit_one_step(replicas, backward)

    answers = cluster.run_ranks(main, 6)
    assert answers[:2] == [None, None]
    # A shard that waits long for its neighbour regroups ahead of it. That breaks the next status
    # exchange for some replicas only, and the others drop one more attempt.
    for first, second in answers[2:4], answers[4:]:
        assert first == second
        assert len(first) > 1
        assert first == [False] * (len(first) - 1) + [True]
