"""`mw.wait` and `mw.Channel` with CUDA tensors."""

import asyncio
import random

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._aio import end, payload

from harness import Flags, blame, until


@pytest.fixture(autouse=True)
def cpu_tensors_count_as_cuda(monkeypatch):
    monkeypatch.setattr(payload, "is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(end, "gpu_of", lambda world: torch.device("cpu"))


def test_a_wait_ends_with_the_verdict_and_not_with_the_launch(gpus):
    async def main(world, gpu):
        dist.all_reduce(torch.ones(1), group=world.group)
        world.synchronize()
        gpu["hold_kernels"] = 1
        grid = torch.ones(4, 4)
        wait = asyncio.create_task(
            mw.wait(dist.all_reduce(grid.T, group=world.group, async_op=True))
        )
        assert not (await asyncio.wait([wait], timeout=0.1))[0]
        gpu["hold_kernels"] = 0
        await wait
        return grid.sum().item()

    assert gpus.run_world(lambda *args: asyncio.run(main(*args)), 2) == [32, 32]


def test_cancelling_a_receive_aborts_the_world_since_nccl_cannot_withdraw_it(gpus):
    async def main(world, gpu):
        dist.all_reduce(torch.ones(1), group=world.group)
        if world.rank == 0:
            world.synchronize()
            work = dist.irecv(torch.zeros(1), group=world.group, group_src=1)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(mw.wait(work), 0.05)
        return blame(until(lambda: world.error))

    assert gpus.run_world(lambda *args: asyncio.run(main(*args)), 2) == [("aborted", (0,))] * 2


@pytest.mark.parametrize("route", ["auto", "host"])
def test_payloads_cross_both_ways_at_once_through_cancellations(gpus, route):
    def numbered(rank, number):
        return [torch.full((number * size,), rank + number) for size in range(number % 4)]

    async def main(world, gpu):
        channel, chance = mw.Channel(world, 1 - world.rank), random.Random(world.rank)

        async def briefly(call):
            task = asyncio.create_task(call)
            await asyncio.sleep(0)
            await asyncio.wait([task], timeout=chance.choice([0, 0.001, 0.01]))
            task.cancel()
            await asyncio.wait([task])
            return None if task.cancelled() else task.result()

        async def send_all():
            for number in range(40):
                await briefly(channel.send(numbered(world.rank, number)))

        async def receive_all():
            for number in range(40):
                while (got := await briefly(channel.recv())) is None:
                    pass
                assert repr(got) == repr(numbered(1 - world.rank, number))

        await asyncio.gather(send_all(), receive_all())
        await mw.wait(dist.barrier(world.group, async_op=True))
        return gpu["kernels_ended"] > 0

    used_nccl = gpus.run_world(lambda *args: asyncio.run(main(*args)), 2, transport=route)
    assert used_nccl == [route == "auto"] * 2


@pytest.mark.parametrize("sender", [0, 1])
def test_neither_an_idle_receiver_nor_an_unheard_sender_parks_a_kernel(gpus, sender):
    checked = Flags(2)

    async def main(world, gpu):
        channel = mw.Channel(world, 1 - world.rank)
        await asyncio.gather(channel.send(torch.ones(1)), channel.recv())
        ended = gpu["kernels_ended"]
        sends = world.rank == sender
        call = asyncio.create_task(channel.send(torch.ones(8)) if sends else asyncio.sleep(0))
        idle = asyncio.create_task(channel.recv() if sends else asyncio.sleep(0))
        await asyncio.sleep(0.1)
        assert (gpu["kernels"], gpu["kernels_ended"]) == (0, ended)
        checked.meet(world.rank)
        if not sends:
            await channel.send(await channel.recv())
        await call
        return sends and (await idle).sum().item()

    assert gpus.run_world(lambda *args: asyncio.run(main(*args)), 2)[sender] == 8


def test_a_member_without_nccl_refuses_cuda_tensors_and_says_why(gpus, monkeypatch):
    monkeypatch.setattr(end, "gpu_of", lambda world: None)

    async def main(world, gpu):
        channel = mw.Channel(world, 1 - world.rank)
        with pytest.raises(mw.BrokenWorldError, match="NCCL, which this member cannot use"):
            await (channel.recv() if world.rank else channel.send(torch.ones(1)))

    gpus.run_world(lambda *args: asyncio.run(main(*args)), 2)
