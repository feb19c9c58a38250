"""Non-persistent buffers come back if training has changed them, and are otherwise built anew."""

import pytest
import torch
from torch import nn
from torch.distributed import tensor as dtensor

import multiworld as mw
from multiworld.training import Checkpoints, Shards

from clients.settings import forked
from training.runs import solo_world
from training.shards.sharded import dies_at
from training.unattended import logged, survivors


class Buffered(nn.Module):
    def __init__(self, **buffers):
        super().__init__()
        self.length = 4  # That of `table`, which is a cache.
        zero = torch.zeros(())
        usual = {"seen": zero, "table": torch.arange(4), "queue": None, "once": torch.ones(())}
        for name, value in (usual | buffers).items():
            self.register_buffer(name, value, persistent=False)
        self.alias = zero

    def forward(self, length):
        if length != self.length:
            self.length, self.table = length, torch.arange(length)
        self.alias += 1
        news = [self.table.sum()[None] + (self.once is not None)]
        self.queue, self.once = torch.cat(news if self.queue is None else [self.queue, *news]), None


@pytest.mark.parametrize("source", ["mirrors", "checkpoint"])
def test_changed_buffers_come_back(cluster, tmp_path, source):
    def run(world, steps):
        checkpoints = Checkpoints(tmp_path) if source == "checkpoint" else None
        shards = Shards(world, lambda mesh: {"model": Buffered()}, checkpoints=checkpoints)
        for step in shards.steps(steps):
            with shards.attempt():
                shards.state["model"]([3, 2, 4, 4][step])
                if (source, step, world.epoch) == ("mirrors", 2, 0):
                    world.abort()
        model = shards.state["model"]
        return model.seen.item(), model.queue.tolist(), list(model.state_dict())

    def main():
        if source == "checkpoint":
            with solo_world() as world:
                run(world, 2)
        return run(solo_world(), 4)

    assert cluster.start(main).result() == (4, [4, 1, 6, 6], [])


def test_buffers_that_depend_on_the_mesh_follow_it(cluster, store):
    def build(mesh):
        model = Buffered(
            size=torch.tensor(mesh.size()),
            sharded=dtensor.zeros(2, device_mesh=mesh, placements=[dtensor.Shard(0)]),
        )
        return {"model": model, "other": Buffered(scratch=torch.zeros(mesh.size()))}

    def main(rank):
        shards = Shards(mw.create_world("test", rank, 2, store, arbiter="store"), build)
        at = dies_at(1, ranks=[1], shards=shards)
        for step in shards.steps(2):
            with shards.attempt():
                at(step)
                model, other = shards.state["model"], shards.state["other"]
                other.scratch.fill_(1)
                if rank == 1:
                    model.sharded.to_local().add_(1)
        return model.size.item(), model.sharded.to_local().tolist(), other.scratch.tolist()

    assert survivors(cluster.start_ranks(main, 2)) == [(1, [0, 1], [1])]


@forked
def test_a_buffer_that_build_draws_anew_is_named():
    def build(mesh):
        model = Buffered(drawn=torch.rand(4), trained=torch.rand(4), constant=torch.ones(4))
        return {"model": model}

    world = solo_world()
    shards = Shards(world, build)
    with logged() as messages:
        for step in shards.steps(3):
            with shards.attempt():
                shards.state["model"].trained.add_(1)
                if (step, world.epoch) == (2, 0):
                    world.abort()
    (message,) = [each for each in messages if "non-persistent" in each]
    assert "new values to the non-persistent buffers model.drawn. If they are random" in message


@forked
def test_an_evaluation_between_two_loops_may_fill_a_cache():
    shards = Shards(solo_world(), lambda mesh: {"model": Buffered()})
    for total in 1, 2:
        for _ in shards.steps(total):
            with shards.attempt():
                pass
        shards.state["model"](8)
