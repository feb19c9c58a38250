"""The control: torch's own backend="nccl" runs over the imitation of NCCL with no report."""

from types import SimpleNamespace

import gpu_checks
import pytest
import torch
import torch.distributed as dist

from harness import until

TWO_THREADS = "two threads used a communicator at once"

# The others need what backend="nccl" refuses: int16, bitwise reductions, strides, sparse tensors.
CHECKS = [
    "gathers",
    "reduce_scatters",
    "all_to_alls",
    "transfers",
    "coalesced",
    "chains",
    "futures",
    "ddp",
    "fsdp",
]
# Torch 2.11 gives NCCL a float as the factor of a bfloat16 sum, which makes the result zero.
if torch.__version__ >= "2.14":
    CHECKS.append("scaled_reductions")


@pytest.mark.parametrize(
    ("size", "eager", "nonblocking"), [(3, False, 0), (2, True, 0), (2, True, 1)]
)
def test_the_programs_that_multiworld_runs(run_nccl, gpu, monkeypatch, size, eager, nonblocking):
    monkeypatch.setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", str(nonblocking))
    # In nonblocking mode torch's watchdog breaks a rule of NCCL's, as the next test shows. With
    # this variable torch starts no watchdog.
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", str(nonblocking))

    def main(rank):
        gpu.set("report_order", 1)
        gpu.set("call_delay_us", 3000)  # So that any second thread is all but sure to be seen.
        world = SimpleNamespace(
            rank=rank, size=size, group=dist.group.WORLD, synchronize=torch.cuda.synchronize
        )
        for name in CHECKS:
            getattr(gpu_checks, name)(world, torch.device("cuda", rank + 1))
        assert gpu.get("blocking") != nonblocking

    assert run_nccl(main, size, eager) == []


def test_torchs_watchdog_polls_a_nonblocking_communicator_during_a_call(run_nccl, gpu, monkeypatch):
    """Torch holds a lock while it polls, but not while it enqueues. NCCL allows only one thread."""
    monkeypatch.setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")

    def main(rank):
        dist.all_reduce(tensor := torch.ones(1, device="cuda"))
        gpu.set("call_delay_us", 200_000)
        reports = []

        def is_reported():
            dist.all_reduce(tensor)  # The watchdog polls for as long as one is unfinished.
            reports.extend(gpu.take_complaints())
            return f"{TWO_THREADS}: ncclCommGetAsyncError began during ncclAllReduce" in reports

        with gpu.stalled():
            until(is_reported)
        assert all(each.startswith(TWO_THREADS) for each in reports + gpu.take_complaints())

    assert run_nccl(main, 1) == []


def test_every_dtype_rounds_as_torch_does(run_nccl):
    folds = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
    integers = [torch.int8, torch.uint8, torch.int32, torch.int64]

    def main(rank):
        torch.manual_seed(0)
        values = torch.rand(2, 500) * 10.0 ** torch.randint(-6, 2, (2, 500))
        for dtype in [*gpu_checks.FLOATS, *gpu_checks.FLOAT8, *integers]:
            parts = (values * torch.randn(500).sign() if dtype.is_signed else values).to(dtype)
            for name, fold in folds.items():
                dist.all_reduce(tensor := parts[rank].cuda(), getattr(dist.ReduceOp, name))
                wide = parts.float() if dtype in gpu_checks.FLOAT8 else parts
                gpu_checks.same(tensor, fold(*wide).to(dtype))
            dist.broadcast(tensor := parts[rank].cuda(), 1)
            gpu_checks.same(tensor, parts[1])

    assert run_nccl(main) == []


def test_a_split_group(run_nccl, gpu):
    def main(rank):
        group = dist.split_group(split_ranks=[[0, 2]])
        if rank != 1:
            dist.all_reduce(tensor := torch.tensor([rank + 1], device="cuda"), group=group)
            assert tensor.item() == 4
        assert gpu.get("calls.ncclCommSplit") == 1

    assert run_nccl(main, 3, eager=True) == []


def test_a_collective_in_a_graph(run_nccl):
    def main(rank):
        dist.all_reduce(tensor := torch.ones(1, device="cuda"))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(tensor, async_op=True).wait()
            dist.all_reduce(tensor)
        graph.replay()
        graph.replay()
        assert tensor.item() == 32

    assert run_nccl(main) == []
