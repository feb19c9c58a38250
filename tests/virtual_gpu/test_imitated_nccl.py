"""The imitation of NCCL keeps the bad sides of the real one."""

import os
from pathlib import Path

import pytest
import torch

from harness import until

INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = range(3, 8)
SUM, AVG = 0, 4


def pair(nccl):
    """Two blocking ranks in this process, on devices 1 and 2."""
    unique_id, made = nccl.unique_id(), []
    nccl.library.ncclGroupStart()
    for rank in range(2):
        with torch.cuda.device(rank + 1):
            made.append(nccl.init(2, rank, unique_id))
    assert nccl.library.ncclGroupEnd() == 0
    return made


def test_the_first_collective_blocks_until_the_peer_calls_and_later_ones_do_not(run, gpu, nccl):
    def main():
        ranks, tensors = pair(nccl), [torch.ones(2, device=device) for device in (1, 2)]
        streams = [torch.cuda.default_stream(device) for device in (1, 2)]

        def call(rank):
            return nccl.all_reduce(ranks[rank], tensors[rank], stream=streams[rank])

        first = nccl.in_thread(lambda: call(0))
        until(lambda: gpu.get("groups"))
        assert (first.done(), gpu.get("kernels")) == (False, 0)
        assert (call(1), first.result(), call(0)) == (0, 0, 0)
        assert not streams[0].query()
        assert call(1) == 0
        assert [tensor.tolist() for tensor in tensors] == [[4, 4]] * 2

    assert run(main) == []


@pytest.mark.parametrize("early", [True, False], ids=["faulty", "correct"])
def test_an_abort_ends_a_blocked_call_and_must_not_free_under_it(run, gpu, nccl, early):
    def main():
        communicator, tensor = pair(nccl)[0], torch.ones(2, device="cuda")
        stream = torch.cuda.current_stream()
        gpu.set("ignore_abort", early)
        blocked = nccl.in_thread(lambda: nccl.all_reduce(communicator, tensor, stream=stream))
        until(lambda: gpu.get("groups"))

        def abort():
            nccl.library.ncclGroupStart()
            nccl.library.ncclCommAbort(communicator)
            if not early:
                blocked.result()
            return nccl.library.ncclGroupEnd()

        aborting = nccl.in_thread(abort)
        if early:
            assert "while another thread was inside" in until(gpu.take_complaints)[0]
            gpu.set("ignore_abort", 0)
        assert (blocked.result(), aborting.result()) == (INTERNAL_ERROR, 0)

    assert run(main) == []


def test_an_aborted_kernel_ends_normally_over_garbage(run, gpu, nccl):
    def main():
        communicator, tensor = nccl.init(), torch.ones(2, device="cuda")
        gpu.set("hold_kernels", 1)
        nccl.all_reduce(communicator, tensor)
        assert nccl.library.ncclCommAbort(communicator) == 0
        assert tensor.view(torch.uint8).tolist() == [0x5A] * 8
        assert nccl.all_reduce(communicator, tensor) == INVALID_ARGUMENT

    assert run(main) == ["a communicator was used after it was freed"]


def test_a_graph_keeps_an_aborted_communicator_from_being_freed(run, gpu, nccl):
    def main():
        communicator, tensor = nccl.init(), torch.ones(2, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            nccl.all_reduce(communicator, tensor)
        graph.replay()
        assert tensor.tolist() == [1, 1]
        aborting = nccl.in_thread(lambda: nccl.library.ncclCommAbort(communicator))
        until(lambda: gpu.get("aborts_begun"))
        graph.replay()
        assert tensor.view(torch.uint8).tolist() == [0x5A] * 8
        assert not aborting.done()
        graph.reset()
        assert (aborting.result(), gpu.get("communicators")) == (0, 0)

    assert run(main) == []


def test_a_communicator_runs_one_kernel_at_a_time_on_any_streams(run, gpu, nccl):
    def main():
        communicator, tensor = nccl.init(), torch.empty(2, device="cuda")
        streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        with gpu.stalled(streams[0]):
            for stream in streams:
                nccl.all_reduce(communicator, tensor, stream=stream)
            assert not streams[1].query()
        streams[1].synchronize()
        assert gpu.get("kernels_ended") == 2

    assert run(main) == []


def test_a_nonblocking_communicator_takes_no_call_in_progress_and_errors_stick(run, gpu, nccl):
    def main():
        gpu.set("hold_init", 1)
        communicator = nccl.init(blocking=False, expected=IN_PROGRESS)
        assert nccl.state(communicator) == IN_PROGRESS
        gpu.set("hold_init", 0)
        until(lambda: nccl.state(communicator) == 0)
        tensor = torch.empty(2, device="cuda")
        assert nccl.all_reduce(communicator, tensor) == IN_PROGRESS
        until(lambda: nccl.state(communicator) == 0)
        gpu.set("network_error", 1)
        assert nccl.state(communicator) == REMOTE_ERROR
        gpu.set("network_error", 0)
        assert nccl.all_reduce(communicator, tensor) == REMOTE_ERROR

        gpu.set("hold_init", 1)
        communicator = nccl.init(blocking=False, expected=IN_PROGRESS)
        assert nccl.all_reduce(communicator, tensor) == INVALID_ARGUMENT

    assert run(main) == ["ncclAllReduce was called while the last call is in progress"]


@pytest.mark.parametrize(
    ("version", "op", "written"), [(22809, AVG, 4096), (22809, SUM, 4097), (22907, AVG, 4097)]
)
def test_one_rank_of_an_old_release_skips_the_last_elements(run, gpu, nccl, version, op, written):
    def main():
        gpu.set("version", version)
        output = torch.zeros(4097, device="cuda")
        nccl.all_reduce(nccl.init(), torch.ones_like(output), output, op)
        assert output.sum().item() == written

    assert run(main) == []


@pytest.mark.parametrize(("hosts", "result"), [("aa", INVALID_USAGE), ("ab", 0)])
def test_two_ranks_share_a_gpu_only_as_two_hosts(cluster, nccl, hosts, result):
    unique_id = nccl.unique_id()

    def main(rank):
        os.environ["NCCL_HOSTID"] = hosts[rank]
        nccl.init(2, rank, unique_id, expected=result)

    for member in cluster.start_ranks(main, 2):
        member.result()


def test_a_communicator_leaves_nothing_behind(run, nccl):
    def held():
        return os.listdir("/proc/self/fd"), Path("/proc/self/maps").read_text().count("SYSV")

    def main():
        before = held()
        for communicator in pair(nccl):
            assert held() != before
            nccl.library.ncclCommAbort(communicator)
        assert held() == before

    assert run(main) == []
