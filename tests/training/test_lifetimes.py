"""The worlds, callbacks and hooks that `Replicas` creates inherit settings and do not leak."""

import gc
import os
import weakref

import torch.distributed as dist

import multiworld as mw
from multiworld.training import Replicas

from clients.settings import forked
from training.runs import Net


@forked
def test_the_world_inside_a_mesh_has_the_settings_and_the_lifetime_of_the_elastic_one():
    world = mw.create_world("dp", 0, 1, dist.HashStore(), secret="s", transport="tcp", timeout=9)
    os.environ.update(MULTIWORLD_MIN_SIZE="2", MULTIWORLD_TRANSPORT="host")
    mesh = Replicas(world).mesh("cpu", (1, 1), ("replicate", "shard"))
    assert mw.world_of(mesh.get_group("shard"))._settings == world._settings
    world.abort()
    world.regroup()
    dist.barrier(mesh.get_group("shard"))
    world.destroy()
    assert mw.worlds() == []


def test_a_replica_that_joins_again_and_again_leaves_no_callbacks(cluster):
    def main(replica):
        callbacks, on_broken, references = [], replica.on_broken, []
        replica.on_broken = lambda callback: (callbacks.append(callback), on_broken(callback))
        for _ in range(3):
            with mw.create_world("dp", 0, 1, dist.HashStore()) as world:
                replicas = Replicas(world, replica=replica)
                replicas.mesh("cpu", (1, 2), ("replicate", "shard"))
                references.append(weakref.ref(replicas._shards))
        del replicas
        gc.collect()
        return len(callbacks), [each() for each in references]

    assert cluster.run_world(main, 2) == [(1, [None] * 3)] * 2


@forked
def test_ddp_leaves_no_hooks_on_the_parameters():
    model, world = Net(), mw.create_world("dp", 0, 1, dist.HashStore())
    (replicas := Replicas(world)).ddp(model)
    for _ in replicas.steps(1):
        if world.epoch < 3:
            world.abort()
        replicas.commit()
    assert len(model.last.bias._post_accumulate_grad_hooks) == 1
    del replicas
    gc.collect()
    assert not model.last.bias._post_accumulate_grad_hooks
