"""The Work that an operation returns."""

import gc
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags, blame, broken_by, free_address, until


def test_work_completes_without_a_waiter(cluster, transport):
    def main(world):
        group, peer = world.group, 1 - world.rank
        reduced, received = torch.ones(2**22), torch.zeros(2**11, 2**10).t()
        dist.all_reduce(reduced, group=group, async_op=True)
        dist.irecv(received, peer, group)
        dist.isend(torch.ones(2**21), peer, group)
        until(lambda: (reduced == 2).all() and (received == 1).all())

    cluster.run_world(main, 2, transport=transport)


def test_polling_and_results(cluster, transport):
    polled = Flags()

    def main(world):
        if world.rank == 1:
            polled.wait()
            return dist.send(torch.ones(2**20), 0, world.group)
        work = dist.irecv(torch.zeros(2**20), group=world.group)
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="not complete"):
            work.result()
        polled.set()
        until(work.is_completed)
        return work._source_rank(), work.result()[0].sum().item()

    assert cluster.run_world(main, 2, transport=transport)[0] == (1, 2**20)


def test_a_wait_that_times_out_leaves_the_work_pending(cluster):
    ran_out = Flags()

    def main(world):
        if world.rank == 1:
            ran_out.wait()
        work = dist.all_reduce(tensor := torch.ones(1), group=world.group, async_op=True)
        if world.rank == 0:
            with pytest.raises(TimeoutError, match=r"after 0\.1 s") as caught:
                work.wait(timedelta(seconds=0.1))
            assert isinstance(caught.value, dist.DistBackendError)
            ran_out.set()
        assert work.wait(timedelta(seconds=60))
        return tensor.item(), world.error

    assert cluster.run_world(main, 2) == [(2, None)] * 2


def test_a_wait_releases_the_gil(cluster):
    def main(world):
        work = dist.irecv(tensor := torch.zeros(1), 0, world.group)
        threading.Timer(0.1, dist.isend, (torch.ones(1), 0, world.group)).start()
        work.wait()
        return tensor.item()

    assert cluster.run_world(main, 1) == [1]


def test_futures_carry_results_and_errors(cluster):
    finished = Flags(2)

    def main(world):
        group = world.group

        def reduce_again(future):  # As PowerSGD does.
            work = dist.all_reduce(future.value()[0], group=group, async_op=True)
            return work.get_future().wait()[0]

        time.sleep(0.1 * world.rank)
        work = dist.all_reduce(torch.ones(2**20), group=group, async_op=True)
        assert (work.get_future().then(reduce_again).wait() == 4).all()
        assert work.get_future_result().wait() == 0

        work = dist.irecv(torch.empty(1), 1 - world.rank, group)
        future = work.get_future()
        finished.barrier(world.rank)
        if world.rank == 0:
            world.abort()
        assert work.get_future_result().wait() == 2
        assert work.is_completed()
        return [blame(broken_by(each)) for each in (future.wait, future.wait, work.wait)]

    assert cluster.run_world(main, 2) == [[("aborted", (0,))] * 3] * 2


def test_a_blocked_callback_holds_up_no_other_world(cluster):
    address = free_address()

    def main():
        worlds = [mw.create_world(f"w{number}", 0, 1, address) for number in range(4)]
        all_running, passed = threading.Barrier(4), []
        for world in worlds:
            world.on_broken(lambda _, w=world: (all_running.wait(), w.destroy(), passed.append(w)))
            world.abort()
        until(lambda: len(passed) == 4)
        return mw.worlds()

    assert cluster.start(main).result() == []


def test_tensors_live_as_long_as_their_work_and_no_longer(cluster):
    posted = Flags()

    def main(world):
        if world.rank == 1:
            posted.wait()
            dist.recv(tensor := torch.empty(2**21), 0, world.group)
            return (tensor == 1).all().item()
        tensor = torch.ones(2**21)
        alive = weakref.ref(tensor.untyped_storage())
        dist.isend(tensor, 1, world.group)
        del tensor
        gc.collect()
        assert alive() is not None
        posted.set()
        return until(lambda: alive() is None)

    assert cluster.run_world(main, 2) == [True, True]


@pytest.mark.parametrize("first", ["plain", "strided"])
@pytest.mark.parametrize("second", ["plain", "strided"])
def test_chained_collectives_see_each_others_results(cluster, first, second):
    def main(world):
        base = torch.ones(64, 32)
        views = {"plain": base, "strided": base.t()}
        if world.rank == 1:  # No call may wait for this rank.
            dist.recv(torch.empty(1), 0, world.group)
        for layout in [first, second] * 3:
            last = dist.all_reduce(views[layout], group=world.group, async_op=True)
        if world.rank == 0:
            dist.send(torch.empty(1), 1, world.group)
        last.wait()
        return base.unique().tolist()

    assert cluster.run_world(main, 2) == [[64.0]] * 2


def test_a_pending_operation_keeps_the_memory_that_it_was_given(cluster):
    def main(world):
        if world.rank == 1:
            swapped.wait()
        tensors = torch.ones(2**22), torch.ones(2**11, 2**11).t()
        works = [dist.all_reduce(each, group=world.group, async_op=True) for each in tensors]
        for each in tensors:
            each.data = torch.zeros(3)
        swapped.set()
        for work in works:
            work.wait()
        return [each.tolist() for each in tensors]

    swapped = Flags()
    assert cluster.run_world(main, 2) == [[[0, 0, 0]] * 2] * 2


def test_a_deadline_that_has_passed_does_not_wait(cluster):
    def main(world):
        work = dist.irecv(torch.empty(1), 0, world.group)
        with pytest.raises(TimeoutError):
            work.wait(timedelta(seconds=-3))

    cluster.run_world(main, 1)


def test_a_refused_batch_captures_no_later_collective(cluster):
    def main(world):
        expanded = torch.zeros(1).expand(4)
        with pytest.raises(ValueError, match="expanded"):
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, expanded, 1 - world.rank, world.group)])
        dist.all_reduce(tensor := torch.ones(1), group=world.group)
        return tensor.item()

    assert cluster.run_world(main, 2) == [2, 2]
