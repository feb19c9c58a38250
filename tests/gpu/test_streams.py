"""The order of launches, and the lifetime of tensors across streams."""

import time

import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total

import multiworld as mw

from gpu.support import COUNT, CYCLES, LONG, MODES, choose_mode, reduce_async, set_knob, warm
from harness import Flags, free_address, until


@pytest.mark.parametrize("mode", MODES)
def test_two_groups_launch_in_the_order_of_their_calls(gpus, mode):
    """If the ranks launched them in different orders, a device-wide wait could deadlock."""
    address = f"tcp://{free_address()}"

    def main(rank, device):
        choose_mode(mode)
        dist.init_process_group("multiworld", address, rank=rank, world_size=2)
        worlds = [mw.world_of(dist.new_group()) for _ in range(2)]
        for world in worlds:
            warm(world, device)
        set_knob("report_order", 1)
        for _ in range(5):
            tensors = [data(rank, COUNT, device) for _ in worlds]
            for index, (world, tensor) in enumerate(zip(worlds, tensors, strict=True)):
                set_knob("launch_delay_us", 20_000 * (index == rank))
                reduce_async(world, tensor)
                time.sleep(0.002)  # Gives NCCL's thread time to read the knob.
            torch.cuda.synchronize()
            for tensor in tensors:
                same(tensor, total(worlds[0], COUNT))
        dist.barrier()

    gpus.run_ranks(main, 2)


@pytest.mark.parametrize("mode", MODES)
def test_a_device_synchronize_can_replace_wait(gpus, mode):
    address = free_address()

    def main(rank, device):
        choose_mode(mode)
        warm(world := mw.create_world("test", rank, 2, address), device)
        set_knob("launch_delay_us", 20_000)
        for _ in range(5):
            reduce_async(world, tensor := data(rank, COUNT, device))
            torch.cuda.synchronize()
            same(tensor, total(world, COUNT))
            (dist.isend if rank else dist.irecv)(
                tensor := data(rank, 9, device), 1 - rank, world.group
            )
            torch.cuda.synchronize()
            same(tensor, data(1, 9))
        world.synchronize()

    gpus.run_ranks(main, 2)


@pytest.mark.parametrize("batched", [False, True], ids=["alone", "batched"])
@pytest.mark.parametrize("dropper", [0, 1], ids=["receiver", "sender"])
def test_a_tensor_of_another_stream_may_be_dropped(gpus, dropper, batched):
    """Unless told of the use, the allocator reuses the memory on the stream that allocated it."""
    overwritten = Flags()

    def main(world, device):
        def transfer(tensor):
            call = dist.isend if world.rank else dist.irecv
            if batched:
                return dist.batch_isend_irecv(
                    [dist.P2POp(call, tensor, 1 - world.rank, world.group)]
                )[0]
            return call(tensor, 1 - world.rank, world.group)

        drops = world.rank == dropper
        transfer(torch.full((COUNT,), -1.0, device=device)).wait(LONG)
        maker, user = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(maker):
            tensor = data(world.rank, COUNT, device)
        maker.synchronize()
        if not drops:
            overwritten.wait()
            transfer(tensor).wait(LONG)
            return same(tensor, data(1, COUNT))

        with torch.cuda.stream(user):
            torch.cuda._sleep(CYCLES)
            transfer(tensor).wait()
        del tensor
        with torch.cuda.stream(maker):
            successor = torch.full((COUNT,), -1.0, device=device)
        maker.synchronize()
        overwritten.set()
        world.synchronize()
        return same(successor, torch.full((COUNT,), -1.0))

    gpus.run_world(main, 2)


def test_a_future_waits_for_no_later_operation(gpus):
    def main(world, device):
        message, summed = data(world.rank, 5, device), data(world.rank, 9, device)
        transfer = dist.isend if world.rank else dist.irecv
        transfer(message, 1 - world.rank, world.group).wait()
        earlier = reduce_async(world, summed)
        if world.rank == 0:
            until(transfer(message, 1, world.group).get_future().done)
        earlier.get_future().wait()
        dist.barrier(world.group)  # A barrier waits for the current stream.
        if world.rank == 1:
            transfer(message, 0, world.group)
        world.synchronize()
        same(summed, total(world, 9))

    gpus.run_world(main, 2)


def test_a_copied_output_can_be_awaited_on_another_stream_after_the_world_is_gone(gpus):
    def main(world, device):
        tensor, expected = data(world.rank, 12, device), total(world, 12)[::2]
        dist.all_reduce(tensor[::2].clone(), group=world.group)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            work = reduce_async(world, tensor[::2])
            torch.cuda._sleep(20 * CYCLES)
        assert work.get_future_result().wait() == 0
        world.destroy()
        time.sleep(0.3)  # The teardown may be over by then, or be waiting for the device.
        work.wait()
        same(tensor[::2], expected)

    gpus.run_world(main, 2)
