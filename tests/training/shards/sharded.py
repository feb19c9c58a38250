"""The problem of `training.runs`, sharded in several ways, and a loop that takes faults."""

import pytest
import torch
import torch.distributed.tensor.parallel as tp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate
from torch.nn.parallel import DistributedDataParallel

import multiworld as mw
from multiworld._extension import C
from multiworld.training import Shards

from harness import die
from training.runs import BATCH, Net, apply, batch, fault_free, loss_of, snapshot, training_state

_WEIGHTS = sum(each.numel() for each in Net().parameters())


def shard_layers(model, mesh, **options):
    for module in *model.children(), model:
        fully_shard(module, mesh=mesh, **options)
    return training_state(model)


def world_of(mesh):
    return mw.world_of(mesh.get_group())


def new_net(mesh, seed=None):
    """Only the first members get the weights of the reference, so a later state must be loaded."""
    return Net(world_of(mesh).epoch if seed is None else seed).to(mesh.device_type)


def fsdp(mesh, seed=None, **options):
    return shard_layers(new_net(mesh, seed), mesh, **options)


def mixed_precision(mesh):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    return fsdp(mesh, mp_policy=policy)


def hsdp(mesh):
    shards = 1 if mesh.size() % 2 else 2
    shape, names = (mesh.size() // shards, shards), ("replicate", "shard")
    return shard_layers(new_net(mesh), world_of(mesh).mesh(mesh.device_type, shape, names))


def fsdp_over_tp(mesh):
    """An odd number of ranks does without tensor parallelism."""
    if mesh.size() % 2:
        return fsdp(mesh)
    model = new_net(mesh)
    grid = world_of(mesh).mesh(mesh.device_type, (mesh.size() // 2, 2), ("dp", "tp"))
    plan = {"first": tp.ColwiseParallel(), "second": tp.RowwiseParallel()}
    plan["last"] = tp.ColwiseParallel(output_layouts=Replicate())
    tp.parallelize_module(model, grid["tp"], plan)
    return shard_layers(model, grid["dp"])


def zero(mesh):
    group = mesh.get_group()
    model = DistributedDataParallel(new_net(mesh), process_group=group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, group, lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 3 / (3 + step))
    return {"model": model, "optimizer": optimizer, "lr": scheduler}


def train(shards, steps, at=lambda point, step: None):
    """Trains, calling `at(point, step)` on the way. Returns (step, size) of each committed step."""
    committed = []
    for step in shards.steps(steps):
        with shards.attempt():
            state = shards.state
            at("start", step)
            state["optimizer"].zero_grad()
            samples = batch(step)[shards.share(BATCH)].to(next(state["model"].parameters()).device)
            loss = loss_of(state["model"](samples))
            at("forward", step)
            loss.backward()
            at("backward", step)
            apply(state)
            at("applied", step)
        if shards.step > step:
            committed.append((step, shards.size))
    return committed


def dies_at(*where, ranks, shards):
    """Returns an `at` that kills the processes that have these ranks now.

    All first wait there for the last snapshot and for each other, so that the outcome is certain.
    """
    is_victim, epoch = shards.rank in ranks, shards._world.epoch

    def at(*here):
        if here == where and shards._world.epoch == epoch:
            shards._progress.mirrors.finish()
            if is_victim:
                die()

    return at


def run(world, build, steps, dies=None, ranks=(), **options):
    """Returns the committed steps and the final state."""
    shards = Shards(world, build, **options)
    at = dies_at(*dies or (), ranks=ranks, shards=shards)
    return train(shards, steps, at), snapshot(shards.state)


def assert_fault_free(states, steps):
    """A state under ZeRO has no moments, but wrong ones would have changed its weights."""
    expected = fault_free(steps)
    for state in states:
        wanted = expected if len(state) == len(expected) else expected[:_WEIGHTS] + expected[-1:]
        assert state == pytest.approx(wanted, rel=1e-7, abs=1e-10)


def spares_of(store, name):
    record = mw.connect_store(store).get(C.RECORD_PREFIX + name)
    return C.describe_record(record)["spares"]
