"""Objects that are sharded over a world raise once a regroup has changed the world's ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import always_wrap_policy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial

import multiworld as mw

from clients.settings import mlp, random
from harness import Flags, die, free_address, results, until

STALE = "from before world .* regrouped"


def sharded(mesh):
    model = mlp()
    for module in model[0], model:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def is_correct(model):
    with torch.no_grad():
        return model(random(0, 2, 6)).allclose(mlp()(random(0, 2, 6)))


def sum_of_ones(mesh):
    return (DTensor.from_local(torch.ones(1), mesh, [Partial()]) * 1).full_tensor().item()


def test_after_a_shrink_on_every_kind_of_mesh(cluster):
    address, store, ready = free_address(), cluster.start_store(), Flags(3)

    def main(rank):
        options = mw.Options(arbiter="majority")
        dist.init_process_group(
            "multiworld", f"tcp://{address}", rank=rank, world_size=3, pg_options=options
        )
        default, world = mw.world_of(), mw.create_world("own", rank, 3, store)
        meshes = [
            world.mesh("cpu"),
            default.mesh("cpu"),
            init_device_mesh("cpu", (3,)),
            DeviceMesh.from_group(world.group, "cpu", mesh_dim_names=("own",)),
        ]
        models = [sharded(mesh) for mesh in meshes]
        wrapping = {"auto_wrap_policy": always_wrap_policy, "device_id": torch.device("cpu")}
        models.append(FullyShardedDataParallel(mlp(), world.group, **wrapping))
        optimizer = ZeroRedundancyOptimizer(mlp().parameters(), torch.optim.SGD, lr=0.1)
        kept = meshes[0].get_group()
        assert all(is_correct(model) for model in models)
        assert [sum_of_ones(mesh) for mesh in meshes] == [3] * 4
        ready.barrier(rank)
        if rank == 1:
            die()
        for each in default, world:
            until(lambda each=each: each.error)
            each.regroup()

        for model in models:
            with pytest.raises(ValueError, match=f"{STALE}: it had 3 members and has 2"):
                is_correct(model)
        for mesh in meshes:
            with pytest.raises(ValueError, match=f"{STALE}|to have 3 members"):
                sum_of_ones(mesh)
        with pytest.raises(ValueError):  # noqa: PT011 (The message is torch's.)
            optimizer.step()
        with pytest.raises(ValueError, match=STALE):
            kept.allreduce([torch.ones(1)])

        assert is_correct(sharded(world.mesh("cpu")))
        assert is_correct(sharded(None))
        dist.barrier()
        return world.error, default.error

    assert results(cluster.start_ranks(main, 3)[::2]) == [(None, None)] * 2


@pytest.mark.parametrize("victim", [1, 2])
def test_after_a_replacement_it_depends_on_whether_a_survivor_has_moved(cluster, victim):
    """Rank 0 keeps its rank either way, and must not wait for a peer whose call has raised."""
    address, ready = cluster.start_store(), Flags(3)

    def torch_mesh(world):
        with world.as_default():
            return DeviceMesh.from_group(world.group, "cpu")

    def check_new_meshes(world):
        with world.as_default():
            assert sum_of_ones(torch_mesh(world)) == 3
        assert sum_of_ones(world.mesh("cpu")) == 3
        return is_correct(sharded(world.mesh("cpu")))

    def initial_member(rank):
        world = mw.create_world("test", rank, 3, address)
        model = sharded(mesh := world.mesh("cpu"))
        assert sum_of_ones(mesh) == 3
        assert is_correct(model)
        assert check_new_meshes(world)
        ready.barrier(rank)
        if rank == victim:
            die()
        until(lambda: world.error)
        while world.epoch == 0 or world.size < 3:
            world.regroup()
        if victim == 2:
            assert is_correct(model)
        else:
            with pytest.raises(ValueError, match=f"{STALE}: rank 2 has become rank 1"):
                is_correct(model)
            with pytest.raises(ValueError, match="make a new one"):
                sum_of_ones(mesh)
        return check_new_meshes(world)

    def newcomer():
        ready.wait()
        world = mw.join_world("test", address)
        while world.size < 3:
            world.regroup()
        assert victim == 1 or is_correct(sharded(world.mesh("cpu")))
        return check_new_meshes(world)

    members = cluster.start_ranks(initial_member, 3)
    members.pop(victim).status()
    assert results([*members, cluster.start(newcomer)]) == [True] * 3
