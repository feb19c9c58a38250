"""Programs that use `Shards` in other ways than the usual loop, or wrongly."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

import multiworld as mw
from multiworld.training import Checkpoints, Shards
from multiworld.training._shards import changes, recovery

from clients.settings import forked
from harness import Flags, die, until
from training.runs import Net, apply, batch, loss_of, raises_if, snapshot, solo_world
from training.shards import sharded
from training.shards.sharded import assert_fault_free, fsdp, train
from training.unattended import survivors


def count(shards, steps):
    for _ in shards.steps(steps):
        with shards.attempt():
            shards.state["count"] += 1
    return shards.state["count"]


def counter(mesh):
    return {"count": 0}


@pytest.mark.parametrize("build", [fsdp, sharded.zero])
def test_micro_batches_with_empty_shares_give_the_gradient_of_the_whole_batch(cluster, build):
    def main(world):
        shards = Shards(world, build)
        for step in shards.steps(2):
            with shards.attempt():
                state = shards.state
                state["optimizer"].zero_grad()
                for part in batch(step).split([5, 1, 4, 1]):
                    if build is fsdp:
                        state["model"].set_requires_gradient_sync(len(part) == 1)
                    loss = loss_of(state["model"](part[shards.share(len(part))]))
                    (loss * len(part) / len(batch(step))).backward()
                apply(state)
        return snapshot(shards.state)

    assert_fault_free(cluster.run_world(main, 2), 2)


def _backward(shards, step):
    loss_of(shards.state["model"](batch(step))).backward()


@pytest.mark.parametrize(("build", "syncs"), [(fsdp, True), (fsdp, False), (sharded.zero, True)])
def test_gradients_that_are_accumulated_across_steps_are_refused(cluster, build, syncs):
    def accumulate(shards):
        for step in shards.steps(2):
            with shards.attempt():
                if not syncs:
                    shards.state["model"].set_requires_gradient_sync(step == 1)
                _backward(shards, step)
                if step == 1:
                    apply(shards.state)

    def main(world):
        with pytest.raises(ValueError, match="gradients of an earlier step"):
            accumulate(shards := Shards(world, build))
        return shards.step

    assert cluster.run_world(main, 1) == [1]


@pytest.mark.parametrize("build", [fsdp, sharded.zero])
def test_the_gradients_of_a_skipped_step_may_be_cleared_in_the_next(cluster, build):
    def main(world):
        shards = Shards(world, build)
        for step in shards.steps(4):
            with shards.attempt():
                shards.state["optimizer"].zero_grad(set_to_none=step < 2)
                _backward(shards, step // 2)
                if step % 2:
                    apply(shards.state)
        return snapshot(shards.state)

    assert_fault_free(cluster.run_world(main, 2), 2)


def _take_steps(build, work):
    shards = Shards(world := solo_world(), build)
    with world:
        for _ in shards.steps(3):
            with shards.attempt():
                model = shards.state["model"]
                work(model, shards.state["optimizer"], lambda m=model: loss_of(m(batch(0))))


@pytest.mark.parametrize("build", [fsdp, sharded.zero])
def test_gradients_that_outlast_an_optimizers_step_are_refused(cluster, build):
    def late(set_to_none, _, optimizer, loss):
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        loss().backward()

    def never_cleared(_, optimizer, loss):
        loss().backward()
        optimizer.step()

    def assigned_late(model, optimizer, _):
        optimizer.step()
        for each in model.parameters():
            each.grad = torch.ones_like(each)

    def main():
        lates = [functools.partial(late, each) for each in (True, False)]
        for work in *lates, never_cleared, assigned_late:
            with pytest.raises(ValueError, match="gradients of an earlier step"):
                _take_steps(build, work)

    cluster.start(main).result()


@pytest.mark.parametrize("build", [fsdp, sharded.zero])
def test_gradients_that_are_cleared_or_overwritten_in_place_are_allowed(cluster, build):
    def in_a_closure(_, optimizer, loss):
        optimizer.step(lambda: (optimizer.zero_grad(False), loss().backward()))

    def frozen_between_steps(model, optimizer, loss):
        model.requires_grad_(True)
        optimizer.zero_grad(False)
        loss().backward()
        optimizer.step()
        model.requires_grad_(False)

    def overwritten(model, optimizer, _):
        for each in model.parameters():
            each.grad = torch.ones_like(each) if each.grad is None else each.grad.fill_(1)
        optimizer.step()

    def main():
        for work in in_a_closure, frozen_between_steps, overwritten:
            _take_steps(build, work)

    cluster.start(main).result()


@forked
def test_the_state_is_refused_after_a_loop_that_was_left_in_a_failure():
    def build(mesh):
        return {"count": torch.zeros(2 if world.epoch == 2 else 1)}

    shards = Shards(world := solo_world(), build)
    for _ in shards.steps():
        with shards.attempt():
            shards.state["count"] += 1
            world.abort()
        break
    with pytest.raises(RuntimeError, match=r"may mix two steps: run the loop over shards\.steps"):
        _ = shards.state
    assert count(shards, 2) == 2
    world.abort()
    with pytest.raises(ValueError, match="does not match"):
        count(shards, 3)
    with pytest.raises(RuntimeError, match="before it had recovered"):
        _ = shards.state


def test_a_loop_that_is_left_and_one_that_has_ended_can_be_taken_up(cluster, store):
    has_ended = Flags(3)

    def main(rank):
        world = mw.create_world("test", rank, 3, store, arbiter="store")
        shards = Shards(world, counter)
        for _ in shards.steps():
            break
        assert count(shards, 2) == 2
        has_ended.barrier(rank)
        assert world.epoch == 0
        has_checked.barrier(rank)
        if rank == 1:
            die()
        until(lambda: world.error)
        assert (count(shards, 2), shards.size) == (2, 2)
        return count(shards, 3)

    has_checked = Flags(3)
    assert survivors(cluster.start_ranks(main, 3)) == [3, 3]


def test_a_change_between_two_loops_is_refused_until_it_is_taken_back(cluster):
    def main(world):
        shards = Shards(world, fsdp)
        train(shards, 1)
        group, weight = shards.state["optimizer"].param_groups[0], shards.state["model"].last.weight
        rate, group["lr"] = group["lr"], 0.5
        weight.data.neg_()
        with pytest.raises(ValueError, match=r"^state\['model'\], state\['optimizer'\] changed"):
            train(shards, 2)
        weight.data.neg_()
        with pytest.raises(ValueError, match=r"^state\['optimizer'\] changed between two loops"):
            train(shards, 2)
        group["lr"] = rate
        train(shards, 2)
        with torch.no_grad():  # An evaluation leaves the root's parameters gathered.
            shards.state["model"](batch(0))
        train(shards, 3)
        return snapshot(shards.state)

    assert_fault_free(cluster.run_world(main, 2), 3)


@forked
def test_a_change_is_refused_however_the_loop_has_ended():
    def after_a_step(shards):
        for _ in shards.steps():
            with shards.attempt():
                pass
            break

    def within_a_step(shards):
        for _ in shards.steps():
            with shards.attempt():
                break

    def before_a_failure(shards):
        count(shards, 1)
        world.abort()

    world = solo_world()
    for leave in after_a_step, within_a_step, before_a_failure:
        leave(shards := Shards(world, counter, every=5))
        shards.state["count"] += 10
        with pytest.raises(ValueError, match=r"state\['count'\] changed .* inside shards.attempt"):
            count(shards, 2)


@forked
def test_the_tensors_are_not_read_again_for_each_loop_that_the_run_is_past(tmp_path, monkeypatch):
    def start(world):
        return Shards(world, lambda _: {"count": torch.zeros(1)}, checkpoints=Checkpoints(tmp_path))

    with solo_world() as world:
        count(start(world), 10)
    reads, read = [], changes._bytes_of
    monkeypatch.setattr(changes, "_bytes_of", lambda piece: reads.append(piece) or read(piece))
    count(shards := start(solo_world()), 1)
    shards.state["count"] += 1
    with pytest.raises(ValueError, match="changed between two loops"):
        count(shards, 2)
    shards.state["count"] -= 1
    reads.clear()
    assert [count(shards, total).item() for total in range(2, 10)] == [10] * 8
    assert len(reads) == 1


def test_the_buffers_that_ddp_broadcasts_in_an_evaluation_are_no_change(cluster):
    def build(mesh):
        return {"model": DistributedDataParallel(nn.BatchNorm1d(1), process_group=mesh.get_group())}

    def main(world):
        shards, samples = Shards(world, build), torch.full((2, 1), float(world.rank))
        for total in 1, 2:
            for _ in shards.steps(total):
                with shards.attempt():
                    shards.state["model"].train()(samples).sum().backward()
            with torch.no_grad():
                shards.state["model"].eval()(samples)
        return shards.step

    assert cluster.run_world(main, 2) == [2, 2]


@forked
def test_a_model_that_is_made_outside_build_is_named_as_the_cause():
    def with_a_bug(mesh):
        if sharded.world_of(mesh).epoch:
            raise KeyError("a bug")
        return fsdp(mesh)

    first, second = Net(), Net()
    for kind, message, build in [
        (ValueError, "model inside build", lambda mesh: sharded.shard_layers(first, mesh)),
        (ValueError, "model inside build", lambda mesh: sharded.shard_layers(second.cpu(), mesh)),
        (KeyError, "a bug", with_a_bug),
    ]:
        with solo_world() as world:
            train(shards := Shards(world, build), 1)
            world.abort()
            with pytest.raises(kind, match=message):
                train(shards, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            {"copies": 2},
            "it has copies=2, every=1 and no checkpoints, but the others have copies=1",
        ),
        ({"build": lambda mesh: sharded.shard_layers(Net(width=9), mesh)}, r"shape \[9, 6\] here"),
        ({"build": lambda mesh: fsdp(mesh) | {"more": 1}}, r"state\['more'\] is present here"),
        ({}, "it has version 2 of the protocol of Shards, but the others have version 1"),
    ],
    ids=["settings", "model", "keys", "release"],
)
def test_a_newcomer_that_differs_is_refused_and_the_run_goes_on(cluster, gate, mistake, message):
    def main(index):
        world = gate.join(None if index else 1)
        if index and not mistake:
            recovery._FORMAT = 2
        shards = Shards(world, **{"build": fsdp} | (mistake if index else {}))
        with raises_if(index, message):
            assert train(shards, 4, gate.admit(world)) == [(step, 1) for step in range(4)]
            return snapshot(shards.state)

    assert_fault_free(cluster.run_ranks(main, 2)[:1], 4)


@pytest.mark.parametrize("mistake", ["another batch", "an exception"])
def test_a_rank_that_errs_in_a_step_ends_alone(cluster, store, mistake):
    def main(rank):
        with mw.create_world("test", rank, 3, store, arbiter="store") as world:
            shards = Shards(world, counter)
            with raises_if(rank == 0, "a batch of 7 in step 1, but the others of 8|^a bug$"):
                for step in shards.steps(3):
                    with shards.attempt():
                        shards.state["count"] += 1
                        shards.share(7 if (rank, step, mistake) == (0, 1, "another batch") else 8)
                        if (rank, step, mistake) == (0, 1, "an exception"):
                            raise ValueError("a bug")
                return shards.state["count"], shards.size

    assert cluster.run_ranks(main, 3) == [None, (3, 2), (3, 2)]


def test_plain_parameters_that_differ_between_ranks_are_refused(cluster):
    def main(world):
        with pytest.raises(ValueError, match=r"state\['model'\].first.weight differs between"):
            count(Shards(world, lambda mesh: {"model": Net(world.rank)}), 1)

    cluster.run_world(main, 2)


@forked
def test_a_step_that_always_breaks_the_world_is_not_repeated_for_ever():
    shards = Shards(world := solo_world(), counter, every=5)

    def loop():
        for step in shards.steps(3):
            with shards.attempt():
                if step == 2:
                    world.abort("a bad step")

    with pytest.raises(mw.BrokenWorldError, match="a bad step"):
        loop()


@forked
def test_a_model_of_earlier_members_refuses_to_run():
    shards = Shards(world := solo_world(), fsdp)
    train(shards, 1)
    old = dict(shards.state)
    world.abort()
    train(shards, 2)
    for use in lambda: old["model"](batch(0)), old["model"].state_dict, old["optimizer"].step:
        with pytest.raises(RuntimeError, match=r"take it from shards\.state in every attempt"):
            use()


@forked
def test_a_fake_world_runs_one_rank():
    shards = Shards(mw.create_world("fake", 1, 4, None, transport="fake"), fsdp)
    assert train(shards, 2) == [(0, 4), (1, 4)]


def on_meta(mesh):
    with torch.device("meta"):
        return {"model": fully_shard(nn.Linear(2, 2), mesh=mesh)}


def partial(mesh):
    return {"count": 0, "sum": DTensor.from_local(torch.ones(1), mesh, [Partial()])}


class Wrapper:
    """Holds a model, but is no module."""

    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


@pytest.mark.parametrize("case", ["wrapped", "frozen", "left out", "optimizer first"])
def test_a_trained_parameter_must_be_in_the_state(cluster, case):
    def build(entry, mesh, is_optimizer_first=False, is_head_frozen=False):
        model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))  # Rank 1 has none of the head.
        model[1].requires_grad_(not is_head_frozen)
        unsharded = list(model.parameters())
        for layer in model:
            fully_shard(layer, mesh=mesh)
        optimizer = torch.optim.SGD(unsharded if is_optimizer_first else model.parameters())
        return {"count": 0, "model": entry(model), "optimizer": optimizer}

    def main(world):
        def run(entry, **options):
            return count(Shards(world, lambda mesh: build(entry, mesh, **options)), 1)

        if case == "wrapped":
            assert run(Wrapper) == 1
        elif case == "frozen":
            assert run(lambda model: model[0], is_head_frozen=True) == 1
        elif case == "left out":
            with pytest.raises(ValueError, match=r"parameter 2 in .*\[1, 3\], is in no other"):
                run(lambda model: model[0])
        else:
            with pytest.raises(ValueError, match=r"parameter 0 in .* make the optimizer last"):
                run(lambda model: model, is_optimizer_first=True)

    cluster.run_world(main, 2)


@forked
def test_misuse_is_named():
    with solo_world() as world:
        for kind, message, arguments in [
            (TypeError, "world must be", {"world": world.group}),
            (TypeError, "build must be a function", {"build": {}}),
            (ValueError, "copies must be 1 to", {"copies": 0}),
            (TypeError, "every must be an integer", {"every": 1.5}),
            (TypeError, "checkpoints must be", {"checkpoints": "folder"}),
        ]:
            with pytest.raises(kind, match=message):
                Shards(**{"world": world, "build": counter} | arguments)
        for kind, message, build in [
            (TypeError, "build must return a dict", lambda mesh: None),
            (TypeError, "is a object, which cannot be sent", lambda mesh: {"thing": object()}),
            (ValueError, "to_empty", on_meta),
            (TypeError, r"state\['sum'\] is a partial DTensor", partial),
        ]:
            with pytest.raises(kind, match=message):
                count(Shards(world, build), 1)

        shards = Shards(world, counter)
        with pytest.raises(RuntimeError, match="no state until"):
            _ = shards.state
        with pytest.raises(RuntimeError, match=r"call share\(\) inside"):
            shards.share(1)
        with pytest.raises(RuntimeError, match="once for each step"), shards.attempt():
            pass
        with pytest.raises(RuntimeError, match=r"step 0 ended without shards\.attempt"):
            list(shards.steps(1))
        count(shards, 1)
        shards.state["late"] = 1
        with pytest.raises(ValueError, match=r"must keep the keys .* has gained \['late'\]"):
            count(shards, 2)
