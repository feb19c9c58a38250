"""A send and its receive involve only those two ranks, and block nothing else."""

import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total

import multiworld as mw

from gpu.support import COUNT, LONG, MODES, choose_mode, reduce_async, warm
from harness import Flags, free_address, until


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [2, 3])
def test_a_ring_of_irecv_then_isend(gpus, size, mode):
    address = free_address()

    def main(rank, device):
        choose_mode(mode)
        world = mw.create_world("ring", rank, size, address)
        left, right = (rank - 1) % size, (rank + 1) % size
        for step in range(3):  # The first step connects.
            got, own = torch.empty(COUNT, device=device), data(rank + step, COUNT, device)
            for work in dist.irecv(got, left, world.group), dist.isend(own, right, world.group):
                work.wait()
            same(got, data(left + step, COUNT))
        world.synchronize()

    gpus.run_ranks(main, size, hang_timeout=30)


def test_two_members_transfer_while_a_third_never_touches_cuda(gpus):
    address, done = free_address(), Flags(2)

    def main(rank, device):
        world = mw.create_world("test", rank, 3, address)
        if rank == 0:
            done.wait()
            assert not torch.cuda.is_initialized()
            return world.device, world.error
        torch.cuda.set_device(device)
        for source in (1, 2):
            tensor = data(rank, COUNT, device)
            (dist.isend if rank == source else dist.irecv)(tensor, 3 - rank, world.group).wait(LONG)
            same(tensor, data(source, COUNT))
        done.set(rank - 1)
        return None

    assert gpus.run_ranks(main, 3, set_device=False)[0] == (None, None)


def test_a_pending_receive_holds_up_neither_collectives_nor_other_transfers(gpus):
    def main(world, device):
        warm(world, device)
        late, reply, summed = (data(world.rank, COUNT, device) for _ in range(3))
        if world.rank == 0:
            until((receive := dist.irecv(late, 1, world.group)).get_future().done)
        reduce_async(world, summed).wait(LONG)
        (dist.irecv if world.rank else dist.isend)(reply, 1 - world.rank, world.group).wait(LONG)
        (dist.isend(late, 0, world.group) if world.rank else receive).wait(LONG)
        same(summed, total(world, COUNT))
        same(reply, data(0, COUNT))
        same(late, data(1, COUNT))

    gpus.run_world(main, 2)
