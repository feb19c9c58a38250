"""Time per call, and memory per communicator."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from gpu.support import COUNT, LONG, is_tearing_down, reduce_async
from harness import ROOT, free_address, until


@pytest.mark.hardware
@pytest.mark.timeout(150)
def test_the_benchmark_beside_torchs_backend(gpu_count, finding):
    """Reports the figures of `make bench-gpu`, without asserting anything about them."""
    if gpu_count < 2 and "GPU_TESTS_CANNOT_SHARE" in os.environ:
        pytest.skip("NCCL ranks cannot share a GPU here")
    command = [sys.executable, ROOT / "benchmarks/python/gpu.py", "--ranks", "2"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        try:
            for line in run.stdout:
                finding(line.rstrip())
            assert run.wait() == 0
        finally:
            with contextlib.suppress(ProcessLookupError):  # Leave no rank running on the GPU.
                os.killpg(run.pid, signal.SIGKILL)


@pytest.mark.timeout(150)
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

    lost = max(gpus.run_ranks(main, 2, hang_timeout=120))
    finding(f"{lost} MiB were not given back")
    assert lost < 50, "at least 1 MiB for each communicator"
