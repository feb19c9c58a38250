"""`mw.wait` and `mw.Channel` with CUDA tensors."""

import asyncio
import gc
import os
import random

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._extension import C

from gpu.support import nccl_threads, warm
from harness import Flags, blame, die, free_address, until

needs_nccl = pytest.mark.skipif(
    os.environ.get("MULTIWORLD_TRANSPORT") == "host", reason="this run does without NCCL"
)


def on_a_loop(main):
    return lambda *arguments: asyncio.run(main(*arguments))


def test_after_a_wait_the_data_is_valid_on_any_stream(gpus):
    async def main(world, device):
        tensor = torch.ones(2**10, 2**10, device=device).T
        await mw.wait(dist.all_reduce(tensor, group=world.group, async_op=True))
        with torch.cuda.stream(torch.cuda.Stream()):
            return tensor.eq(2).all().item()

    assert gpus.run_world(on_a_loop(main), 2) == [True, True]


@pytest.mark.virtual
def test_a_wait_ends_with_the_result_and_not_with_the_launch(gpus):
    async def main(world, device):
        import virtual_gpu

        dist.all_reduce(torch.ones(1, device=device), group=world.group)
        world.synchronize()
        virtual_gpu.set("hold_kernels", 1)
        grid = torch.ones(4, 4, device=device)
        wait = asyncio.create_task(
            mw.wait(dist.all_reduce(grid.T, group=world.group, async_op=True))
        )
        assert not (await asyncio.wait([wait], timeout=0.1))[0]
        virtual_gpu.set("hold_kernels", 0)
        await wait
        return grid.sum().item()

    assert gpus.run_world(on_a_loop(main), 2) == [32, 32]


@needs_nccl
def test_cancelling_a_receive_aborts_the_world_since_nccl_cannot_withdraw_it(gpus):
    ready = Flags(2)

    async def main(world, device):
        warm(world, device)
        ready.barrier(world.rank)
        if world.rank == 0:
            work = dist.irecv(torch.zeros(1, device=device), group=world.group, group_src=1)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(mw.wait(work), 0.05)
        return blame(until(lambda: world.error))

    assert gpus.run_world(on_a_loop(main), 2) == [("aborted", (0,))] * 2


def test_a_channel_carries_cuda_tensors_both_ways_and_parks_no_kernel(gpus):
    async def main(world, device):
        channel = mw.Channel(world, 1 - world.rank)
        for size in (1, 0, 2**20):
            sent = {"gpu": torch.full((size,), world.rank, device=device), "cpu": torch.ones(2)}
            _, got = await asyncio.gather(channel.send(sent), channel.recv())
            assert (got["gpu"].device, got["cpu"].device.type) == (device, "cpu")
            assert torch.equal(got["gpu"], 1 - sent["gpu"])
        idle = asyncio.create_task(channel.recv())
        await asyncio.sleep(0.1)
        torch.cuda.synchronize()
        await channel.send("done")
        return await idle

    assert gpus.run_world(on_a_loop(main), 2) == ["done", "done"]


@pytest.mark.parametrize("route", [pytest.param("auto", marks=needs_nccl), "host"])
def test_payloads_cross_both_ways_at_once_through_cancellations(gpus, route):
    def numbered(rank, number, device):
        sizes = range(number % 4)
        return [torch.full((2, number * size), rank + number, device=device).T for size in sizes]

    async def main(world, device):
        channel, rng = mw.Channel(world, 1 - world.rank), random.Random(world.rank)

        async def cancel_soon(call):
            task = asyncio.create_task(call)
            await asyncio.sleep(0)
            await asyncio.wait([task], timeout=rng.choice([0, 0.001, 0.01]))
            task.cancel()
            await asyncio.wait([task])
            return None if task.cancelled() else task.result()

        async def send_all():
            for number in range(40):
                await cancel_soon(channel.send(numbered(world.rank, number, device)))

        async def receive_all():
            for number in range(40):
                while (got := await cancel_soon(channel.recv())) is None:
                    pass
                torch.testing.assert_close(got, numbered(1 - world.rank, number, device))

        await asyncio.gather(send_all(), receive_all())
        await mw.wait(dist.all_reduce(torch.ones(1), group=world.group, async_op=True))
        return bool(nccl_threads())

    assert gpus.run_world(on_a_loop(main), 2, transport=route) == [route == "auto"] * 2


def test_a_channel_keeps_to_the_stream_of_the_call_and_the_device_of_the_world(gpus):
    """The transfer is launched later, from a task with another current stream and device."""
    address = free_address()

    async def main(rank, device):
        world = mw.create_world("test", rank, 2, address, device=device)
        channel = mw.Channel(world, 1 - rank)
        if rank == 1:
            got = await channel.recv()
            return got.device == device, got.tolist()
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(2, device=device)
            torch.cuda._sleep(10**8)
            sending = asyncio.create_task(channel.send(tensor.add_(7)))
            await asyncio.sleep(0)
        return await sending

    assert gpus.run_ranks(on_a_loop(main), 2, set_device=False) == [None, (True, [7, 7])]


@pytest.mark.virtual
@pytest.mark.parametrize("sender", [0, 1])
def test_neither_an_idle_receiver_nor_a_waiting_sender_parks_a_kernel(gpus, sender):
    checked = Flags(2)

    async def main(world, device):
        import virtual_gpu

        def kernels():
            return virtual_gpu.get("kernels"), virtual_gpu.get("kernels_ended")

        channel, tensor = mw.Channel(world, 1 - world.rank), torch.ones(8, device=device)
        await asyncio.gather(channel.send(tensor), channel.recv())
        _, ended = kernels()
        sends = world.rank == sender
        call = asyncio.create_task(channel.send(tensor) if sends else asyncio.sleep(0))
        idle = asyncio.create_task(channel.recv() if sends else asyncio.sleep(0))
        await asyncio.sleep(0.1)
        assert kernels() == (0, ended)
        checked.barrier(world.rank)
        if not sends:
            await channel.send(await channel.recv())
        await call
        return sends and (await idle).sum().item()

    assert gpus.run_world(on_a_loop(main), 2)[sender] == 8


@pytest.mark.parametrize(
    ("sender", "receiver"), [("auto", "no GPU"), ("auto", "host"), ("host", "no GPU")]
)
def test_a_member_without_nccl_refuses_cuda_tensors_unless_they_come_through_the_host(
    gpus, sender, receiver
):
    address = free_address()

    async def main(rank, device):
        route = (sender, receiver)[rank]
        if route == "no GPU":
            os.environ["CUDA_VISIBLE_DEVICES"], route = "", "auto"
        channel = mw.Channel(mw.create_world("test", rank, 2, address, transport=route), 1 - rank)
        call = channel.recv() if rank else channel.send(torch.ones(1, device=device))
        if sender == "host":
            return repr(await call)
        with pytest.raises(mw.BrokenWorldError, match="NCCL, which this member cannot use"):
            await call
        return None

    got = gpus.run_ranks(on_a_loop(main), 2, set_device=False)[1]
    assert got == ("tensor([1.])" if sender == "host" else None)


@needs_nccl
def test_a_death_ends_a_call_that_was_overtaken_by_one_in_the_other_direction(gpus):
    overtaken = Flags()

    async def main(world, device):
        channel, tensor = mw.Channel(world, 1 - world.rank), torch.ones(1, device=device)
        if world.rank == 0:
            await channel.send(tensor)
            overtaken.wait()
            die()
        sends = [asyncio.create_task(channel.send(tensor)) for _ in range(2)]
        await channel.recv()
        overtaken.set()
        return [blame(error) for error in await asyncio.gather(*sends, return_exceptions=True)]

    survivor = gpus.start_world(on_a_loop(main), 2)[1]
    assert survivor.result() == [("exited", (0,))] * 2


@needs_nccl
def test_a_payload_that_was_never_launched_is_freed_when_its_call_fails(gpus):
    receiving = Flags()

    async def fail(world, device):
        channel = mw.Channel(world, 1 - world.rank)
        if world.rank == 0:
            call = asyncio.create_task(channel.send(torch.ones(8, device=device)))
            await asyncio.sleep(0)
            receiving.wait()  # The loop stays blocked, so it launches nothing.
            world.abort()
        else:
            call = asyncio.create_task(channel.recv())
            while not torch.cuda.memory_allocated():
                await asyncio.sleep(0.002)
            receiving.set()
        with pytest.raises(mw.BrokenWorldError):
            await call

    def main(world, device):
        asyncio.run(fail(world, device))
        gc.collect()
        return torch.cuda.memory_allocated()

    assert gpus.run_world(main, 2) == [0, 0]


@needs_nccl
def test_a_loop_that_ends_before_its_transfer_is_launched_leaves_no_peer_waiting(gpus):
    ended = Flags()

    def main(world, device):
        channel = mw.Channel(world, 1 - world.rank)
        if world.rank == 0:
            with pytest.raises(asyncio.TimeoutError):
                asyncio.run(asyncio.wait_for(channel.send(torch.ones(1, device=device)), 0.01))
            ended.set()
        ended.wait()
        with pytest.raises(mw.BrokenWorldError, match="its event loop ended"):
            asyncio.run(channel.recv())

    gpus.run_world(main, 2)


@needs_nccl
def test_what_happens_between_a_send_and_its_launch_does_not_change_the_payload(gpus):
    started = Flags()

    async def main(world, device):
        channel, tensor = mw.Channel(world, 1 - world.rank), torch.arange(4, device=device)
        if world.rank == 1:
            started.wait()
            return (await channel.recv()).tolist()
        sending = asyncio.create_task(channel.send(tensor))
        await asyncio.sleep(0)
        tensor.resize_(2)
        with pytest.raises(RuntimeError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, asyncio.wait_for(channel.send(tensor), 5))
        started.set()
        return await sending

    assert gpus.run_world(on_a_loop(main), 2) == [None, [0, 1, 2, 3]]


def test_a_payload_on_two_gpus_is_refused_and_binds_the_world_to_neither(gpus, gpu_count):
    if gpu_count < 2:
        pytest.skip("it needs two GPUs")

    async def main(world, device):
        channel = mw.Channel(world, 1 - world.rank)
        both = [torch.ones(1, device=f"cuda:{index}") for index in range(2)]
        with pytest.raises(ValueError, match="on one GPU"):
            await channel.send(both)
        sent = torch.ones(1, device=device)
        return (await asyncio.gather(channel.send(sent), channel.recv()))[1].item()

    assert gpus.run_world(on_a_loop(main), 2, check=False) == [1, 1]


@needs_nccl
@pytest.mark.parametrize("interrupted", [0, 1], ids=["sender", "receiver"])
def test_ctrl_c_before_a_payloads_tensors_are_queued_gives_no_wrong_payload(gpus, interrupted):
    """Python runs a signal's handler as soon as the extension has returned."""
    ended = Flags(2)

    def interrupt_after(kind, name):
        original = getattr(kind, name)

        def call(*arguments):
            while (work := original(*arguments)) is not None and name == "advance":
                until(work.is_completed)
            setattr(kind, name, original)
            raise KeyboardInterrupt

        setattr(kind, name, call)

    async def main(world, device):
        channel = mw.Channel(world, 1 - world.rank)

        def transfer(number):
            sent = number, torch.full((4,), number, device=device)
            return channel.recv() if world.rank else channel.send(sent)

        if world.rank == interrupted:
            interrupt_after(*[(C.ChannelPeer, "send"), (C.ChannelReceiver, "advance")][interrupted])
            with pytest.raises(KeyboardInterrupt):
                await transfer(1)
        with pytest.raises(mw.BrokenWorldError, match="only part of a payload"):
            await transfer(2)
        ended.set(world.rank)
        ended.wait(1 - world.rank)

    gpus.run_world(on_a_loop(main), 2, check=False)
