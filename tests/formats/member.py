"""Programs that use only the public API of release 0.3.0, so that either release can run them.

python -m formats.member PROGRAM RANK SIZE STORE TRANSPORT
"""

import asyncio
import sys

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld import serving
from multiworld.training import Replicas

from harness import die, until

# Each count selects a different schedule or transfer protocol.
COUNTS = 1, 300, 20_000, 700_001


def operate(world):
    rank, size, group = world.rank, world.size, world.group
    everyone = range(size)
    for count in COUNTS:
        for dtype in torch.int64, torch.bfloat16:
            base = (torch.arange(count) % 13).to(dtype)
            total = sum(base + each for each in everyone)
            dist.all_reduce(tensor := base + rank, group=group)
            assert tensor.equal(total)
            dist.reduce(tensor := base + rank, group=group, group_dst=1)
            assert rank != 1 or tensor.equal(total)
            dist.broadcast(tensor := base + rank, group=group, group_src=1)
            assert tensor.equal(base + 1)

            blocks = [base + each for each in everyone]
            dist.all_gather(got := [base.clone() for _ in everyone], base + rank, group=group)
            assert all(map(torch.equal, got, blocks))
            got = [base.clone() for _ in everyone] if rank == 0 else None
            dist.gather(base + rank, got, group=group, group_dst=0)
            assert rank != 0 or all(map(torch.equal, got, blocks))
            dist.scatter(tensor, blocks if rank == 0 else None, group=group, group_src=0)
            assert tensor.equal(base + rank)
            dist.reduce_scatter(tensor, blocks, group=group)
            assert tensor.equal((base + rank) * size)
            sent = [block + 2 * rank for block in blocks]
            dist.all_to_all(got := [base.clone() for _ in everyone], sent, group=group)
            assert all(got[each].equal(base + rank + 2 * each) for each in everyone)

            sending = dist.isend(base + rank, group=group, group_dst=(rank + 1) % size, tag=3)
            dist.recv(tensor, group=group, group_src=(rank - 1) % size, tag=3)
            sending.wait()
            assert tensor.equal(base + (rank - 1) % size)


def exchange_payloads(world):
    async def with_peer(peer):
        channel = mw.Channel(world, peer)
        payload = {"from": world.rank, "text": "x" * 1000, "tensor": torch.arange(300_000)}
        _, got = await asyncio.gather(channel.send(payload), channel.recv())
        assert (got["from"], got["text"]) == (peer, payload["text"])
        assert got["tensor"].equal(payload["tensor"])

    for peer in range(world.size):
        if peer != world.rank:
            asyncio.run(with_peer(peer))


def share_a_world(rank, size, store, transport):
    """The highest rank dies, and a newcomer, started with rank -1, replaces it."""
    options = {"transport": transport, "secret": "shared", "heartbeat_timeout": 30}
    if rank < 0:
        world = mw.join_world("mixed", store, **options)
    else:
        world = mw.create_world("mixed", rank, size, store, **options)
        operate(world)
        exchange_payloads(world)
        mesh = world.mesh("cpu", (2, 2), ("a", "b"))
        dist.all_reduce(tensor := torch.tensor([rank]), group=mesh.get_group("a"))
        assert tensor.item() == 2 + 2 * (rank % 2)
        if rank == size - 1:
            for peer in range(rank):
                dist.recv(tensor, group=world.group, group_src=peer)
            die()
        with pytest.raises(mw.BrokenWorldError) as caught:  # noqa: PT012
            dist.send(tensor, group=world.group, group_dst=size - 1)
            dist.barrier(group=world.group)
        assert (caught.value.cause, caught.value.ranks) == ("exited", (size - 1,))
        while world.size < size or world.error:
            world.regroup()
    operate(world)
    world.destroy()


def train(rank, size, store, transport):
    """Rank 0 starts alone, and trains on after it has refused a newcomer of the other release."""
    world = mw.join_world("run", store, initial_size=None if rank else 1, transport=transport)
    torch.manual_seed(rank)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
    replicas = Replicas(world, {"model": model, "optimizer": optimizer})
    ddp = replicas.ddp(model)
    if rank:
        with pytest.raises(ValueError, match=r"it speaks protocol \d, and the others \d"):
            next(replicas.steps())
        return
    until(lambda: world.waiting)
    for _ in replicas.steps(10):
        optimizer.zero_grad()
        ddp(torch.randn(4, 3)).square().mean().backward()
        if replicas.commit():
            optimizer.step()
    assert (replicas.step, world.size) == (10, 1)


def serve(rank, size, store, transport):
    """Rank 0 is the client, and the others are the stages."""

    def stage(payload):
        if payload.numel() == 0 and rank == size - 1:
            raise ValueError("it is empty")
        return payload * 10 + rank

    async def call():
        async with serving.Client("p", store, transport=transport) as client:
            assert (await client.call(torch.tensor([7]))).item() == 712
            with pytest.raises(serving.StageError, match="it is empty") as caught:
                await client.call(torch.empty(0))
            assert caught.value.stage == 1

    if rank == 0:
        return asyncio.run(call())
    return serving.serve("p", stage, store, stage=rank - 1, stages=size - 1, transport=transport)


if __name__ == "__main__":
    program, rank, size, store, transport = sys.argv[1:]
    assert mw.__version__ == "0.3.0"
    torch.set_num_threads(1)
    globals()[program](int(rank), int(size), store, transport)
