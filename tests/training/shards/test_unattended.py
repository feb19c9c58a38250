"""`Shards` with checkpoints, hangs and signals, and its statistics."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint as dcp

import multiworld as mw
from multiworld.training import Checkpoints, Shards, _checkpoint_files

from harness import Flags
from training.runs import Net, in_subprocess, snapshot, solo_world
from training.shards import sharded
from training.shards.sharded import assert_fault_free, dies_at, fsdp, run, train
from training.unattended import LONG, logged, outlast_step_timeout, survivors

STORED = Path(__file__).parent.parent / "stored" / "shards-format-1"


@pytest.mark.parametrize(
    ("first", "second"),
    [((sharded.fsdp_over_tp, 4), (fsdp, 3)), ((sharded.zero, 2), (sharded.zero, 3))],
    ids=["fsdp", "zero"],
)
def test_a_checkpoint_resumes_at_another_size(cluster, tmp_path, first, second):
    def resume(build, size, steps):
        checkpoints = Checkpoints(tmp_path, every=100)
        return cluster.run_world(lambda w: run(w, build, steps, checkpoints=checkpoints), size)

    resume(*first, 2)
    committed, states = zip(*resume(*second, 4), strict=True)
    assert committed == ([(2, 3), (3, 3)],) * 3
    assert_fault_free(states, 4)

    def load_with_torch():
        prefix = "module." if first[0] is sharded.zero else ""
        weights = Net(5).state_dict(prefix=prefix)
        dcp.load({"model": weights}, checkpoint_id=tmp_path / "step-00000004", no_dist=True)
        return torch.cat([each.flatten() for each in weights.values()]).tolist()

    weights = in_subprocess(load_with_torch)
    assert weights == states[0][: len(weights)]


def test_the_stored_checkpoint_of_two_ranks_resumes_on_one(cluster, tmp_path):
    """It was written on torch 2.13. Never regenerate it."""
    folder = shutil.copytree(STORED, tmp_path / "run")
    resume = lambda: run(solo_world(), fsdp, 3, checkpoints=Checkpoints(folder))  # noqa: E731
    committed, state = cluster.start(resume).result()
    assert committed == [(2, 1)]
    assert_fault_free([state], 3)


def test_a_damaged_checkpoint_is_passed_over_and_another_models_is_refused(cluster, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    damaged = shutil.copytree(folder / "step-00000002", folder / "step-00000003")
    for path in damaged.glob("multiworld-*.json"):
        manifest = json.loads(path.read_text()) | {"step": 3}
        manifest["tensors"][-1][-1] += 1  # A checksum.
        path.write_text(json.dumps(manifest))

    def main():
        def wider(mesh):
            return sharded.shard_layers(Net(width=9), mesh)

        with solo_world() as world, pytest.raises(ValueError, match=r"has shape \[9, 6\] here"):
            run(world, wider, 4, checkpoints=Checkpoints(folder))
        return run(solo_world(), fsdp, 4, checkpoints=Checkpoints(folder))

    committed, state = cluster.start(main).result()
    assert committed == [(2, 1), (3, 1)]
    assert_fault_free([state], 4)


@pytest.mark.parametrize(("victims", "repeated"), [([1], [3]), ([1, 2], [2, 3])])
def test_the_disk_is_read_only_if_shards_are_gone(cluster, store, tmp_path, victims, repeated):
    def main(rank):
        world, reads = mw.create_world("test", rank, 3, store, arbiter="store"), []
        read = _checkpoint_files.read_manifest
        _checkpoint_files.read_manifest = lambda *args: (reads.append(args), read(*args))[1]
        shards = Shards(world, fsdp, checkpoints=Checkpoints(tmp_path, every=2))
        dies = dies_at("forward", 3, ranks=victims, shards=shards)

        def at(*here):
            shards._upkeep.end_loop()  # Waits for the save.
            dies(*here)

        with logged() as warnings:
            steps = [step for step, _ in train(shards, 4, at)]
        assert steps == [0, 1, 2, *repeated]
        has_warned = any("resumes from a checkpoint" in each for each in warnings)
        assert bool(reads) == has_warned == (len(victims) > 1)
        assert not any("was there before" in each for each in warnings)
        return snapshot(shards.state)

    assert_fault_free(survivors(cluster.start_ranks(main, 3)), 4)
    assert (tmp_path / "step-00000004").exists()


def test_going_back_behind_a_checkpoint_does_not_save_it_twice(cluster, tmp_path):
    def main():
        world = solo_world()
        shards = Shards(world, fsdp, every=10, checkpoints=Checkpoints(tmp_path, every=2))

        def at(*here):
            shards._upkeep.end_loop()
            if (*here, world.epoch) == ("applied", 3, 0):
                world.abort()

        with logged() as warnings:
            assert [step for step, _ in train(shards, 5, at)] == [0, 1, 2, 0, 1, 2, 3, 4]
        return [each for each in warnings if "broke" not in each]

    assert cluster.start(main).result() == []
    assert sorted(each.name[-1] for each in tmp_path.iterdir()) == ["2", "4", "5"]


@pytest.mark.parametrize(("build", "size"), [(fsdp, 3), (sharded.fsdp_over_tp, 4)])
def test_a_rank_that_hangs_is_dropped_and_a_busy_one_is_not(cluster, store, build, size):
    finished = Flags(size - 1)

    def main(rank):
        world = mw.create_world("test", rank, size, store, arbiter="store")
        shards = Shards(world, build, step_timeout=LONG)

        def at(*here):
            if (rank, *here) == (0, "forward", 0):
                with shards.busy():
                    outlast_step_timeout(world)
            if (*here, world.epoch) == ("forward", 1, 0):
                for each in world, *shards._progress._mesh_worlds():
                    each._core.watch_stalls(LONG, 1)  # Makes it report its progress often.
                shards._progress.mirrors.finish()
                if rank == size - 1:  # Each rank judges itself, so only this one needs less time.
                    shards._watchdog.timeout = 0.1
                    shards._watchdog.watch_parts(shards._progress._mesh_worlds())
                    finished.wait()

        if rank == size - 1:
            with pytest.raises(mw.EvictedError):
                train(shards, 2, at)
            return None
        assert train(shards, 2, at) == [(0, size), (1, size - 1)]
        state = snapshot(shards.state)
        finished.set(rank)
        return state

    assert_fault_free(cluster.run_ranks(main, size)[:-1], 2)


def test_more_ranks_than_copies_drain_at_no_cost_and_the_last_save(cluster, store, tmp_path):
    def main(rank):
        options = {"every": 100, "checkpoints": Checkpoints(tmp_path), "drain_on": signal.SIGTERM}
        shards = Shards(mw.create_world("test", rank, 4, store, arbiter="store"), fsdp, **options)

        def at(*here):
            if here == ("forward", 1 if rank in (1, 2) else 3):
                signal.raise_signal(signal.SIGTERM)

        committed = train(shards, 9, at)
        assert (shards.stats()["drained"], shards.stats()["drops"]) == (True, 0)
        return committed

    early, late = [(0, 4), (1, 4)], [(0, 4), (1, 4), (2, 2), (3, 2)]
    assert cluster.run_ranks(main, 4) == [late, early, early, late]
    resume = lambda: run(solo_world(), fsdp, 5, checkpoints=Checkpoints(tmp_path))  # noqa: E731
    committed, state = cluster.start(resume).result()
    assert committed == [(4, 1)]
    assert_fault_free([state], 5)


def test_the_slowest_rank_is_named(cluster, store):
    def main(rank):
        world = mw.create_world("test", rank, 2, store, arbiter="store", label=f"worker {rank}")
        shards = Shards(world, lambda mesh: {}, every=100)
        for _ in shards.steps(7):
            with shards.attempt():
                time.sleep(0.05 * (1 - rank))
                world.all_reduce(torch.zeros(1))
        return shards.stats()["slowest"]

    assert cluster.run_ranks(main, 2) == ["worker 0"] * 2
