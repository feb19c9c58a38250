"""Broken worlds on real GPUs, and the worlds beside them."""

import datetime
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total

import multiworld as mw

from harness import Flags, blame, broken_by, die, free_address, freeze, until

LONG = datetime.timedelta(seconds=30)
COUNT = 1 << 20


def warm(world, tensor):
    """Makes every connection that the tests use, so that later calls get as far as a kernel."""
    dist.all_reduce(tensor, group=world.group)
    if world.rank < 2:
        (dist.send if world.rank else dist.recv)(tensor, 1 - world.rank, world.group)
    world.synchronize()
    dist.barrier(world.group)


def reduce_async(world, tensor):
    return dist.all_reduce(tensor, group=world.group, async_op=True)


def is_tearing_down():
    def name(task):
        try:
            return (task / "comm").read_text()
        except OSError:
            return ""

    return "mw-nccl-abort\n" in map(name, Path("/proc/self/task").iterdir())


@pytest.mark.parametrize(("end", "cause"), [(die, "exited"), (freeze, "silent")])
def test_an_end_in_mid_collective(gpus, end, cause):
    launched = Flags(2)
    address = free_address()

    def main(world, device):
        warm(world, tensor := data(world.rank, COUNT, device))
        if world.rank == 2:
            launched.wait()
            end()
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
            warm(world := mw.create_world("w", index, 3, address), tensor)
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
        warm(world, tensor := data(world.rank, COUNT, device))
        error = broken_by(reduce_async(world, tensor[: COUNT >> world.rank]).wait, LONG)
        torch.cuda.synchronize()
        return blame(error)

    assert gpus.run_world(main, 2) == [("mismatch", (0, 1))] * 2


def test_healthy_worlds_beside_an_aborted_one(gpus, finding):
    address = free_address()
    checked = Flags()

    def main(rank, device):
        doomed, waiting, busy = worlds = [mw.create_world(n, rank, 2, address) for n in "abc"]
        lost, message, summed = tensors = [data(rank, COUNT, device) for _ in worlds]
        for world, tensor in zip(worlds, tensors, strict=True):
            warm(world, tensor)
            tensor.copy_(data(rank, COUNT))
        if rank == 1:
            until(lambda: doomed.error)
            reduce_async(busy, summed).wait(LONG)
            checked.wait()
            dist.send(message, 0, waiting.group)
            return waiting.synchronize()

        receive = dist.irecv(message, 1, waiting.group)
        until(receive.get_future().done)
        stuck = reduce_async(doomed, lost)
        stuck.wait()
        doomed.abort()
        assert blame(broken_by(stuck.wait, LONG)) == ("aborted", (0,))
        doomed.destroy()
        reduce_async(busy, summed).wait(LONG)
        blocked = is_tearing_down()
        assert not receive.is_completed()
        checked.set()
        receive.wait(LONG)
        same(message, data(1, COUNT))
        same(summed, total(busy, COUNT))
        until(lambda: not is_tearing_down())
        return blocked

    blocked = gpus.run_ranks(main, 2)[0]
    finding(f"the teardown was {'still running' if blocked else 'over'} beside a pending receive")


def test_creating_a_world_during_a_pending_receive(gpus, finding):
    """It may have to wait for that receive. It must not wedge either world."""
    address = free_address()
    tried = Flags(2)

    def main(rank, device):
        message, summed = data(rank, COUNT, device), data(rank, COUNT, device)
        warm(waiting := mw.create_world("waiting", rank, 2, address), message)
        message.copy_(data(rank, COUNT))
        if rank == 0:
            until(dist.irecv(message, 1, waiting.group).get_future().done)
        fresh = mw.create_world("fresh", rank, 2, address)

        # On a thread, since CUDA could hold up the call itself.
        thread = threading.Thread(target=lambda: reduce_async(fresh, summed).wait(LONG))
        thread.start()
        thread.join(8)
        formed = not thread.is_alive()
        tried.meet(rank)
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


def test_fifty_aborts_give_their_memory_back(gpus, finding):
    address = free_address()

    def main(rank, device):
        keeper = mw.create_world("keeper", rank, 2, address)
        tensor = torch.zeros(COUNT, device=device)
        free = []
        for cycle in range(52):
            with mw.create_world(f"w{cycle}", rank, 2, address) as world:
                reduce_async(world, tensor).wait(LONG)
                dist.barrier(keeper.group)
                if rank == 0:
                    reduce_async(world, tensor).wait()
                    world.abort()
                until(lambda: world.error)
            dist.barrier(keeper.group)
            until(lambda: not is_tearing_down())
            dist.barrier(keeper.group)
            free.append(torch.cuda.mem_get_info()[0])
            dist.barrier(keeper.group)
        return (free[1] - free[-1]) >> 20

    lost = max(gpus.run_ranks(main, 2, patience=120))
    finding(f"{lost} MiB were not given back")
    assert lost < 50, "at least 1 MiB for each communicator"
