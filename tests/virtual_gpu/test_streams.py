"""Streams run late and in order, and events and graphs behave as CUDA's do."""

import ctypes

import pytest
import torch


def test_the_default_stream_runs_late_and_in_order(run, gpu):
    def main():
        pinned = torch.zeros(1, pin_memory=True)
        with gpu.stalled():
            tensor = torch.ones(1, device="cuda")
            for digit in range(2, 6):
                tensor.mul_(10).add_(digit)
            pinned.copy_(tensor, non_blocking=True)
            event = torch.cuda.current_stream().record_event()
            assert (event.query(), pinned.item()) == (False, 0)
        event.synchronize()
        assert (pinned.item(), gpu.get("torch_kernels")) == (12345, 9)

    assert run(main) == []


def test_a_copy_reads_pinned_memory_late_and_pageable_memory_at_once(run, gpu):
    def main():
        sources = [torch.ones(1, pin_memory=True), torch.ones(1)]
        with gpu.stalled():
            copies = [source.to("cuda", non_blocking=True) for source in sources]
            for source in sources:
                source.fill_(2)
        assert [copy.item() for copy in copies] == [2, 1]

    assert run(main) == []


def test_only_a_stream_that_waits_is_held_up_by_another(run, gpu):
    def main():
        stuck, waiting, free = (torch.cuda.Stream(priority=-n) for n in range(3))
        assert [stream.priority for stream in (stuck, waiting, free)] == [0, -1, -2]
        with gpu.stalled(stuck):
            waiting.wait_stream(stuck)
            with torch.cuda.stream(free):
                assert torch.ones(1, device="cuda").item() == 1
            assert not waiting.query()
        waiting.synchronize()

    assert run(main) == []


def test_events_time_a_sleep(run):
    def main():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(5_000_000)
        end.record()
        end.synchronize()
        assert start.elapsed_time(end) >= 5

    assert run(main) == []


def test_a_graph_runs_only_when_replayed(run):
    def main():
        tensor, side = torch.ones(1, device="cuda"), torch.cuda.Stream()
        flag = torch.zeros(1, dtype=torch.uint8, pin_memory=True)
        memset = ctypes.CDLL("libcudart.so.13").cudaMemsetAsync
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                tensor.mul_(2)
            pointers = [ctypes.c_void_p(each) for each in (flag.data_ptr(), side.cuda_stream)]
            assert memset(pointers[0], 7, ctypes.c_size_t(1), pointers[1]) == 0
            torch.cuda.current_stream().wait_stream(side)
            result = tensor + 1
        assert (tensor.item(), flag.item()) == (1, 0)
        graph.replay()
        graph.replay()
        assert (result.item(), flag.item()) == (5, 7)

    assert run(main) == []


def test_a_capture_fails_with_a_stream_that_has_not_joined(run):
    def capture(side):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.ones(1, device="cuda")

    def main():
        with pytest.raises(RuntimeError, match="unjoined work"):
            capture(torch.cuda.Stream())

    assert run(main) == []


@pytest.mark.parametrize(
    ("mode", "own_thread", "allowed"),
    [
        ("global", False, False),
        ("thread_local", False, True),
        ("thread_local", True, False),
        ("relaxed", True, True),
    ],
)
def test_the_capture_mode_says_who_may_query_an_event(run, nccl, mode, own_thread, allowed):
    def capture(event):
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
            torch.ones(1, device="cuda")
            event.query() if own_thread else nccl.in_thread(event.query).result()

    def main():
        event = torch.cuda.current_stream().record_event()
        if allowed:
            capture(event)
        else:
            with pytest.raises(RuntimeError, match="previous error during capture"):
                capture(event)

    assert run(main) == []
