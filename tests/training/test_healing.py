"""Newcomers, who get the state from live peers or from a checkpoint."""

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
    assert_fault_free,
    batch,
    checkpoint,
    ddp_replicas,
    die_in_transfer,
    join,
    loss_of,
    outcome,
    resume,
    state_of,
    train,
)


def test_newcomers_join_members_that_have_rebuilt_their_buckets(cluster, door, monkeypatch):
    store = cluster.start_store()

    def veteran():
        replicas, ddp = ddp_replicas(world := door.join(store, 1))
        attempts = train(replicas, ddp, 6, door.admit(world, 3))
        assert attempts == [(step, 1 if step < 3 else 4, True) for step in range(6)]
        return outcome(replicas.state)

    def newcomer():
        for name in "loads", "load", "Unpickler":
            monkeypatch.delattr(pickle, name)
        replicas, ddp = ddp_replicas(door.join(store), Net(seed=5))
        # As a loop over epochs would, it asks for steps that the others have long passed.
        assert train(replicas, ddp, 1) == train(replicas, ddp, 3) == []
        assert train(replicas, ddp, 6) == [(step, 4, True) for step in (3, 4, 5)]
        return outcome(replicas.state)

    members = [cluster.start(each) for each in (veteran, newcomer, newcomer, newcomer)]
    assert_fault_free(results(members), 6)


def test_one_that_comes_during_the_last_step_finishes_with_the_others(cluster, door):
    store = cluster.start_store()

    def main(initial_size):
        replicas, ddp = ddp_replicas(world := door.join(store, initial_size), Net(not initial_size))
        train(replicas, ddp, 3, door.admit(world))
        return outcome(replicas.state)

    assert_fault_free(results([cluster.start(main, size) for size in (1, None)]), 3)


def test_every_kind_of_state_arrives(cluster):
    store = cluster.start_store()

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

    veteran, newcomer = results([cluster.start(main, size) for size in (1, None)])
    assert veteran == newcomer


def test_a_newcomer_takes_the_same_steps_though_state_dicts_do_not_say_all(cluster, door):
    """Torch casts NAdam's state on loading, and saves neither these buffers nor gradients."""
    store = cluster.start_store()

    class Odd(Net):
        def __init__(self, seed):
            super().__init__(seed, spare=True)
            self.register_buffer("offset", torch.randn(6), persistent=False)
            self.register_buffer("cache", torch.zeros(1 + seed), persistent=False)

        def forward(self, x, uses_spare):
            output = super().forward(x + self.offset)
            return self.spare(output) if uses_spare else output

    def main(initial_size):
        world, model = door.join(store, initial_size), Odd(seed=int(not initial_size))
        optimizer = torch.optim.NAdam(model.parameters())
        replicas = Replicas(world, {"optimizer": optimizer})
        ddp = replicas.ddp(model, find_unused_parameters=True, broadcast_buffers=False)
        for step in replicas.steps(5):
            door.admit(world)("start", step)
            optimizer.zero_grad(set_to_none=False)
            loss_of(ddp(batch(step)[replicas.share(BATCH)], step == 0)).backward()
            assert replicas.commit()
            optimizer.step()
        products = [each["mu_product"].dtype for each in optimizer.state.values()]
        return products, model.offset.tolist(), [each.tolist() for each in model.parameters()]

    veteran, newcomer = results([cluster.start(main, size) for size in (1, None)])
    assert veteran == newcomer


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_large_state_needs_little_extra_memory(cluster, layout):
    store = cluster.start_store()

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

    veteran, newcomer = results([cluster.start(main, size) for size in (1, None)])
    assert veteran == newcomer != (0, 1)


@pytest.mark.parametrize("victim", ["donor", "newcomer"])
def test_a_death_in_the_middle_of_a_transfer(cluster, door, monkeypatch, victim):
    store = cluster.start_store()

    def main(initial_size):
        world = door.join(store, initial_size)
        replicas, ddp = ddp_replicas(world, Net(not initial_size))

        def at(point, step):
            door.admit(world)(point, step)
            if victim == "donor" and world.epoch == world.rank == 0:
                die_in_transfer(monkeypatch)

        if victim == "newcomer" and not initial_size:
            die_in_transfer(monkeypatch)
        assert all(committed for *_, committed in train(replicas, ddp, 5, at))
        return outcome(replicas.state)

    members = [cluster.start(main, size) for size in (2, 2, None)]
    survivors = [member for member in members if member.status() == 0]
    assert len(survivors) == 2
    assert (members[2] in survivors) == (victim == "donor")
    assert_fault_free(results(survivors), 5)


def test_a_newcomer_never_trains_on_half_a_state(cluster, door, monkeypatch):
    store = cluster.start_store()

    def donor():
        replicas, ddp = ddp_replicas(world := door.join(store, 1))
        die_in_transfer(monkeypatch)
        train(replicas, ddp, 5, door.admit(world))

    def newcomer():
        with pytest.raises(mw.RegroupError, match="restart from a checkpoint"):
            train(*ddp_replicas(door.join(store)), 5)
        return mw.worlds()

    cluster.start(donor)
    assert cluster.start(newcomer).result() == []


def test_founders_outlive_the_one_whose_start_they_were_copying(cluster, monkeypatch):
    def main(world):
        if world.rank == 0:
            die_in_transfer(monkeypatch, after=4)
        replicas, ddp = ddp_replicas(world)
        train(replicas, ddp, 3)
        return outcome(replicas.state)

    assert_fault_free(results(cluster.start_world(main, 3)[1:]), 3)


def unlike(difference):
    """A state that differs from the usual, and options for DDP."""
    model = Net(width=9) if difference == "shape" else Net(spare=difference == "extra layer")
    state = state_of(model.float() if difference == "dtype" else model)
    if difference == "optimizer":
        state["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    if difference == "order":
        state["optimizer"] = torch.optim.AdamW([*model.parameters()][::-1])
    if difference == "missing key":
        del state["lr"]
    return state, {"bucket_cap_mb": 1 if difference == "buckets" else 0.0002}


COMPLAINTS = {
    "shape": r"state\['model'\]\['first.weight'\] is .*\[9, 6\].* here, but .*\[8, 6\].* there",
    "dtype": r"float32.* here, but .*float64.* there",
    "extra layer": r"\['spare.weight'\] is .* here, but missing there",
    "optimizer": r"state\['optimizer'\] is SGD here, but AdamW there",
    "order": r"parameter 0 in group 0 of state\['optimizer'\]",
    "missing key": r"state\['lr'\] is missing here",
    "buckets": "bucket_cap_mb",
}


def test_state_that_does_not_match_is_refused_and_harms_nobody(cluster, door):
    store = cluster.start_store()
    refused = Flags(len(COMPLAINTS))

    def veteran():
        replicas, ddp = ddp_replicas(world := door.join(store, 2))
        attempts = train(replicas, ddp, 5, door.admit(world, len(COMPLAINTS)))
        assert attempts == [(step, 2, True) for step in range(5)]
        refused.wait()
        return outcome(replicas.state)

    def newcomer(index, difference):
        state, options = unlike(difference)
        before = outcome(state)
        replicas = Replicas(door.join(store), state)
        with pytest.raises(ValueError, match=f"does not match.*{COMPLAINTS[difference]}"):
            train(replicas, replicas.ddp(state["model"], **options), 5)
        assert (outcome(state), mw.worlds()) == (before, [])
        refused.set(index)

    veterans = [cluster.start(veteran) for _ in range(2)]
    results([cluster.start(newcomer, *each) for each in enumerate(COMPLAINTS)])
    assert_fault_free(results(veterans), 5)


def test_one_tensor_is_not_given_two_values(cluster):
    def main(world):
        model = nn.Linear(1, 1)
        previous = model.weight.detach() if world.rank else model.weight.detach() + 1
        replicas = Replicas(world, {"model": model, "previous": previous})
        if world.rank == 0:
            return [replicas.commit() for _ in replicas.steps(1)]
        with pytest.raises(ValueError, match=r"'previous'\] shares its memory with .*'weight'"):
            next(replicas.steps())
        return None

    assert cluster.run_world(main, 2) == [[True], None]


def test_the_odd_founder_out_is_the_one_refused(cluster):
    def main(world):
        if world.rank == 0:
            with pytest.raises(ValueError, match="does not match"):
                train(*ddp_replicas(world, Net(width=9)), 2)
            return None
        replicas, ddp = ddp_replicas(world)
        train(replicas, ddp, 2)
        return outcome(replicas.state)

    assert_fault_free(cluster.run_world(main, 3)[1:], 2)


@pytest.mark.parametrize("fault", ["unsendable", "too long"])
def test_state_that_can_no_longer_be_sent_stops_only_the_newcomer(cluster, monkeypatch, fault):
    store = cluster.start_store()
    monkeypatch.setattr(_transfer, "MAX_METADATA_BYTES", 1000)

    def veteran():
        replicas = Replicas(world := join(store, 1), {"notes": []})
        for step in replicas.steps(2):
            replicas.state["notes"].append(print if fault == "unsendable" else "x" * 1000)
            until(lambda: step or world.waiting)  # noqa: B023
            assert replicas.commit()

    def newcomer():
        cause = r"state\['notes'\]\[0\] is a builtin" if fault == "unsendable" else "1000 bytes"
        with pytest.raises(ValueError, match=cause):
            next(Replicas(join(store), {"notes": []}).steps())

    results([cluster.start(veteran), cluster.start(newcomer)])


def test_collectives_after_a_commit_that_admitted_a_newcomer_raise_and_do_not_hang(
    cluster, door, monkeypatch
):
    store, raised = cluster.start_store(), []

    def main(initial_size):
        world, all_reduce = door.join(store, initial_size), dist.all_reduce
        replicas, ddp = ddp_replicas(world)

        def fail_the_vote(tensor, *args, **kwargs):
            if tensor.dtype == torch.int64 and world.epoch == 0 and replicas.step == 2:
                world.abort()
            return all_reduce(tensor, *args, **kwargs)

        def at(point, step):
            door.admit(world)(point, step)
            if point == "commit":
                try:
                    dist.barrier(world.group)
                except mw.BrokenWorldError:
                    raised.append(step)

        monkeypatch.setattr(dist, "all_reduce", fail_the_vote)
        train(replicas, ddp, 5, at)
        assert raised == ([2] if initial_size else [])
        return outcome(replicas.state)

    assert_fault_free(results([cluster.start(main, size) for size in (1, None)]), 5)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_after_everything_dies_another_number_of_replicas_resumes(cluster, tmp_path):
    def first_run(world):
        replicas, ddp = ddp_replicas(world)

        def at(point, step):
            if (point, step, replicas.rank) == ("start", 3, 0):
                dcp.save(checkpoint(replicas), checkpoint_id=tmp_path, no_dist=True)
            if step == 5:
                die()

        train(replicas, ddp, 8, at)

    def second_run(world):
        replicas, ddp = ddp_replicas(world, Net(seed=9))
        if world.rank == 1:  # The other has no checkpoint, so it is healed.
            resume(replicas, tmp_path, no_dist=True)
        assert train(replicas, ddp, 8) == [(step, 2, True) for step in range(3, 8)]
        return outcome(replicas.state)

    assert [member.status() for member in cluster.start_world(first_run, 3)] == [-9] * 3
    assert_fault_free(cluster.run_world(second_run, 2), 8)


def test_live_replicas_go_before_a_newcomers_later_checkpoint(cluster, door):
    store = cluster.start_store()

    def main(initial_size):
        replicas, ddp = ddp_replicas(world := door.join(store, initial_size), Net(not initial_size))
        if not initial_size:
            replicas.load_state_dict({"format": 1, "step": 100})
        assert train(replicas, ddp, 5, door.admit(world))[-1] == (4, 2, True)
        return outcome(replicas.state)

    assert_fault_free(results([cluster.start(main, size) for size in (1, None)]), 5)
