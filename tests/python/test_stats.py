"""`world.stats()`. Its keys are public."""

import json

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags, broken_by, die, until

IDLE = {
    "operations": 0,
    "collectives": 0,
    "bytes_sent": 0,
    "bytes_received": 0,
    "transports": {},
    "waited_for": {},
    "recent_operations": [],
}


def test_each_epoch_starts_with_zero_counts(cluster):
    def main(world):
        first = world.stats()
        dist.barrier(world.group)
        world.abort()
        world.regroup()
        return first, world.stats(), mw.create_world("f", 3, 9, None, transport="fake").stats()

    [(first, second, fake)] = cluster.run_world(main, 1)
    assert first == {"name": "test", "rank": 0, "size": 1, "epoch": 0, **IDLE}
    assert second == first | {"epoch": 1}
    assert fake == {"name": "f", "rank": 3, "size": 9, "epoch": 0, **IDLE}


@pytest.mark.parametrize("count", [1000, 1 << 18, 1 << 22])
def test_counts_bytes_and_transports(cluster, transport, count):
    def main(world):
        block = torch.ones(count)
        dist.all_gather([block.clone(), block.clone()], block, world.group)
        if world.rank == 0:
            dist.send(block, group=world.group, group_dst=1)
        else:
            dist.recv(block, group=world.group, group_src=0)
        return world.stats()

    for rank, stats in enumerate(cluster.run_world(main, 2, transport=transport)):
        assert (stats["operations"], stats["collectives"]) == (2, 1)
        assert stats["transports"] == {1 - rank: "tcp" if transport == "tcp" else "shm"}
        for key, blocks in ("bytes_sent", 2 - rank), ("bytes_received", 1 + rank):
            assert 4 * count * blocks <= stats[key] <= 4 * count * blocks * 1.01 + 500
        json.dumps(stats)


def test_recent_operations_remain_after_a_failure(cluster):
    posted = Flags()

    def main(world):
        for size in range(1, 21):
            dist.all_reduce(torch.ones(size), group=world.group)
        if world.rank == 1:
            posted.wait()
            die()
        work = dist.broadcast(torch.ones(3).int(), group=world.group, async_op=True, group_src=1)
        waiting = world.stats()["recent_operations"]
        posted.set()
        broken_by(work.wait)
        until(lambda: world.error)
        for _ in range(20):
            broken_by(dist.barrier, world.group)
        broken = world.stats()["recent_operations"]
        world.destroy()
        return waiting, broken, world.stats()["recent_operations"]

    waiting, broken, destroyed = cluster.start_world(main, 2)[0].result()
    assert len(waiting) == 16
    assert waiting[:-1] == broken[:-1]
    for size, line in enumerate(waiting[:-1], start=6):
        assert line.startswith(f"all_reduce(float32[{size}], SUM)")
        assert line.endswith(": done")
    assert waiting[-1].startswith("broadcast(int32[3]")
    assert (waiting[-1].split()[-1], broken[-1].split()[-1]) == ("pending", "failed")
    assert destroyed == broken
