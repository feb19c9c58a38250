"""What mirrors cost in memory, and that they travel while the next step runs."""

import threading

import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.multiprocessing.reductions import StorageWeakRef

import multiworld as mw
from multiworld.training import Shards
from multiworld.training._shards import mirrors

from harness import die, memory
from training.runs import in_subprocess, solo_world
from training.unattended import survivors

MIB = 2**20


def test_a_rank_needs_its_shard_and_four_times_that_also_while_it_reshards(cluster, store):
    whole = 192 * MIB

    def main(rank):
        world, size = mw.create_world("test", rank, 4, store, arbiter="store"), 0

        def build(mesh):
            return {"weights": dtensor.zeros(48, size, device_mesh=mesh, placements=[Shard(0)])}

        def peak_of_run():
            shards, peaks = Shards(world, build), {}
            for step in shards.steps(5):
                with shards.attempt():
                    shards.state["weights"].add_(1)
                    shards._progress.mirrors.finish()
                    peaks[shards.size] = memory("VmHWM")
                    if (rank, step) == (3, 3) and size > 4:
                        die()
            assert shards.state["weights"].to_local().eq(5).all()
            return peaks

        size = 4
        before = peak_of_run()[4]  # This has loaded all the code.
        size = whole // 4 // 48
        return {ranks: peak - before for ranks, peak in peak_of_run().items()}

    for peaks in survivors(cluster.start_ranks(main, 4)):
        for ranks, peak in peaks.items():
            assert 4 * whole / 4 < peak < 5 * whole / ranks + 20 * MIB


def test_a_forked_worker_holds_no_snapshot(cluster):
    def main():
        shards = Shards(solo_world(), lambda mesh: {"weights": torch.ones(1024)})
        list(shards.steps(0))
        snapshot = shards._progress.mirrors._kept[-1].own.memory.as_bytes()
        return bool(snapshot.any()), in_subprocess(lambda: bool(snapshot.any()))

    assert cluster.start(main).result() == (True, False)


def test_tied_weights_are_copied_once_and_old_shards_are_freed_before_the_next_build(cluster):
    def main():
        world, old = solo_world(), []

        def build(mesh):
            assert all(each.expired() for each in old)
            model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(2)))
            model[1].weight = model[0].weight
            fully_shard(model, mesh=mesh)
            return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.5)}

        shards = Shards(world, build)
        for step in shards.steps(3):
            with shards.attempt():
                model, optimizer = shards.state["model"], shards.state["optimizer"]
                optimizer.zero_grad()
                model(torch.ones(64)).sum().backward()
                optimizer.step()
                if (step, world.epoch) == (1, 0):
                    with torch.no_grad():
                        old += (
                            StorageWeakRef(each.to_local().untyped_storage())
                            for p in model.parameters()
                            for each in (p, p.grad, optimizer.state[p]["momentum_buffer"])
                        )
                    world.abort()
        assert old
        assert model[0].weight is model[1].weight
        return [each.own.memory.size for each in shards._progress.mirrors._kept]

    assert cluster.start(main).result() == [2 * 64 * 64 * 4] * 2


def test_steps_go_on_while_a_snapshot_is_sent(cluster):
    def main(world):
        may_send, exchange = threading.Event(), mirrors.exchange
        shards = Shards(world, lambda mesh: {"count": torch.zeros(1)}, every=3)
        for step in shards.steps(7):
            with shards.attempt():
                shards.state["count"] += 1
                if step == 0:
                    mirrors.exchange = lambda *args: (may_send.wait(), exchange(*args))
            if step == 5:
                assert shards._progress.mirrors.holdings()[-1][1:3] == (3, 2)
                assert 1 - world.rank not in shards._progress.mirrors.holdings()[-1].parts
                may_send.set()
        return [(each.step, each.parts) for each in shards._progress.mirrors.holdings()]

    assert cluster.run_world(main, 2) == [[(6, [0, 1]), (7, [0, 1])]] * 2
