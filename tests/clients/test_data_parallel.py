"""DDP, ZeRO and FSDP1 in every setting, compared with one process that sees all the data."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import multiworld as mw

from clients.settings import (
    SETTINGS,
    assert_same_weights,
    mlp,
    needs_default,
    random,
    run_in,
    train,
    trained_alone,
)
from harness import Flags, blame, broken_by, die, free_address, results


def plain(world, group):
    # Each rank starts from different weights, and small buckets are rebuilt in the second step.
    model = DDP(mlp(seed=world.rank), process_group=group, bucket_cap_mb=1e-4)
    assert_same_weights(train(model, world.rank, world.size), trained_alone(mlp()))


def comm_hooks(world, group):
    exact_low_rank = powerSGD_hook.PowerSGDState(
        group, matrix_approximation_rank=8, start_powerSGD_iter=2, min_compression_rate=0
    )
    for state, hook, error in [
        (group, default_hooks.allreduce_hook, 1e-6),
        (group, default_hooks.fp16_compress_hook, 1e-3),
        (exact_low_rank, powerSGD_hook.powerSGD_hook, 1e-3),
    ]:
        model = DDP(mlp(), process_group=group)
        model.register_comm_hook(state, hook)
        train(model, world.rank, world.size)
        assert_same_weights(model, trained_alone(mlp()), atol=error, rtol=0)


class Branches(nn.ModuleList):
    def forward(self, x, branch):
        return self[branch](x).square().mean()


def unused_parameters(world, group):
    reference = Branches(mlp(seed) for seed in range(world.size + 1))
    model = DDP(copy.deepcopy(reference), process_group=group, find_unused_parameters=True)
    model(random(0, 4, 6), world.rank).backward()
    sum(reference(random(0, 4, 6), rank) / world.size for rank in range(world.size)).backward()
    assert model.module[world.size][0].weight.grad is None
    assert_same_gradients(model, reference)


def assert_same_gradients(model, reference):
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))


def no_sync(world, group):
    model, reference = DDP(mlp(), process_group=group), mlp()
    before = world.stats()["collectives"]
    with model.no_sync():
        model(random(world.rank, 4, 6)).sum().backward()
    assert world.stats()["collectives"] == before
    model(random(10 + world.rank, 4, 6)).sum().backward()
    for seed in (*range(world.size), *range(10, 10 + world.size)):
        (reference(random(seed, 4, 6)).sum() / world.size).backward()
    assert_same_gradients(model, reference)


def sparse_gradients(world, group):
    reference = nn.Embedding.from_pretrained(random(0, 9, 3), freeze=False, sparse=True)
    model = DDP(copy.deepcopy(reference), process_group=group)
    words = [torch.arange(rank, 2 * rank + 2) for rank in range(world.size)]
    model(words[world.rank]).square().sum().backward()
    (reference(torch.cat(words)).square().sum() / world.size).backward()
    assert model.module.weight.grad.is_sparse
    torch.testing.assert_close(
        model.module.weight.grad.to_dense(), reference.weight.grad.to_dense()
    )


def uneven_inputs(world, group):
    model = DDP(mlp(), process_group=group)
    with needs_default(world), Join([model]):
        for _ in range(world.rank + 1):
            model.zero_grad()
            model(random(0, 4, 6)).sum().backward()
    if world.rank == world.size - 1:
        reference = mlp()
        (reference(random(0, 4, 6)).sum() / world.size).backward()
        assert_same_gradients(model, reference)


def zero_optimizer(world, group):
    model = DDP(mlp(), process_group=group)
    with needs_default(world):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.1)
    model(random(100, 12, 6).chunk(world.size)[world.rank]).square().mean().backward()
    optimizer.step()
    assert_same_weights(model, trained_alone(mlp(), steps=range(1)))


def fsdp1(world, group):
    model = FullyShardedDataParallel(mlp(), group, device_id=torch.device("cpu"))
    train(model, world.rank, world.size)
    assert sum(p.numel() for p in model.parameters()) < sum(p.numel() for p in mlp().parameters())
    with FullyShardedDataParallel.summon_full_params(model):
        assert_same_weights(model, trained_alone(mlp()))


CLIENTS = [
    plain,
    comm_hooks,
    unused_parameters,
    no_sync,
    sparse_gradients,
    uneven_inputs,
    zero_optimizer,
    fsdp1,
]


@pytest.mark.parametrize("setting", SETTINGS)
def test_data_parallel(cluster, setting):
    run_in(cluster, setting, lambda *args: [client(*args) for client in CLIENTS], 3)


def test_two_worlds_train_independently_and_one_outlives_the_other(cluster):
    address, may_die = free_address(), Flags()

    def hub():
        left, right = (mw.create_world(name, 0, 2, address) for name in ("left", "right"))
        models = [DDP(mlp(i), process_group=w.group) for i, w in enumerate((left, right))]
        for step in range(2):
            for model in models:
                train(model, 0, 2, [step])
        assert_same_weights(models[0], trained_alone(mlp(0), steps=range(2)))
        may_die.set()
        assert blame(broken_by(train, models[0], 0, 2, [2])) == ("exited", (1,))
        train(models[1], 0, 2, range(2, 5))
        assert right.error is None
        assert_same_weights(models[1], trained_alone(mlp(1), steps=range(5)))

    def spoke(name, steps):
        world = mw.create_world(name, 1, 2, address)
        train(DDP(mlp(9), process_group=world.group), 1, 2, range(steps))
        if name == "left":
            may_die.wait()
            die()

    cluster.start(spoke, "left", 2)
    results([cluster.start(hub), cluster.start(spoke, "right", 5)])


def test_sparse_all_reduce():
    def entries(rank):  # Rank 0 has no entries, and the others repeat an index.
        indices = torch.tensor([[1] * rank + [rank] * rank], dtype=torch.long)
        return torch.sparse_coo_tensor(
            indices, random(rank, 2 * rank, 2), (4, 2), check_invariants=True
        )

    def member(world):
        total, mean = entries(world.rank), entries(world.rank)
        dist.all_reduce(total, group=world.group)
        dist.all_reduce(mean, dist.ReduceOp.AVG, world.group, async_op=True).get_future().wait()
        with pytest.raises(ValueError, match="SUM or AVG"):
            dist.all_reduce(entries(1), dist.ReduceOp.MAX, world.group)
        dist.barrier(world.group)
        error = broken_by(
            dist.all_reduce, torch.ones(2 + world.rank).to_sparse(), group=world.group
        )
        assert blame(error) == ("mismatch", (0, 1))
        assert "sparse float32[2]" in str(error)
        return total.to_dense(), mean.to_dense()

    outcomes = mw.testing.run_ranks(member, 3)
    expected = sum(entries(rank).to_dense() for rank in range(3))
    for total, mean in outcomes:
        assert torch.equal(total, outcomes[0][0])
        torch.testing.assert_close((total, mean), (expected, expected / 3))
