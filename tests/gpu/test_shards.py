"""`Shards`, with models on GPUs."""

import pytest
import torch
import torch._dynamo  # Optimizers import it. Once here is faster than in every forked rank.
from torch.distributed import tensor as dtensor

import multiworld as mw
from multiworld.training import Checkpoints, Shards

from training.runs import snapshot
from training.shards import sharded
from training.shards.sharded import assert_fault_free, dies_at, train
from training.unattended import survivors


@pytest.mark.parametrize(("build", "size"), [(sharded.fsdp_over_tp, 4), (sharded.zero, 3)])
def test_the_survivors_reshard_and_a_smaller_world_resumes(gpus, cluster, tmp_path, build, size):
    store = cluster.start_store()

    def run(name, size, steps, victims):
        def main(rank, device):
            world = mw.create_world(name, rank, size, store, device=device)
            shards = Shards(world, build, checkpoints=Checkpoints(tmp_path))
            committed = train(shards, steps, dies_at("forward", 1, ranks=victims, shards=shards))
            assert {each.device for each in shards.state["model"].parameters()} == {device}
            final = snapshot(shards.state)
            if size == 1:
                next(shards.state["model"].parameters()).data.neg_()
                with pytest.raises(ValueError, match="changed between two loops"):
                    train(shards, steps + 1)
            return committed, final

        return zip(*survivors(gpus.start_ranks(main, size)), strict=True)

    committed, states = run("first", size, 2, [1])
    assert committed == ([(0, size), (1, size - 1)],) * (size - 1)
    assert_fault_free(states, 2)
    committed, states = run("second", 1, 3, [])
    assert committed == ([(2, 1)],)
    assert_fault_free(states, 3)


def test_mixed_precision_ends_with_the_same_bits_after_a_failure_in_backward(gpus, cluster):
    store = cluster.start_store()

    def main(rank, device):
        def run(name):
            world = mw.create_world(name, rank, 2, store, device=device)
            shards = Shards(world, sharded.mixed_precision)

            def at(*here):
                if (name, rank, world.epoch, *here) == ("faulty", 0, 0, "start", 1):
                    shards.state["model"].second.register_full_backward_hook(
                        lambda *_: world.abort()
                    )

            train(shards, 3, at)
            return world.epoch, snapshot(shards.state)

        return run("faulty"), run("reference")

    for faulty, (_, expected) in gpus.run_ranks(main, 2):
        assert faulty == (1, expected)


def test_mirrors_and_resharding_take_no_memory_on_the_gpu(gpus, cluster):
    store, rows = cluster.start_store(), 6

    def build(mesh):
        return {
            "weights": dtensor.zeros(rows, 2**16, device_mesh=mesh, placements=[dtensor.Shard(0)])
        }

    def main(rank, device):
        shards = Shards(mw.create_world("test", rank, 3, store, device=device), build)
        at, peaks = dies_at(2, ranks=[0], shards=shards), {}
        for step in shards.steps(4):
            with shards.attempt():
                shards.state["weights"].to_local().add_(1)
                peaks[shards.size] = torch.cuda.max_memory_allocated(device)
                at(step)
        assert shards.state["weights"].to_local().cpu().eq(4).all()
        assert all(
            each.own.memory.as_bytes().is_pinned() for each in shards._progress.mirrors._kept
        )
        return peaks

    for peaks in survivors(gpus.start_ranks(main, 3)):
        for size, peak in peaks.items():
            assert 0 <= peak - rows * 2**18 // size < 2**16


def test_a_changed_non_persistent_buffer_comes_back_to_its_gpu(gpus, cluster):
    store = cluster.start_store()

    def main(rank, device):
        def build(mesh):
            model = torch.nn.Module()
            for name in "seen", "constant":  # They are large enough to be hashed on the GPU.
                model.register_buffer(name, torch.zeros(2**15, device=device), persistent=False)
            return {"model": model}

        shards = Shards(world := mw.create_world("test", rank, 1, store, device=device), build)
        for step in shards.steps(3):
            with shards.attempt():
                shards.state["model"].seen = shards.state["model"].seen + 1
                if (step, world.epoch) == (2, 0):
                    world.abort()
        seen, mirrored = shards.state["model"].seen, shards._progress.mirrors._kept[-1].own.memory
        return seen.device == device, seen.cpu().unique().tolist(), mirrored.size

    assert gpus.run_ranks(main, 1) == [(True, [3], 2**17)]
