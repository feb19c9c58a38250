"""Each kind of misuse is caught, and the correct program beside it is not."""

import ctypes
import threading

import pytest
import torch
import torch.distributed as dist

from harness import until

both = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "correct"])


def expect(reports, faulty, *parts):
    assert bool(reports) == faulty, reports
    assert all(part in report for part in parts for report in reports), reports


@both
def test_a_read_before_the_stream_has_waited(run, gpu, faulty):
    def main():
        tensor, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
        torch.cuda.synchronize()
        with gpu.stalled(side):
            with torch.cuda.stream(side):
                tensor.add_(1)
            if not faulty:
                torch.cuda.current_stream().wait_stream(side)
            doubled = tensor * 2
            if faulty:
                assert doubled.tolist() == [0] * 4
        assert faulty or doubled.tolist() == [2] * 4

    expect(run(main), faulty, "read before its stream has waited", "aten::mul", "aten::add_")


@both
def test_a_missing_wait_is_caught_although_the_work_has_ended(run, gpu, faulty):
    def main():
        side, pinned = torch.cuda.Stream(), torch.zeros(1, pin_memory=True)
        with torch.cuda.stream(side):
            tensor = torch.ones(1, device="cuda")
            pinned.copy_(tensor, non_blocking=True)
        until(pinned.item)
        if not faulty:
            until(side.query)
        assert tensor.item() == 1

    expect(run(main), faulty, "read before its stream has waited")


@both
def test_a_collective_that_is_not_waited_for(run_nccl, gpu, faulty):
    def main(rank):
        dist.all_reduce(tensor := torch.ones(4, device="cuda"))
        gpu.set("hold_kernels", 1)
        work = dist.all_reduce(tensor, async_op=True)
        if not faulty:
            work.wait()
        tensor.clone()
        gpu.set("hold_kernels", 0)
        work.wait()

    expect(run_nccl(main), faulty, "read before its stream has waited", "ncclAllReduce")


@both
def test_a_block_that_is_reused_while_another_stream_reads_it(run, gpu, faulty):
    def main():
        tensor, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with gpu.stalled(side):
            with torch.cuda.stream(side):
                copy = tensor.clone()
            if not faulty:
                tensor.record_stream(side)
            del tensor
            torch.full((4,), -1.0, device="cuda")
            torch.cuda.current_stream().synchronize()
        side.synchronize()
        assert copy.tolist() == [-1 if faulty else 1] * 4

    expect(run(main), faulty, "memory reused while another stream still reads it")


@both
def test_two_streams_may_share_a_tensor_but_no_element(run, faulty):
    def main():
        tensor = torch.zeros(4, 2, device="cuda")
        torch.cuda.synchronize()
        for column in (0, 0 if faulty else 1):
            with torch.cuda.stream(torch.cuda.Stream()):
                tensor[:, column].fill_(1)

    expect(run(main), faulty, "write before its stream has waited")


@both
def test_a_missing_wait_inside_a_graph(run, faulty):
    def main():
        tensor, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            side.wait_stream(capturing := torch.cuda.current_stream())
            with torch.cuda.stream(side):
                tensor.add_(1)
            if not faulty:
                capturing.wait_stream(side)
            tensor.clone()
            capturing.wait_stream(side)

    expect(run(main), faulty, "read before its stream has waited")


@both
@pytest.mark.parametrize(
    ("what", "report"), [("tensor", "uses memory of cuda:2"), ("stream", "its stream on cuda:2")]
)
def test_a_tensor_or_stream_of_another_device_in_nccl(run, nccl, faulty, what, report):
    def main():
        devices = {"tensor": 1, "stream": 1, what: 2 if faulty else 1}
        tensor = torch.empty(4, device=devices["tensor"])
        stream = torch.cuda.Stream(devices["stream"])
        assert bool(nccl.all_reduce(nccl.init(), tensor, stream=stream)) == faulty

    expect(run(main), faulty, "wrong device", report)


@both
def test_an_event_of_another_device(run, faulty):
    def main():
        cuda, event = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p()
        cuda.cudaEventCreate(ctypes.byref(event))
        stream = ctypes.c_void_p(torch.cuda.Stream(2 if faulty else 1).cuda_stream)
        assert bool(cuda.cudaEventRecord(event, stream)) == faulty

    expect(run(main), faulty, "wrong device: an event of cuda:1")


@both
def test_a_context_on_a_device_that_the_rank_does_not_use(run, gpu, faulty):
    def synchronize():
        if not faulty:
            torch.cuda.set_device(1)
        torch.cuda.synchronize()  # A new thread starts on device 0.

    def main():
        gpu.set("own_devices", 0b10)
        (thread := threading.Thread(target=synchronize)).start()
        thread.join()
        assert gpu.contexts() == ([0, 1] if faulty else [1])
        assert [n for n in range(4) if torch._C._cuda_hasPrimaryContext(n)] == gpu.contexts()

    expect(run(main), faulty, "made a context on cuda:0")


@both
@pytest.mark.parametrize(
    ("call", "knob"),
    [
        ("cudaFree", None),
        ("cudaFreeHost", None),
        ("ncclCommAbort", None),
        ("cudaDeviceSynchronize", "synchronize_locks"),
    ],
)
def test_a_device_wide_wait_behind_a_stuck_kernel_blocks_other_threads(
    run, gpu, nccl, faulty, call, knob
):
    def main():
        cuda, memory, pinned = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p(), ctypes.c_void_p()
        cuda.cudaMalloc(ctypes.byref(memory), ctypes.c_size_t(8))
        cuda.cudaHostAlloc(ctypes.byref(pinned), ctypes.c_size_t(8), 0)
        idle, stuck, event = nccl.init(), nccl.init(), ctypes.c_void_p()
        cuda.cudaEventCreate(ctypes.byref(event))
        wait = {
            "cudaFree": lambda: cuda.cudaFree(memory),
            "cudaFreeHost": lambda: cuda.cudaFreeHost(pinned),
            "ncclCommAbort": lambda: nccl.library.ncclCommAbort(idle),
            "cudaDeviceSynchronize": cuda.cudaDeviceSynchronize,
        }[call]
        if knob:
            gpu.set(knob, 1)
        gpu.set("hold_kernels", faulty)
        nccl.all_reduce(stuck, torch.empty(4, device="cuda"), stream=torch.cuda.Stream())

        waiter = nccl.in_thread(lambda: cuda.cudaSetDevice(1) or wait())
        until(lambda: gpu.get("device_waits") if faulty else waiter.done())
        query = nccl.in_thread(lambda: cuda.cudaEventQuery(event))
        if faulty:
            until(lambda: gpu.get("blocked_calls"))
            assert not waiter.done()
            assert not query.done()
            gpu.set("hold_kernels", 0)
        assert (waiter.result(), query.result()) == (0, 0)
        assert gpu.get("blocked_calls") == faulty

    assert run(main) == []


def test_by_default_synchronizing_the_device_holds_no_lock(run, gpu, nccl):
    def main():
        with gpu.stalled(torch.cuda.Stream()):
            waiter = nccl.in_thread(lambda: torch.cuda.synchronize(1))
            until(lambda: gpu.get("device_waits"))
            assert torch.ones(1, device="cuda").item() == 1
            assert not waiter.done()
        waiter.result()

    assert run(main) == []


@both
def test_two_communicators_in_different_orders(run_nccl, gpu, faulty):
    def main(rank):
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:
            dist.all_reduce(torch.ones(1, device="cuda"), group=group)
        gpu.set("report_order", 1)
        works = [
            dist.all_reduce(torch.ones(1, device="cuda"), group=group, async_op=True)
            for group in (reversed(groups) if faulty and rank == 1 else groups)
        ]
        for work in works:
            work.wait()
        torch.cuda.synchronize()

    expect(run_nccl(main), faulty, "two communicators in different orders")
