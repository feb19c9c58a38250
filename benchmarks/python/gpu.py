"""Times operations on CUDA tensors against torch's NCCL backend, in the same run.

python benchmarks/python/gpu.py [--ranks N] [--largest BYTES]

With more ranks than GPUs, all share the first over NCCL's sockets. Then only small tensors are
tried, and only the host's times mean anything. The same holds on the virtual GPU.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw

SIZES = {"4 KiB": 2**12, "1 MiB": 2**20, "16 MiB": 2**24, "256 MiB": 2**28}
ROUNDS = 41
LARGEST_SHARED = 2**20
CALLS = 24  # Below a world's limit of kernels in flight, so no call waits for the GPU.
STEP_CYCLES = 20_000_000  # Keeps the GPU busy for 10 to 20 ms, as a training step would.

Group = dist.ProcessGroup
Operation = Callable[[torch.Tensor, torch.Tensor, Group, bool], object]


def transfer(full: torch.Tensor, _: torch.Tensor, group: Group, async_op: bool) -> object:
    """From each even rank to the next."""
    rank = group.rank()
    if rank ^ 1 >= group.size():
        return None
    work = (dist.irecv if rank & 1 else dist.isend)(full, rank ^ 1, group)
    return work if async_op or work is None else work.wait()


OPERATIONS: dict[str, Operation] = {
    "all_reduce": lambda full, _, group, async_op: dist.all_reduce(
        full, group=group, async_op=async_op
    ),
    "all_gather": lambda full, shard, group, async_op: dist.all_gather_into_tensor(
        full, shard, group, async_op
    ),
    "reduce_scatter": lambda full, shard, group, async_op: dist.reduce_scatter_tensor(
        shard, full, group=group, async_op=async_op
    ),
    "send, recv": transfer,
}


def calls(operation: Operation, full: torch.Tensor, async_op: bool, group: Group) -> list[float]:
    """Seconds per call: until the GPU is done, until the call returns, and of host CPU time."""
    shard = torch.zeros(len(full) // group.size(), device=full.device)
    torch.cuda.synchronize()
    dist.barrier()
    start, cpu_start = time.perf_counter(), time.thread_time()
    works = [operation(full, shard, group, async_op) for _ in range(CALLS)]
    issued, cpu = time.perf_counter(), time.thread_time()
    for work in works:
        if isinstance(work, dist.Work):
            work.wait()
    torch.cuda.synchronize()
    spans = time.perf_counter() - start, issued - start, cpu - cpu_start
    return [span / CALLS for span in spans]


def end_of_step(tensor: torch.Tensor, group: Group) -> list[float]:
    """Seconds from the end of the last kernel until the host may act on its result.

    With torch's backend that takes a wait for the stream, which proves nothing about the other
    ranks. With multiworld it takes `world.synchronize()`, as in `Replicas.commit()`.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    dist.barrier()
    start.record()
    start.synchronize()
    began = time.perf_counter()
    torch.cuda._sleep(STEP_CYCLES)
    dist.all_reduce(tensor, group=group)
    end.record()
    if dist.get_backend(group) == "multiworld":
        mw.world_of(group).synchronize()
    end.synchronize()
    return [time.perf_counter() - began - start.elapsed_time(end) / 1000]


def compare(title: str, groups: list[Group], one_round: Callable[[Group], list[float]]) -> None:
    """Interleaves the groups, so that noise affects both equally. The first round is a warm-up."""
    rounds = [[one_round(group) for group in groups] for _ in range(ROUNDS + 1)][1:]
    dist.all_reduce(slowest := torch.tensor(rounds, dtype=torch.float64), dist.ReduceOp.MAX)
    line = f"{title:<31}"
    for kind in slowest.unbind(2):
        theirs, ours = (statistics.median(times.tolist()) for times in kind.unbind(1))
        line += f"{theirs * 1e6:>10.1f}{ours * 1e6:>12.1f}{ours / theirs:>8.3f}"
    if dist.get_rank() == 0:
        print(line, flush=True)


def measure(rank: int, ranks: int, largest: int, store: str) -> None:
    shared = ranks > torch.cuda.device_count()
    if shared:
        os.environ.update(NCCL_HOSTID=f"benchmark-{rank}", NCCL_NET="Socket", NCCL_MAX_CTAS="2")
        os.environ.update(NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
        largest = min(largest, LARGEST_SHARED)
    torch.cuda.set_device(0 if shared else rank)
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    groups: list[Any] = [dist.new_group(backend=backend) for backend in ("nccl", "multiworld")]
    if rank == 0:
        layout = f"{ranks} ranks on one" if shared else f"{ranks} x"
        print(f"{layout} {torch.cuda.get_device_name()}, torch {torch.__version__}")
        print(f"{'microseconds per call':<31}{'total':>30}{'host':>30}{'host CPU':>30}")
        print(f"{'':<31}" + f"{'nccl':>10}{'multiworld':>12}{'ratio':>8}" * 3)
    for name, operation in OPERATIONS.items():
        for label, size in SIZES.items():
            if size > largest:
                break
            full = torch.zeros(size // 4 // ranks * ranks, device="cuda")
            for async_op in (False, True):
                title = f"{name:<15}{label:>8}{'async' if async_op else 'sync':>8}"
                compare(title, groups, functools.partial(calls, operation, full, async_op))
    small = torch.zeros(1, device="cuda")
    compare("from a step's end to the host", groups, functools.partial(end_of_step, small))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=max(2, torch.cuda.device_count()))
    parser.add_argument("--largest", type=int, default=max(SIZES.values()), help="in bytes")
    arguments = parser.parse_args()
    ranks = arguments.ranks
    if ranks < 2:
        parser.error("--ranks must be at least 2: with one, NCCL launches nothing")
    if torch.cuda.device_count() == 0:
        sys.exit("this needs a GPU, and torch sees none")
    for backend in ("GLOO", "NCCL", "MULTIWORLD"):
        os.environ[f"{backend}_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(ranks) as pool:
        jobs = [(rank, ranks, arguments.largest, f"file://{folder}/store") for rank in range(ranks)]
        pool.starmap(measure, jobs, chunksize=1)


if __name__ == "__main__":
    main()
