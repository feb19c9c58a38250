"""Hangs, skips, draining and `Checkpoints`, with models on GPUs."""

import contextlib
import signal

import pytest
import torch
import torch._dynamo  # Optimizers import it. Once here is faster than in every forked rank.
import torch.distributed as dist

import multiworld as mw
from multiworld.training import Checkpoints, Replicas

from harness import Flags, free_address
from training.runs import Net, assert_fault_free, join, snapshot, train, training_state
from training.unattended import LONG, after_steps, shorten_step_timeout


def ddp_on(device, world, seed=0, **options):
    model = Net(seed).to(device)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    replicas = Replicas(world, training_state(model), **options)
    return replicas, replicas.ddp(model)


def test_a_replica_that_hangs_is_dropped_and_one_that_waits_on_its_gpu_is_not(gpus):
    finished = Flags(2)

    def main(world, device):
        rank, (replicas, model) = world.rank, ddp_on(device, world, step_timeout=LONG)

        def at(*here):
            if (rank, *here) == (2, "forward", 1):
                shorten_step_timeout(world)
                finished.wait()
            if (rank, *here) == (1, "backward", 1):
                torch.cuda.current_stream().synchronize()

        if rank == 2:
            with pytest.raises(mw.EvictedError):
                train(replicas, model, 3, at)
            return None
        assert train(replicas, model, 3, at)[1:] == [(1, 3, False), (1, 2, True), (2, 2, True)]
        finished.set(rank)
        return snapshot(replicas.state)

    assert_fault_free(gpus.run_world(main, 3)[:2], 3)


def test_a_replica_whose_shards_use_torchs_nccl_is_dropped_whole(gpus, cluster):
    """The shards then agree on whom to drop in CUDA tensors, on a thread of their own."""
    store, addresses, finished = cluster.start_store(), [free_address(), free_address()], Flags(2)

    def main(rank, device):
        replica, shard = divmod(rank, 2)
        dist.init_process_group("nccl", f"tcp://{addresses[replica]}", rank=shard, world_size=2)
        world = join(store, 2, f"shard{shard}", join_timeout=LONG)
        replicas = Replicas(world, step_timeout=LONG)
        replicas.mesh("cuda", (2, 2), ("replicate", "shard"))
        for _ in replicas.steps(2):
            if rank == 3:
                shorten_step_timeout(world)
                finished.wait()
            with contextlib.suppress(mw.BrokenWorldError):
                dist.barrier(world.group)
            replicas.commit()
        finished.set(shard)
        return replicas.size

    assert gpus.results(gpus.start_ranks(main, 4)[:2]) == [1, 1]


def test_a_run_skips_a_step_is_drained_and_resumes(gpus, tmp_path):
    def main(world, device):
        checkpoints = Checkpoints(tmp_path, every=1)
        options = {"checkpoints": checkpoints, "drain_on": signal.SIGTERM}
        replicas, model = ddp_on(device, world, 2 - world.size, **options)
        commit, rank, size = replicas.commit, world.rank, world.size
        replicas.commit = lambda: commit(
            torch.tensor((rank, replicas.step) != (1, 1), device=device)
        )

        def at(*here):
            if (size, *here) == (2, "start", 2):
                signal.raise_signal(signal.SIGTERM)

        attempts = train(replicas, model, 5, at)
        moments = replicas.state["optimizer"].state.values()
        assert {each["exp_avg"].device for each in moments} == {device}
        return [committed for *_, committed in attempts], snapshot(replicas.state)

    assert [each[0] for each in gpus.run_world(main, 2)] == [[True, False, True]] * 2
    ((commits, final),) = gpus.run_world(main, 1)
    assert commits == [True, True]
    assert final == pytest.approx(after_steps([0, 2, 3, 4]), rel=1e-7, abs=1e-10)
