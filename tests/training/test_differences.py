"""A replica that differs from the others is the only one to stop."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

import multiworld as mw
from multiworld.training import Replicas, _status, _transfer
from multiworld.training._status import Divergence, Status, SyncState

from clients.settings import forked
from harness import Flags, results, until
from training.runs import (
    BATCH,
    Net,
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


class Symmetric(nn.Module):
    """Both layers have the same shape, so no collective can notice if they are swapped."""

    def __init__(self, layers="ab", buffers="xy"):
        super().__init__()
        for name in layers:
            self.add_module(name, nn.Linear(6, 6).double())
        for name in buffers:
            self.register_buffer(name, torch.zeros(1))
        self.activation = nn.LeakyReLU(0.1)

    def forward(self, x):
        return self.b(self.activation(self.a(x)))


def symmetric_replicas(world, difference=None):
    model = Symmetric(
        "ba" if difference == "order" else "ab", "yx" if difference == "buffers" else "xy"
    )
    model.a.requires_grad_(difference != "frozen")
    if difference == "strides":
        model.a.weight.data = model.a.weight.data.T
    if difference == "tied":
        model.b.bias = model.a.bias
    if difference == "slope":
        model.activation = nn.LeakyReLU(0.2)
    if difference == "checkpointing":
        model.a = checkpoint_wrapper(model.a)
    groups = [{"params": [model.a.weight]}, {"params": [model.b.weight]}]
    optimizer = torch.optim.AdamW(groups[::-1] if difference == "groups" else groups)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    replicas = Replicas(world, {"model": model, "optimizer": optimizer, "lr": scheduler})
    ddp = replicas.ddp(model)
    if difference == "hook":
        ddp.register_comm_hook(world.group, fp16_compress_hook)
    return replicas, ddp


ERRORS = {
    "frozen": r"state\['model'\].a.weight.requires_grad is False here, but True there",
    "order": r"parameter 0 of DDP 0 is .*b.weight .* here, but .*a.weight",
    "strides": r"strides \[1, 6\] here, but .* strides \[6, 1\] there",
    "tied": r"b.bias is state\['model'\].a.bias here, but separate there",
    "slope": r"negative_slope=0.2\) here, but .*0.1\) there",
    "groups": r"group 0 of state\['optimizer'\] is .*b.weight here, but .*a.weight there",
    "hook": "comm hook of DDP 0 is fp16_compress_hook here, but none there",
    "buffers": "buffer 0 of DDP 0 is y .* here, but x",
}


def test_newcomers_that_would_average_other_gradients_are_refused(cluster, gate):
    def matching(initial_size, difference=None):
        replicas, ddp = symmetric_replicas(world := gate.join(initial_size), difference)
        attempts = train(replicas, ddp, 5, gate.admit(world, len(ERRORS) + 1))
        assert attempts[-2:] == [(3, 2, True), (4, 2, True)]
        return snapshot(replicas.state)

    def differing(difference):
        replicas, ddp = symmetric_replicas(gate.join(), difference)
        with pytest.raises(ValueError, match=f"does not match.*{ERRORS[difference]}"):
            train(replicas, ddp, 5)
        assert mw.worlds() == []

    members = [cluster.start(matching, 1), cluster.start(matching, None, "checkpointing")]
    incumbent, newcomer, *_ = results(members + [cluster.start(differing, each) for each in ERRORS])
    assert incumbent == newcomer


def test_newcomers_whose_fsdp2_would_average_other_gradients_are_refused(cluster, gate):
    errors = {
        "units": r"parameter 0 in unit 0 of HSDP 0 is .*b.weight here, but .*a.weight there",
        "policy": "reduce_dtype of unit 0 of HSDP 0 is torch.float32 here, but None there",
    }

    def main(difference):
        replicas = Replicas(world := gate.join(None if difference else 1))
        mesh, model = replicas.mesh("cpu", (1, 1), ("replicate", "shard"))["shard"], Symmetric()
        policy = MixedPrecisionPolicy(
            reduce_dtype=torch.float32 if difference == "policy" else None
        )
        for module in model.a if difference == "units" else model.b, model:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        replicas.state.update(training_state(replicas.hsdp(model)))
        with raises_if(difference, errors.get(difference)):
            return train(replicas, model, 4, gate.admit(world, len(errors)))[-1]

    assert results([cluster.start(main, each) for each in (None, *errors)])[0] == (3, 1, True)


def test_a_layer_that_the_program_froze_meanwhile_is_frozen_in_a_newcomer(cluster, gate):
    def main(initial_size, starts_frozen=False):
        (model := Net()).first.requires_grad_(not starts_frozen)
        world = gate.join(initial_size)
        replicas, ddp = ddp_replicas(world, model, find_unused_parameters=True)

        def at(*here):
            gate.admit(world, 2)(*here)
            if here == ("start", 1):
                model.first.requires_grad_(False)

        assert train(replicas, ddp, 5, at)[-2:] == [(3, 3, True), (4, 3, True)]
        return [each.requires_grad for each in model.parameters()], snapshot(replicas.state)

    members = [cluster.start(main, *each) for each in [(1,), (None,), (None, True)]]
    first, *others = results(members)
    assert others == [first, first]


def test_newcomers_whose_weights_drift_cannot_outvote_the_run(cluster, gate):
    def main(initial_size):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 if initial_size else 0.2)
        replicas = Replicas(world := gate.join(initial_size))  # The optimizer is missing.
        ddp = replicas.ddp(model)
        with raises_if(not initial_size, r"drift from the others': step 3 changed .*model"):
            for step in replicas.steps(6):
                gate.admit(world, 2)("start", step)
                optimizer.zero_grad()
                loss_of(ddp(batch(step)[replicas.share(BATCH)])).backward()
                if replicas.commit():
                    optimizer.step()
        return replicas.step, len(mw.worlds())

    members = [cluster.start(main, size) for size in (1, None, None)]
    assert results(members) == [(6, 1), (4, 0), (4, 0)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replicas_may_round_differently(cluster, dtype):
    def main(world):
        torch.manual_seed(0)
        weight, gradient = nn.Parameter(torch.randn(64).to(dtype)), torch.randn(64).to(dtype)
        replicas = Replicas(world, {"weight": weight})

        def rounded(tensor):
            return tensor * (1 + world.rank * torch.finfo(dtype).eps)

        for _ in replicas.steps(40):
            weight.grad = rounded(gradient)
            assert replicas.commit()
            weight.data = rounded(weight.data - 1e-6 * weight.grad)
        return weight.tolist()

    first, second = cluster.run_world(main, 2)
    assert first != second


def test_two_models_of_one_shape_are_not_averaged_with_each_other(cluster):
    def main(world):
        rank, replicas = world.rank, Replicas(world)
        models = [replicas.ddp(nn.Linear(1, 1)) for _ in range(2)]

        def backward():
            for model in models[::-1] if rank == 0 else models:
                model(torch.ones(1)).backward()

        with raises_if(rank == 0, "averaged other gradients than the others"):
            return commit_one_step(replicas, backward)

    assert cluster.run_world(main, 3) == [None, [False, True], [False, True]]


def test_fsdp2_does_not_average_one_parameter_with_another(cluster):
    def main(world):
        rank, replicas, model = world.rank, Replicas(world), Symmetric()
        model.forward = model.b.forward if rank == 0 else model.a.forward
        replicas.hsdp(fully_shard(model, mesh=replicas.mesh("cpu", (3, 1), ("replicate", "shard"))))
        with raises_if(rank == 0, "averaged other gradients than the others"):
            return commit_one_step(replicas, lambda: model(batch(0)).sum().backward())

    assert cluster.run_world(main, 3) == [None, [False, True], [False, True]]


def test_the_first_replica_stops_alone_if_its_batch_size_is_the_odd_one(cluster):
    def main(world):
        replicas, size = Replicas(world), 8 if world.rank else 9
        with raises_if(size == 9, "a batch of 9 in step 0, but the others of 8"):
            return commit_one_step(replicas, lambda: replicas.share(size))

    assert cluster.run_world(main, 3) == [None, [False, True], [False, True]]


def test_survivors_of_a_failed_vote_commit_only_if_they_did_the_same():
    own = Status(SyncState.CURRENT, 5, True, 0, value=1)
    assert _status.should_commit(own, [own, own])
    assert not _status.should_commit(own, [own, own._replace(value=2)])
    assert not _status.should_commit(own, [own, own._replace(divergence=Divergence.DRIFT)])


def test_a_replica_that_was_just_healed_is_not_blamed_for_drift():
    senior = Status(SyncState.CURRENT, 5, True, 0, 5, divergence=Divergence.DRIFT, value=1)
    statuses = [
        senior,
        senior._replace(seniority=1, value=127),
        senior._replace(seniority=0, value=0),
    ]
    assert [_status.find_fault(each, statuses) is not None for each in statuses] == [
        False,
        True,
        False,
    ]


def test_a_newcomer_that_breaks_every_epoch_leaves(cluster, gate):
    def incumbent():
        replicas, ddp = ddp_replicas(world := gate.join(1))
        assert train(replicas, ddp, 5, gate.admit(world))[-1] == (4, 1, True)
        return snapshot(replicas.state)

    def newcomer():
        replicas, ddp = ddp_replicas(world := gate.join())

        def at(point, step):
            dist.all_reduce(torch.ones(1), group=world.group, async_op=True)

        with pytest.raises(ValueError, match=r"has left world 'dp', since 11 epochs.*all_reduce"):
            train(replicas, ddp, 5, at)

    assert_fault_free(results([cluster.start(incumbent), cluster.start(newcomer)])[:1], 5)


def test_an_initial_replica_with_another_number_of_micro_batches_leaves(cluster):
    def main(world):
        rank, replicas = world.rank, Replicas(world)
        ddp = replicas.ddp(nn.Linear(1, 1))
        with raises_if(rank == 0, "same collective calls"):
            for _ in replicas.steps(1):
                for _ in range(1 if rank else 2):
                    ddp(torch.ones(1)).backward()
                replicas.commit()
        return replicas.step

    assert cluster.run_world(main, 3) == [0, 1, 1]


@pytest.mark.parametrize("broken", ["donor", "newcomer"])
def test_a_state_dict_that_raises_stops_only_the_newcomer(cluster, gate, broken):
    finished = Flags()

    class Fragile(nn.Module):
        def state_dict(self):
            return {"inverse": 1 / self.divisor}

    def main(initial_size):
        fragile = Fragile()
        fragile.divisor = int(bool(initial_size) or broken == "donor")
        replicas = Replicas(world := gate.join(initial_size), {"fragile": fragile})
        if initial_size:
            for step in replicas.steps(4):
                fragile.divisor = int(broken == "newcomer")
                gate.admit(world)("start", step)
                assert replicas.commit()
            finished.set()
        else:
            with pytest.raises((ValueError, ZeroDivisionError), match="division by zero"):
                next(replicas.steps())
            finished.wait()  # The others must finish while this process is still alive.

    results([cluster.start(main, size) for size in (1, None)])


@forked
def test_state_that_is_sharded_over_the_replicas_is_refused():
    replicas = Replicas(solo_world())
    mesh = replicas.mesh("cpu", (1,), ("replicate",))
    replicas.state["table"] = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    with pytest.raises(TypeError, match=r"state\['table'\] is placed as .*Shard.*Replicate\(\)"):
        next(replicas.steps())


def test_state_does_not_go_to_the_member_that_inherits_a_rank(cluster):
    def main(world):
        rank, peer = world.rank, _transfer.Peer(world, world.epoch, 1)
        dist.barrier(world.group)
        if rank == 1:
            return world.destroy()
        until(lambda: world.departed)
        world.regroup()
        with pytest.raises(mw.BrokenWorldError, match="regrouped during a transfer"):
            peer.send(torch.ones(1)) if rank == 0 else dist.recv(torch.ones(1), 0, world.group)
        return None

    cluster.run_world(main, 3)


def test_a_transfer_raises_the_worlds_error_if_another_thread_leaves_as_a_piece_arrives(cluster):
    def main(world):
        peer, c10d = _transfer.Peer(world, 0, 1 - world.rank), dist.distributed_c10d
        if world.rank == 0:
            peer.send(torch.ones(1))
            return
        look_up = c10d.get_global_rank

        def leave_first(*arguments):
            c10d.get_global_rank = look_up
            world.destroy()
            return look_up(*arguments)

        c10d.get_global_rank = leave_first
        with pytest.raises(mw.BrokenWorldError):
            peer.recv(torch.ones(1))

    cluster.run_world(main, 2)
