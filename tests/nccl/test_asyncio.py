"""`mw.wait`, `mw.Channel` and serving with CUDA tensors."""

import asyncio
import itertools
import random
import signal

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._aio import end, payload
from multiworld.serving import Client, serve
from multiworld.serving._neighbours import Neighbours

from harness import PATIENCE, Flags, blame, die, until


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


def test_a_death_ends_a_call_that_was_overtaken_by_one_in_the_other_direction(gpus):
    overtaken = Flags()

    async def main(world, gpu):
        channel = mw.Channel(world, 1 - world.rank)
        if world.rank == 0:
            await channel.send(torch.ones(1))
            overtaken.wait()
            die()
        sends = [asyncio.create_task(channel.send(torch.ones(1))) for _ in range(2)]
        await channel.recv()
        overtaken.set()
        return [blame(error) for error in await asyncio.gather(*sends, return_exceptions=True)]

    survivor = gpus.start_world(lambda *args: asyncio.run(main(*args)), 2)[1]
    assert survivor.result() == [("exited", (0,))] * 2


def test_a_loop_that_ends_before_its_transfer_is_launched_leaves_no_peer_waiting(gpus):
    ended = Flags()

    def main(world, gpu):
        channel = mw.Channel(world, 1 - world.rank)
        if world.rank == 0:
            with pytest.raises(asyncio.TimeoutError):
                asyncio.run(asyncio.wait_for(channel.send(torch.ones(1)), 0.01))
            ended.set()
        ended.wait()
        with pytest.raises(mw.BrokenWorldError, match="its event loop ended"):
            asyncio.run(channel.recv())

    gpus.run_world(main, 2)


def test_a_pipeline_of_gpus_loses_no_request_when_one_dies_under_traffic(gpus, tmp_path):
    store, finished = f"file://{tmp_path}/store", Flags()
    stages, client, doomed = [0, 1, 1], 3, 2

    async def call_until_one_is_left():
        async with Client("p", store, timeout=PATIENCE / 2) as pipeline:

            async def call(number):
                sent = torch.full((number + 1,), number)
                assert torch.equal(await pipeline.call(sent), sent + 2)

            while not finished.is_set():
                await asyncio.gather(*map(call, range(8)))
            await asyncio.gather(*map(call, range(8)))

    def main(rank, gpu):
        if rank == client:
            asyncio.run(call_until_one_is_left())
            return gpu["kernels_ended"]
        served, open_edges = itertools.count(), Neighbours.open

        def stage(tensor):
            if rank == doomed and next(served) == 5:
                finished.set()
                die()
            return tensor + 1

        # The imitation has no torch stream through which the loop's thread could get its device.
        Neighbours.open = lambda self: (gpu.set_device(gpu.device), open_edges(self))[1]
        return serve("p", stage, store, stage=stages[rank], stages=2)

    members = gpus.start_ranks(main, 4)
    assert members[client].result() > 0
    for worker in members[:doomed]:
        worker.signal(signal.SIGTERM)
        worker.result()
