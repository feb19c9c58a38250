"""DTensors whose mesh has only some of the ranks are never mixed with others of their name."""

import pytest
from torch import nn
from torch.distributed.fsdp import fully_shard

import multiworld as mw
from multiworld.training import Checkpoints, Shards
from multiworld.training._shards.messages import gather
from multiworld.training._shards.plan import plan_load
from multiworld.training._snapshot import Snapshot

from training.runs import solo_world
from training.shards.sharded import dies_at, world_of
from training.unattended import survivors


def expert(mesh, key="expert", value=1.0):
    """Every rank is a sub-mesh of its own."""
    grid = world_of(mesh).mesh("cpu", (mesh.size(), 1), ("ep", "dp"))
    model = nn.Linear(2, 2, bias=False)
    nn.init.constant_(model.weight, value)
    return {key: fully_shard(model, mesh=grid["dp"])}


def add(shards, steps, amount, at=lambda step: None):
    for step in shards.steps(steps):
        with shards.attempt():
            at(step)
            shards.state["expert"].weight.data += amount
    return shards.state["expert"].weight.to_local()[0, 0].item()


@pytest.mark.parametrize("differing", ["values", "names"])
def test_experts_and_stages_are_refused_at_the_start(cluster, differing):
    def main(world):
        options = {"value": world.rank} if differing == "values" else {"key": str(world.rank)}
        with pytest.raises(ValueError, match=r"\['weight'\] is a DTensor over only 1 of 2 ranks"):
            next(Shards(world, lambda mesh: expert(mesh, **options)).steps())

    cluster.run_world(main, 2)


@pytest.mark.parametrize("are_copies", [True, False])
def test_only_copies_are_resharded(cluster, store, are_copies):
    def main(rank):
        shards = Shards(mw.create_world("test", rank, 2, store, arbiter="store"), expert)
        try:
            return add(shards, 2, 1 if are_copies else rank, dies_at(1, ranks=[1], shards=shards))
        except ValueError as error:
            return str(error)

    (result,) = survivors(cluster.start_ranks(main, 2))
    assert result == 3 if are_copies else "is a DTensor over only 1 of 2 ranks" in result


def test_those_that_have_come_to_differ_are_loaded_only_by_the_same_ranks(cluster, tmp_path):
    def main(world):
        shards = Shards(world, expert, checkpoints=Checkpoints(tmp_path))
        value = add(shards, 1, world.rank)
        manifests = gather(world, shards._state.capture(Snapshot()))
        plan = plan_load(shards._state, manifests, nearby=[1 - world.rank])
        return value, [each.source.part for each in plan.reads]

    def resume_alone():
        with pytest.raises(ValueError, match=r"is a DTensor over only 1 of 2 ranks"):
            add(Shards(solo_world(), expert, checkpoints=Checkpoints(tmp_path)), 2, 0)

    assert cluster.run_world(main, 2) == [(1, [0]), (2, [1])]
    cluster.start(resume_alone).result()
