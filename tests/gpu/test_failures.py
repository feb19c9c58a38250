"""Broken worlds with CUDA tensors, and their effect on other worlds of the process."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total

import multiworld as mw

from gpu.support import COUNT, LONG, is_tearing_down, reduce_async, warm
from harness import Flags, blame, broken_by, die, free_address, freeze, until


@pytest.mark.parametrize(("fault", "cause"), [(die, "exited"), (freeze, "silent")])
def test_a_kill_or_freeze_in_mid_collective(gpus, fault, cause):
    launched = Flags(2)
    address = free_address()

    def main(world, device):
        warm(world, device)
        tensor = data(world.rank, COUNT, device)
        if world.rank == 2:
            launched.wait()
            fault()
        work = reduce_async(world, tensor)
        work.wait()
        launched.set(world.rank)
        found = {blame(broken_by(work.wait, LONG)), blame(broken_by(world.synchronize))}
        assert work.is_completed()
        torch.cuda.current_stream().synchronize()  # The abort has released the kernel.

        survivors = mw.create_world("survivors", world.rank, 2, address)
        reduce_async(survivors, tensor := data(world.rank, 9, device)).wait(LONG)
        same(tensor, total(survivors, 9))
        return found

    members = gpus.start_world(main, 3, heartbeat_timeout=3)
    assert gpus.results(members[:2]) == [{(cause, (2,))}] * 2


def test_regrouping_after_a_death_and_for_a_newcomer(gpus, cluster):
    address = cluster.start_store()
    launched, shrunk = Flags(2), Flags(2)

    def sums(world, tensor, meanwhile=lambda: None):
        expected = total(world, COUNT)
        tensor.copy_(data(world.rank, COUNT))
        torch.cuda._sleep(1_000_000_000)  # The host runs ahead, by about half a second.
        dist.all_reduce(tensor, group=world.group)
        meanwhile()
        world.synchronize()
        same(tensor, expected)

    def main(index, device):
        tensor = torch.zeros(COUNT, device=device)
        if index == 3:
            shrunk.wait()
            world = mw.join_world("w", address, device=device)
        else:
            warm(world := mw.create_world("w", index, 3, address), device)
            if index == 2:
                launched.wait()
                die()
            until(reduce_async(world, tensor).get_future().done)
            launched.set(index)
            broken_by(world.synchronize)
            world.regroup()
            sums(world, tensor)
            sums(world, tensor, world.regroup)
            assert (world.epoch, world.size) == (1, 2)
            shrunk.set(index)
            until(lambda: world.waiting)
            sums(world, tensor, world.regroup)
        sums(world, tensor)
        return world.epoch, world.rank, world.size

    first, second, _, newcomer = gpus.start_ranks(main, 4)
    assert gpus.results([first, second, newcomer]) == [(2, rank, 3) for rank in range(3)]


def test_a_mismatch_does_not_hang(gpus):
    def main(world, device):
        warm(world, device)
        tensor = data(world.rank, COUNT, device)
        error = broken_by(reduce_async(world, tensor[: COUNT >> world.rank]).wait, LONG)
        torch.cuda.synchronize()
        return blame(error)

    assert gpus.run_world(main, 2) == [("mismatch", (0, 1))] * 2


@pytest.mark.parametrize("ending", ["abort", "destroy", "regroup"])
def test_healthy_worlds_keep_launching(gpus, finding, ending):
    """NCCL's teardown frees memory, which waits for the whole device and so for the receive."""
    address = free_address()
    checked = Flags()

    def main(rank, device):
        doomed, waiting, busy = worlds = [mw.create_world(n, rank, 2, address) for n in "abc"]
        lost, message, summed = (data(rank, count, device) for count in (COUNT, COUNT, 1))
        for world in worlds:
            warm(world, device)
        summed.fill_(1)  # Load the kernel now: its first launch could wait for the receive.
        if rank == 0:
            until((receive := dist.irecv(message, 1, waiting.group)).get_future().done)
            if ending == "destroy":
                doomed.destroy()
            else:
                (stuck := reduce_async(doomed, lost)).wait()
                doomed.abort()
                assert blame(broken_by(stuck.wait, LONG)) == ("aborted", (0,))
        until(lambda: doomed.error or doomed.departed or (rank, ending) == (0, "destroy"))
        if ending == "regroup":
            doomed.regroup()

        for _ in range(20):
            time.sleep(0.02)  # The teardown goes on meanwhile, on its own thread.
            reduce_async(busy, summed.fill_(1)).wait(LONG)
        was_running = is_tearing_down()
        if rank == 0:
            assert not receive.is_completed()
            checked.set()
        checked.wait()
        (dist.isend(message, 0, waiting.group) if rank else receive).wait(LONG)
        same(message, data(1, COUNT))
        same(summed, torch.tensor([2.0]))
        if ending == "regroup":
            reduce_async(doomed, summed).wait(LONG)
            same(summed, torch.tensor([4.0]))
        until(lambda: not is_tearing_down())
        return was_running

    was_running = gpus.run_ranks(main, 2, hang_timeout=40)[0]
    finding(f"the teardown was {'still running' if was_running else 'over'} beside the receive")


def test_creating_a_world_during_a_pending_receive(gpus, finding):
    """Creating the world may have to wait for the receive, but must not deadlock either world."""
    address = free_address()
    tried = Flags(2)

    def main(rank, device):
        message, summed = data(rank, COUNT, device), data(rank, COUNT, device)
        warm(waiting := mw.create_world("waiting", rank, 2, address), device)
        if rank == 0:
            until(dist.irecv(message, 1, waiting.group).get_future().done)
        fresh = mw.create_world("fresh", rank, 2, address)

        # Use a thread, since CUDA could block the call itself.
        thread = threading.Thread(target=lambda: reduce_async(fresh, summed).wait(LONG))
        thread.start()
        thread.join(8)
        formed = not thread.is_alive()
        tried.barrier(rank)
        if rank == 1:
            dist.send(message, 0, waiting.group)
        thread.join()
        waiting.synchronize()
        fresh.synchronize()
        same(message, data(1, COUNT))
        same(summed, total(fresh, COUNT))
        return formed

    formed = all(gpus.run_ranks(main, 2))
    finding(f"the new world {'worked before' if formed else 'had to wait until'} the receive ended")
