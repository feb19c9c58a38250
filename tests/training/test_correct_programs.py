"""The comparisons between replicas let unusual but correct programs run."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from multiworld.training import Replicas, _status
from multiworld.training._status import Divergence, Status, SyncState

from clients.settings import full_tensor
from harness import results
from training.runs import BATCH, Net, batch, in_subprocess, loss_of


def weights(model):
    return [x for each in model.parameters() for x in full_tensor(each.detach()).flatten().tolist()]


def freeze_at_first(model, step):
    model.requires_grad_(True)
    model.first.requires_grad_(step in (1, 2, 4))


def freeze_between_steps(model, step):
    """Imitates a GAN, in which each model needs gradients only during its own phase."""
    model.requires_grad_(step >= 0)


@pytest.mark.parametrize("schedule", [freeze_at_first, freeze_between_steps])
def test_layers_may_be_unfrozen_after_they_were_wrapped(cluster, gate, schedule):
    def run(model, forward, steps, share=lambda size: slice(None), commit=lambda: True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule(model, -1)
        for step in steps:
            optimizer.zero_grad()
            schedule(model, step)
            loss_of(forward(batch(step)[share(BATCH)])).backward()
            schedule(model, -1)
            assert commit()
            optimizer.step()
        return weights(model)

    def main(initial_size):
        replicas = Replicas(world := gate.join(initial_size))
        ddp = replicas.ddp(model := Net(), find_unused_parameters=True)
        steps = (gate.admit(world)("start", step) or step for step in replicas.steps(5))
        return run(model, ddp, steps, replicas.share, replicas.commit)

    first, second = results([cluster.start(main, size) for size in (1, None)])
    assert first == second == pytest.approx(in_subprocess(lambda: run(net := Net(), net, range(5))))


def test_one_replica_may_change_its_weights_to_evaluate(cluster):
    """LoRA merges its adapters in `eval()`, and `train()` takes them out again, up to rounding."""

    def main(world):
        start = torch.tensor([1e-4, 2e-4, 3e-4, 0.5])
        weight, adapter = nn.Parameter(start.clone(), requires_grad=False), 0.1 * world.rank
        replicas = Replicas(world, {"weight": weight})
        for step in replicas.steps(3):
            weight -= adapter * bool(step)
            assert replicas.commit()
            weight += adapter
        return replicas.step, (weight - adapter).equal(start)

    assert cluster.run_world(main, 2) == [(3, True), (3, False)]


def test_a_replica_that_only_rounds_differently_is_not_blamed_for_anothers_drift():
    status = Status(SyncState.CURRENT, 5, True, 0, 5, divergence=Divergence.DRIFT)
    statuses = [status._replace(value=position) for position in (127, 1, 2, 4)]
    assert [_status.find_fault(each, statuses) is not None for each in statuses] == [
        True,
        False,
        False,
        False,
    ]


class Regularized(Net):
    def forward(self, x):
        return loss_of(super().forward(x)) + self.first.weight.square().sum()


@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_empty_share_adds_nothing_to_accumulated_gradients(cluster, is_sharded):
    def main(world):
        replicas, model = Replicas(world), Regularized()
        if is_sharded:
            mesh = replicas.mesh("cpu", (2, 1), ("replicate", "shard"))
            wrapped = replicas.hsdp(fully_shard(model, mesh=mesh["shard"]))
        else:
            wrapped = replicas.ddp(model)
        for _ in replicas.steps(2):
            model.zero_grad()
            for index, micro in enumerate(batch(0).split([4, 1, 5, 1])):
                if is_sharded:
                    model.set_requires_gradient_sync(index == 3)
                with contextlib.nullcontext() if is_sharded or index == 3 else wrapped.no_sync():
                    (wrapped(micro[replicas.share(len(micro))]) * len(micro) / BATCH).backward()
            assert replicas.commit()
        return full_tensor(model.first.weight.grad).flatten().tolist()

    def expected():
        (model := Regularized())(batch(0)).backward()
        return model.first.weight.grad.flatten().tolist()

    assert cluster.run_world(main, 2) == [pytest.approx(in_subprocess(expected))] * 2
