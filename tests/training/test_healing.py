"""Newcomers get the training state from live peers or from a checkpoint."""

import collections
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint as dcp

import multiworld as mw
from multiworld.training import Replicas, _transfer

from harness import Flags, die, memory, results, until
from training.runs import (
    BATCH,
    Net,
    StepBarrier,
    assert_fault_free,
    batch,
    checkpoint,
    ddp_replicas,
    die_in_transfer,
    join,
    loss_of,
    raises_if,
    resume,
    snapshot,
    train,
    training_state,
)


def test_newcomers_join_members_that_have_rebuilt_their_buckets(cluster, gate, monkeypatch):
    def incumbent():
        replicas, ddp = ddp_replicas(world := gate.join(1))
        attempts = train(replicas, ddp, 6, gate.admit(world, 3))
        assert attempts == [(step, 1 if step < 3 else 4, True) for step in range(6)]
        return snapshot(replicas.state)

    def newcomer():
        for name in "loads", "load", "Unpickler":
            monkeypatch.delattr(pickle, name)
        replicas, ddp = ddp_replicas(gate.join(), Net(seed=5))
        # Like a loop over epochs, the newcomer first asks for steps that the others have passed.
        assert train(replicas, ddp, 1) == train(replicas, ddp, 3) == []
        assert train(replicas, ddp, 6) == [(step, 4, True) for step in (3, 4, 5)]
        return snapshot(replicas.state)

    members = [cluster.start(each) for each in (incumbent, newcomer, newcomer, newcomer)]
    assert_fault_free(results(members), 6)


def test_a_newcomer_that_joins_during_the_last_step_finishes_with_the_others(cluster, gate):
    def main(initial_size):
        replicas, ddp = ddp_replicas(world := gate.join(initial_size), Net(not initial_size))
        train(replicas, ddp, 3, gate.admit(world))
        return snapshot(replicas.state)

    assert_fault_free(results([cluster.start(main, size) for size in (1, None)]), 3)


def test_every_kind_of_state_arrives(cluster, store):
    def state(n):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
        return {
            "tokens": n,
            "best": math.inf if n else None,
            "tensor": torch.arange(6.0).view(2, 3) * n,
            "history": [(n, "é\ud800", b"\xff" * n, {n}, torch.half)] * n,
            "nested": {3: {(1, 2): torch.full((n,), 2, dtype=torch.bfloat16)}} if n else {},
            "odd": [torch.full((), n, dtype=kind) for kind in (torch.bool, torch.cfloat)],
            "empty": torch.zeros(0, 3),
            "lr": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 2, 5 + n]),
            "norm": nn.BatchNorm1d(2).requires_grad_(False),
        }

    def main(initial_size):
        mine = state(7 if initial_size else 0)
        if not initial_size:
            mine["tensor"] = torch.zeros(3, 2).t()
        kept = {key: mine[key] for key in ("tensor", "history", "nested")}
        replicas = Replicas(world := join(store, initial_size), mine)
        for step in replicas.steps(2):
            if step == 0:
                mine["norm"](torch.eye(2))
                until(lambda: world.waiting)
            assert replicas.commit()
        assert all(mine[key] is kept[key] for key in kept)
        assert isinstance(mine["lr"].milestones, collections.Counter)
        return repr(mine | {key: mine[key].state_dict() for key in ("lr", "norm")})

    incumbent, newcomer = results([cluster.start(main, size) for size in (1, None)])
    assert incumbent == newcomer


def test_a_newcomer_takes_the_same_steps_though_state_dicts_are_incomplete(cluster, gate):
    """Loading casts NAdam's state, and state dicts omit non-persistent buffers and gradients."""

    class PartlySaved(Net):
        def __init__(self, seed):
            super().__init__(seed, spare=True)
            self.register_buffer("offset", torch.randn(6), persistent=False)
            self.register_buffer("cache", torch.zeros(1 + seed), persistent=False)

        def forward(self, x, uses_spare):
            output = super().forward(x + self.offset)
            return self.spare(output) if uses_spare else output

    def main(initial_size):
        world, model = gate.join(initial_size), PartlySaved(seed=int(not initial_size))
        optimizer = torch.optim.NAdam(model.parameters())
        replicas = Replicas(world, {"optimizer": optimizer})
        ddp = replicas.ddp(model, find_unused_parameters=True, broadcast_buffers=False)
        for step in replicas.steps(5):
            gate.admit(world)("start", step)
            optimizer.zero_grad(set_to_none=False)
            loss_of(ddp(batch(step)[replicas.share(BATCH)], step == 0)).backward()
            assert replicas.commit()
            optimizer.step()
        products = [each["mu_product"].dtype for each in optimizer.state.values()]
        return products, model.offset.tolist(), [each.tolist() for each in model.parameters()]

    incumbent, newcomer = results([cluster.start(main, size) for size in (1, None)])
    assert incumbent == newcomer


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_large_state_needs_little_extra_memory(cluster, store, layout):
    def main(initial_size):
        weights = torch.empty(2, 4096, 4096).fill_(1 if initial_size else 0)
        if initial_size:
            weights[1, 5, 4000] = 7
        weights = weights.mT if layout == "transposed" else weights
        replicas = Replicas(world := join(store, initial_size), {"weights": weights})
        before = memory("VmHWM")
        for step in replicas.steps(2):
            until(lambda: step or world.waiting)  # noqa: B023
            assert replicas.commit()
        assert memory("VmHWM") - before < weights.nbytes / 2
        return weights.argmax().item(), weights.min().item()

    incumbent, newcomer = results([cluster.start(main, size) for size in (1, None)])
    assert incumbent == newcomer != (0, 1)


@pytest.mark.parametrize("victim", ["donor", "newcomer"])
def test_a_death_in_the_middle_of_a_transfer(cluster, gate, monkeypatch, victim):
    def main(initial_size):
        world = gate.join(initial_size)
        replicas, ddp = ddp_replicas(world, Net(not initial_size))

        def at(point, step):
            gate.admit(world)(point, step)
            if victim == "donor" and world.epoch == world.rank == 0:
                die_in_transfer(monkeypatch)

        if victim == "newcomer" and not initial_size:
            die_in_transfer(monkeypatch)
        assert all(committed for *_, committed in train(replicas, ddp, 5, at))
        return snapshot(replicas.state)

    members = [cluster.start(main, size) for size in (2, 2, None)]
    survivors = [member for member in members if member.status() == 0]
    assert len(survivors) == 2
    assert (members[2] in survivors) == (victim == "donor")
    assert_fault_free(results(survivors), 5)


def test_a_newcomer_never_trains_on_half_a_state(cluster, gate, monkeypatch):
    def donor():
        replicas, ddp = ddp_replicas(world := gate.join(1))
        die_in_transfer(monkeypatch)
        train(replicas, ddp, 5, gate.admit(world))

    def newcomer():
        with pytest.raises(mw.RegroupError, match="restart from a checkpoint"):
            train(*ddp_replicas(gate.join()), 5)
        return mw.worlds()

    cluster.start(donor)
    assert cluster.start(newcomer).result() == []


def test_initial_replicas_survive_the_death_of_their_donor(cluster, monkeypatch):
    def main(world):
        if world.rank == 0:
            die_in_transfer(monkeypatch, after=4)
        replicas, ddp = ddp_replicas(world)
        train(replicas, ddp, 3)
        return snapshot(replicas.state)

    assert_fault_free(results(cluster.start_world(main, 3)[1:]), 3)


def mismatched_state(difference):
    """Returns a state and options for DDP that differ from the usual ones in this respect."""
    model = Net(width=9) if difference == "shape" else Net(spare=difference == "extra layer")
    state = training_state(model.float() if difference == "dtype" else model)
    if difference == "optimizer":
        state["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    if difference == "order":
        state["optimizer"] = torch.optim.AdamW([*model.parameters()][::-1])
    if difference == "missing key":
        del state["lr"]
    return state, {"bucket_cap_mb": 1 if difference == "buckets" else 0.0002}


ERRORS = {
    "shape": r"state\['model'\]\['first.weight'\] is .*\[9, 6\].* here, but .*\[8, 6\].* there",
    "dtype": r"float32.* here, but .*float64.* there",
    "extra layer": r"\['spare.weight'\] is .* here, but missing there",
    "optimizer": r"state\['optimizer'\] is SGD here, but AdamW there",
    "order": r"parameter 0 in group 0 of state\['optimizer'\]",
    "missing key": r"state\['lr'\] is missing here",
    "buckets": "bucket_cap_mb",
}


def test_state_that_does_not_match_is_refused_and_harms_nobody(cluster, gate):
    refused = Flags(len(ERRORS))

    def incumbent():
        replicas, ddp = ddp_replicas(world := gate.join(2))
        attempts = train(replicas, ddp, 5, gate.admit(world, len(ERRORS)))
        assert attempts == [(step, 2, True) for step in range(5)]
        refused.wait()
        return snapshot(replicas.state)

    def newcomer(index, difference):
        state, options = mismatched_state(difference)
        before = snapshot(state)
        replicas = Replicas(gate.join(), state)
        with pytest.raises(ValueError, match=f"does not match.*{ERRORS[difference]}"):
            train(replicas, replicas.ddp(state["model"], **options), 5)
        assert (snapshot(state), mw.worlds()) == (before, [])
        refused.set(index)

    incumbents = [cluster.start(incumbent) for _ in range(2)]
    results([cluster.start(newcomer, *each) for each in enumerate(ERRORS)])
    assert_fault_free(results(incumbents), 5)


def test_one_tensor_is_not_given_two_values(cluster):
    def main(world):
        model = nn.Linear(1, 1)
        previous = model.weight.detach() if world.rank else model.weight.detach() + 1
        replicas = Replicas(world, {"model": model, "previous": previous})
        with raises_if(world.rank == 1, r"'previous'\] shares its memory with .*'weight'"):
            return [replicas.commit() for _ in replicas.steps(1)]

    assert cluster.run_world(main, 2) == [[True], None]


def test_the_initial_replica_in_the_minority_is_the_one_refused(cluster):
    def main(world):
        replicas, ddp = ddp_replicas(world, Net(width=9 if world.rank == 0 else 8))
        with raises_if(world.rank == 0, "does not match"):
            train(replicas, ddp, 2)
        return snapshot(replicas.state)

    assert_fault_free(cluster.run_world(main, 3)[1:], 2)


@pytest.mark.parametrize("fault", ["unsendable", "too long"])
def test_state_that_becomes_unsendable_stops_only_the_newcomer(cluster, store, monkeypatch, fault):
    monkeypatch.setattr(_transfer, "MAX_METADATA_BYTES", 1000)

    def incumbent():
        replicas = Replicas(world := join(store, 1), {"notes": []})
        for step in replicas.steps(2):
            replicas.state["notes"].append(print if fault == "unsendable" else "x" * 1000)
            until(lambda: step or world.waiting)  # noqa: B023
            assert replicas.commit()

    def newcomer():
        cause = r"state\['notes'\]\[0\] is a builtin" if fault == "unsendable" else "1000 bytes"
        with pytest.raises(ValueError, match=cause):
            next(Replicas(join(store), {"notes": []}).steps())

    results([cluster.start(incumbent), cluster.start(newcomer)])


def test_collectives_after_a_commit_that_admitted_a_newcomer_raise_and_do_not_hang(
    cluster, gate, monkeypatch
):
    raised = []

    def main(initial_size):
        world, all_reduce = gate.join(initial_size), dist.all_reduce
        replicas, ddp = ddp_replicas(world)

        def fail_the_vote(tensor, *args, **kwargs):
            if tensor.dtype == torch.int64 and world.epoch == 0 and replicas.step == 2:
                world.abort()
            return all_reduce(tensor, *args, **kwargs)

        def at(point, step):
            gate.admit(world)(point, step)
            if point == "commit":
                try:
                    dist.barrier(world.group)
                except mw.BrokenWorldError:
                    raised.append(step)

        monkeypatch.setattr(dist, "all_reduce", fail_the_vote)
        train(replicas, ddp, 5, at)
        assert raised == ([2] if initial_size else [])
        return snapshot(replicas.state)

    assert_fault_free(results([cluster.start(main, size) for size in (1, None)]), 5)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_after_everything_dies_another_number_of_replicas_resumes(cluster, tmp_path):
    barrier = StepBarrier(5, 3)

    def first_run(world):
        replicas, ddp = ddp_replicas(world)

        def at(point, step):
            if (point, step, replicas.rank) == ("start", 3, 0):
                dcp.save(checkpoint(replicas), checkpoint_id=tmp_path, no_dist=True)
            if step == 5:
                die()

        train(replicas, ddp, 8, barrier.at(world.rank, at))

    def second_run(world):
        replicas, ddp = ddp_replicas(world, Net(seed=9))
        if world.rank == 1:  # Rank 0 loads no checkpoint, so it must be healed.
            resume(replicas, tmp_path, no_dist=True)
        assert train(replicas, ddp, 8) == [(step, 2, True) for step in range(3, 8)]
        return snapshot(replicas.state)

    assert [member.status() for member in cluster.start_world(first_run, 3)] == [-9] * 3
    assert_fault_free(cluster.run_world(second_run, 2), 8)


def test_live_replicas_take_priority_over_a_newcomers_later_checkpoint(cluster, gate):
    def main(initial_size):
        replicas, ddp = ddp_replicas(world := gate.join(initial_size), Net(not initial_size))
        if not initial_size:
            replicas.load_state_dict({"format": 1, "step": 100})
        assert train(replicas, ddp, 5, gate.admit(world))[-1] == (4, 2, True)
        return snapshot(replicas.state)

    assert_fault_free(results([cluster.start(main, size) for size in (1, None)]), 5)
