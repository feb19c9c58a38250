"""`mw.wait` and `mw.Channel` over real NCCL."""

import asyncio

import torch
import torch.distributed as dist

import multiworld as mw


def test_after_a_wait_the_data_is_valid_on_any_stream(gpus):
    async def main(world, device):
        tensor = torch.ones(2**10, 2**10, device=device).T
        await mw.wait(dist.all_reduce(tensor, group=world.group, async_op=True))
        with torch.cuda.stream(torch.cuda.Stream()):
            return tensor.eq(2).all().item()

    assert gpus.run_world(lambda *args: asyncio.run(main(*args)), 2) == [True, True]


def test_a_channel_carries_cuda_tensors_both_ways_and_parks_no_kernel(gpus):
    async def main(world, device):
        channel = mw.Channel(world, 1 - world.rank)
        for size in (1, 0, 2**22):
            sent = {"gpu": torch.full((size,), world.rank, device=device), "cpu": torch.ones(2)}
            _, got = await asyncio.gather(channel.send(sent), channel.recv())
            assert (got["gpu"].device, got["cpu"].device.type) == (device, "cpu")
            assert torch.equal(got["gpu"], 1 - sent["gpu"])
        idle = asyncio.create_task(channel.recv())
        await asyncio.sleep(0.1)
        torch.cuda.synchronize()
        await channel.send("done")
        return await idle

    assert gpus.run_world(lambda *args: asyncio.run(main(*args)), 2) == ["done", "done"]
