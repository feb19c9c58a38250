"""Healthy worlds: results, order, lifetimes and bounds."""

import threading
import time
import weakref

import gpu_checks
import pytest
import torch
import torch.distributed as dist
from gpu_checks import same, total
from torch.multiprocessing.reductions import StorageWeakRef

import multiworld as mw
from multiworld._extension import C

from gpu.engine.helpers import LONG, data, gpu, ones, reduce_async, transfer, warm, works
from gpu.support import nccl_threads
from harness import Flags, free_address, run_script, until

pytestmark = pytest.mark.virtual


@pytest.mark.parametrize(("size", "nonblocking"), [(1, "0"), (3, "1")])
def test_against_a_reference(gpus, monkeypatch, size, nonblocking):
    monkeypatch.setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", nonblocking)

    def main(world, device):
        for check in gpu_checks.ALL:
            check(world, device)
            world.synchronize()
        assert world.device == device
        assert gpu["blocking"] == 1 - int(nonblocking)

    gpus.run_world(main, size)


def test_a_world_whose_results_take_three_rounds(gpus):
    def main(world, device):
        gpu_checks.all_to_alls(world, device)
        world.synchronize()

    gpus.run_world(main, 5)


def test_the_end_event_follows_a_late_launch(gpus, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")

    def main(world, device):
        gpu["launch_delay_us"] = 30_000
        for _ in range(3):
            dist.all_reduce(tensor := data(world.rank, 9), group=world.group)
            same(tensor, total(world, 9))

    gpus.run_world(main, 2)


@pytest.mark.parametrize("busy", ["stream", "collective"])
def test_a_barrier_waits_for_the_current_stream_and_earlier_collectives(gpus, busy):
    address = free_address()

    def main(rank, device):
        world, other = (mw.create_world(name, rank, 2, address) for name in "ab")
        works(world)
        gpu["hold_kernels"] = 1
        tensor = data(rank, 9)
        work = reduce_async(other if busy == "stream" else world, tensor)
        if busy == "stream":
            work.wait()
        threading.Timer(0.1, gpu.__setitem__, ("hold_kernels", 0)).start()
        dist.barrier(world.group)
        assert gpu["hold_kernels"] == gpu["kernels"] == 0
        work.wait(LONG)
        same(tensor, total(world, 9))

    gpus.run_ranks(main, 2)


def test_tensors_of_a_dropped_work_are_freed_when_it_ends(gpus):
    def main(world, device):
        gpu["hold_kernels"] = 1
        storage = StorageWeakRef((tensor := ones(9)).untyped_storage())
        dist.all_reduce(tensor, group=world.group, async_op=True)
        del tensor
        until(lambda: gpu["kernels"] == 1)
        assert not storage.expired()
        gpu["hold_kernels"] = 0
        until(storage.expired)

        source = weakref.ref(tensor := ones(9))
        storage = StorageWeakRef(tensor.untyped_storage())
        work = dist.all_gather_into_tensor(
            torch.empty(18, device="cuda"), tensor, world.group, async_op=True
        )
        del tensor
        work.wait()
        assert source() is None
        assert storage.expired()
        world.synchronize()

    gpus.run_world(main, 2)


def test_a_collective_waits_for_room_among_the_kernels_in_flight(gpus):
    def main(world, device):
        works(world)
        tensors = [data(world.rank, 9) + i for i in range(100)]
        gpu["hold_kernels"] = 1
        # Longer than a transfer would wait for a free slot.
        threading.Timer(1.5, gpu.__setitem__, ("hold_kernels", 0)).start()
        for tensor in tensors:
            reduce_async(world, tensor)
        torch.cuda.synchronize()
        for i, tensor in enumerate(tensors):
            same(tensor, total(world, 9) + 2 * i)
        assert gpu["most_kernels"] <= gpu["max_ctas"] == 32

    gpus.run_world(main, 2)


def test_receives_queue_on_the_host_beyond_the_kernels_in_flight(gpus):
    def main(world, device):
        warm(world)
        tensors = [data(world.rank, 3) + world.rank * i for i in range(50)]
        if world.rank == 1:
            dist.barrier(world.group)
        for tensor in tensors:
            transfer(world, tensor)
        if world.rank == 0:
            assert gpu["kernels"] == 32
            dist.barrier(world.group)
        world.synchronize()
        for i, tensor in enumerate(tensors):
            same(tensor, data(1, 3) + i)

    gpus.run_world(main, 2)


def test_cpu_and_cuda_collectives_need_no_common_order(gpus):
    def main(world, device):
        issued = []
        for on_gpu in (world.rank == 0, world.rank != 0):
            tensor = data(world.rank, 6) if on_gpu else data(world.rank, 5).cpu()
            issued.append((dist.all_reduce(tensor, group=world.group, async_op=True), tensor))
        for work, tensor in issued:
            work.wait()
            same(tensor, total(world, len(tensor)))
        world.synchronize()

    gpus.run_world(main, 2)


def test_threads_share_worlds_and_one_watchdog(gpus):
    address = free_address()

    def main(rank, device):
        done = []

        def use(name):
            torch.cuda.set_device(device)
            world = mw.create_world(name, rank, 2, address)
            with torch.cuda.stream(torch.cuda.Stream()):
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
        until(lambda: sorted(nccl_threads()) == ["mw-nccl-poll", "mw-nccl-watch"])

    gpus.run_ranks(main, 2)


def test_what_was_sent_arrives_after_its_sender_has_left(gpus):
    posted, sent = Flags(), Flags()

    def main(world, device):
        dist.all_reduce(ones(1), group=world.group)
        world.synchronize()  # Otherwise `hold_kernels` could catch that kernel too.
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
            work = dist.irecv(
                tensor := torch.empty(99_999, device="cuda"), group=world.group, group_src=0
            )
            assert not work.is_completed()
            posted.set()
            work.wait()
            same(tensor, data(0, 99_999))
        sent.wait()
        until(lambda: 0 in world.departed)
        move = dist.send if world.rank == 1 else dist.recv
        move(tensor := data(world.rank, 5), 3 - world.rank, world.group)
        world.synchronize()
        same(tensor, data(1, 5))

    gpus.run_world(main, 3)


def test_leaving_waits_for_a_synchronous_call_that_a_slow_peer_has_yet_to_make(gpus):
    def main(world, device):
        works(world)
        tensor = data(world.rank, 9)
        if world.rank == 0:
            dist.all_reduce(tensor, group=world.group)
            return world.destroy()
        time.sleep(1)  # Longer than destroy() waits for an operation that nobody has waited on.
        return works(world)

    gpus.run_world(main, 2)


@pytest.mark.parametrize("held", [0, 1])
def test_an_interpreter_leaves_no_thread_inside_nccls_init(gpus, held):
    def main(world, device):
        gpu["hold_init"] = held
        world._backend.bind(device.index)
        world._backend.connect(False)
        until(lambda: gpu["communicators_made"])
        C.stop_nccl()
        until(lambda: "mw-nccl-launch" not in nccl_threads())
        return gpu["aborts_begun"]

    assert gpus.run_world(main, 1) == [held]


def test_an_interpreter_ends_cleanly_with_work_on_the_gpu():
    script = """
import torch, torch.distributed as dist, multiworld as mw, virtual_gpu
virtual_gpu.set("launch_delay_us", 50000)
world = mw.create_world("w", 0, 1, dist.HashStore())
work = dist.all_reduce(torch.ones(9, device="cuda")[::2], group=world.group, async_op=True)
work.get_future_result().then(lambda done: print("result", done.value()))
"""
    done = run_script(script)
    assert (done.returncode, done.stdout) == (0, "result 0\n"), done.stderr
