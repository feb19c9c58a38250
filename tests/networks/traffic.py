"""Traffic with verified results, for the network tests."""

import time

import torch
import torch.distributed as dist

from harness import broken_by


def exchange(world, count):
    """Sends data between every pair of members, on both the collective and the message link."""
    rank, size, group = world.rank, world.size, world.group
    data = torch.arange(count * size)
    dist.all_reduce(total := data + rank, group=group)
    assert torch.equal(total, data * size + sum(range(size)))

    dist.all_to_all_single(received := torch.empty_like(data), data + rank, group=group)
    assert torch.equal(received, torch.cat([data.chunk(size)[rank] + peer for peer in range(size)]))

    peers = [peer for peer in range(size) if peer != rank]
    sends = [dist.isend(data[:count] * rank, group=group, group_dst=peer) for peer in peers]
    for peer in peers:
        dist.recv(got := torch.empty(count, dtype=torch.int64), group=group, group_src=peer)
        assert torch.equal(got, data[:count] * peer)
    for send in sends:
        send.wait()


def work_until_broken(world, started):
    """Calls `started()` once all links are open, and returns the error that ends the work."""

    def work():
        exchange(world, 10)
        started()
        while True:
            exchange(world, 10)
            dist.barrier(world.group)
            time.sleep(0.02)

    return broken_by(work)
