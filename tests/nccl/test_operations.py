"""Healthy worlds: results, order, lifetimes and bounds."""

import datetime
import threading
import weakref

import gpu_checks
import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total
from torch.multiprocessing.reductions import StorageWeakRef

import multiworld as mw
from multiworld._extension import C

from harness import Flags, free_address, run_script, until

BRIEF = datetime.timedelta(milliseconds=50)


@pytest.mark.parametrize("check", gpu_checks.ALL)
@pytest.mark.parametrize(("size", "route"), [(1, "auto"), (3, "auto"), (2, "host")])
def test_against_a_reference(gpus, check, size, route):
    def main(world, gpu):
        check(world, "cpu")
        world.synchronize()
        assert world.device == torch.device("cuda", gpu.device)
        assert gpu["communicators_made"] == (route == "auto")

    gpus.run_world(main, size, transport=route)


def test_a_world_whose_verdicts_take_three_rounds(gpus):
    def main(world, gpu):
        gpu_checks.all_to_alls(world, "cpu")
        world.synchronize()

    gpus.run_world(main, 5)


def test_fsdp(gpus):
    address = free_address()

    def main(rank, gpu):
        dist.init_process_group("multiworld", f"tcp://{address}", rank=rank, world_size=2)
        gpu_checks.fsdp(mw.world_of(), "cpu")
        assert gpu["groups"] > 0

    gpus.run_ranks(main, 2)


def test_the_end_event_follows_a_late_launch(gpus):
    def main(world, gpu):
        gpu["launch_delay_us"] = 30_000
        for _ in range(3):
            dist.all_reduce(tensor := data(world.rank, 9), group=world.group)
            same(tensor, total(world, 9))

    gpus.run_world(main, 2)


def test_a_kernel_waits_for_the_stream_of_its_call(gpus):
    def main(world, gpu):
        gpu["user_busy"] = 1
        work = dist.all_reduce(tensor := torch.zeros(9), group=world.group, async_op=True)
        with pytest.raises(TimeoutError):
            work.wait(BRIEF)
        until(lambda: gpu["kernels"] == 1)
        tensor.copy_(data(world.rank, 9))
        gpu["user_busy"] = 0
        work.wait()
        same(tensor, total(world, 9))

    gpus.run_world(main, 2)


@pytest.mark.parametrize("busy", ["user_busy", "hold_kernels"])
def test_a_barrier_waits_for_the_current_stream_and_earlier_collectives(gpus, busy):
    def main(world, gpu):
        gpu["hold_kernels"] = busy == "hold_kernels"
        dist.all_reduce(tensor := data(world.rank, 9), group=world.group, async_op=True)
        gpu[busy] = 1
        threading.Timer(0.1, gpu.__setitem__, (busy, 0)).start()
        dist.barrier(world.group)
        assert gpu[busy] == 0
        same(tensor, total(world, 9))

    gpus.run_world(main, 2)


def test_tensors_outlive_a_dropped_work_and_no_more(gpus):
    def main(world, gpu):
        gpu["hold_kernels"] = 1
        storage = StorageWeakRef((tensor := torch.ones(9)).untyped_storage())
        dist.all_reduce(tensor, group=world.group, async_op=True)
        del tensor
        until(lambda: gpu["kernels"] == 1)
        assert not storage.expired()
        gpu["hold_kernels"] = 0
        until(storage.expired)

        source = weakref.ref(tensor := torch.ones(9))
        storage = StorageWeakRef(tensor.untyped_storage())
        work = dist.all_gather_into_tensor(torch.empty(18), tensor, world.group, async_op=True)
        del tensor
        work.wait()
        assert source() is None
        assert storage.expired()

    gpus.run_world(main, 2)


def test_in_flight_kernels_and_channels_are_bounded(gpus):
    def main(world, gpu):
        gpu["hold_kernels"] = 1
        tensors = [data(world.rank, 3) + i for i in range(100)]
        for tensor in tensors:
            dist.all_reduce(tensor, group=world.group, async_op=True)
        until(lambda: gpu["kernels"] >= 32)
        with pytest.raises(TimeoutError):
            world.synchronize(0.1)
        gpu["hold_kernels"] = 0
        world.synchronize()
        for i, tensor in enumerate(tensors):
            same(tensor, total(world, 3) + 2 * i)
        assert gpu["most_kernels"] == gpu["max_ctas"] == 32

    gpus.run_world(main, 2)


def test_cpu_and_cuda_collectives_need_no_common_order(gpus):
    def main(world, gpu):
        works = []
        for on_gpu in (world.rank == 0, world.rank != 0):
            C.imitate_gpu(on_gpu)
            tensor = data(world.rank, 5 + on_gpu)
            works.append((dist.all_reduce(tensor, group=world.group, async_op=True), tensor))
        C.imitate_gpu(True)
        for work, tensor in works:
            work.wait()
            same(tensor, total(world, len(tensor)))
        world.synchronize()

    gpus.run_world(main, 2)


def test_threads_share_worlds_and_one_poller(gpus):
    address = free_address()

    def main(rank, gpu):
        done = []

        def use(name):
            gpu.set_device(gpu.device)
            world = mw.create_world(name, rank, 2, address)
            for _ in range(30):
                dist.all_reduce(tensor := data(rank, 9), group=world.group)
                same(tensor, total(world, 9))
            world.synchronize()
            done.append(name)

        threads = [threading.Thread(target=use, args=(name,)) for name in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(done) == ["a", "b", "c"]
        assert gpu["communicators"] == 3
        until(lambda: gpu.threads() == ["mw-nccl-poller"])

    gpus.run_ranks(main, 2)


def test_what_was_sent_arrives_after_its_sender_has_left(gpus):
    posted, sent = Flags(), Flags()

    def main(world, gpu):
        dist.all_reduce(torch.ones(1), group=world.group)
        world.synchronize()  # Or its kernel could be held too.
        if world.rank == 0:
            gpu["hold_kernels"] = 1
            work = dist.isend(data(0, 99_999), group=world.group, group_dst=1)
            posted.wait()
            until(lambda: gpu["kernels"] == 1)
            assert not work.is_completed()
            threading.Timer(0.4, gpu.__setitem__, ("hold_kernels", 0)).start()
            world.destroy()
            sent.set()
            return
        if world.rank == 1:
            work = dist.irecv(tensor := torch.empty(99_999), group=world.group, group_src=0)
            assert not work.is_completed()
            posted.set()
            work.wait()
            same(tensor, data(0, 99_999))
        sent.wait()
        until(lambda: 0 in world.departed)
        transfer = dist.send if world.rank == 1 else dist.recv
        transfer(tensor := data(world.rank, 5), 3 - world.rank, world.group)
        world.synchronize()
        same(tensor, data(1, 5))

    gpus.run_world(main, 3)


def test_an_interpreter_ends_cleanly_with_work_on_the_gpu(double):
    script = """
import ctypes, sys, threading, torch, torch.distributed as dist, multiworld as mw
from multiworld._extension import C
C.load_cuda(sys.argv[1])
C.imitate_gpu(True)
ctypes.CDLL(sys.argv[1]).imitationSet(b"launch_delay_us", ctypes.c_long(50000))
world = mw.create_world("w", 0, 1, dist.HashStore())
dist.all_reduce(torch.ones(9)[::2], group=world.group, async_op=True).get_future_result().then(
    lambda done: print("verdict", done.value()))
"""
    done = run_script(script, double, env={"MULTIWORLD_NCCL_LIBRARY": str(double)})
    assert (done.returncode, done.stdout) == (0, "verdict 0\n"), done.stderr
