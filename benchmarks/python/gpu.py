"""Collectives on CUDA tensors, beside torch's NCCL backend in the same run.

python benchmarks/python/gpu.py [--ranks N]

With more ranks than GPUs, all share the first over NCCL's sockets. Then only small tensors are
tried, and only the host's time means anything.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

SIZES = {"4 KiB": 2**12, "1 MiB": 2**20, "16 MiB": 2**24, "256 MiB": 2**28}
ROUNDS = 9
LARGEST_SHARED = 2**20
CALLS = 24  # Fewer than a world keeps in flight, so that the host's time is its own.

Collective = Callable[[torch.Tensor, torch.Tensor, dist.ProcessGroup, bool], object]

COLLECTIVES: dict[str, Collective] = {
    "all_reduce": lambda whole, _, group, later: dist.all_reduce(
        whole, group=group, async_op=later
    ),
    "all_gather": lambda whole, part, group, later: dist.all_gather_into_tensor(
        whole, part, group, later
    ),
    "reduce_scatter": lambda whole, part, group, later: dist.reduce_scatter_tensor(
        part, whole, group=group, async_op=later
    ),
}


def one_round(
    collective: Collective, whole: torch.Tensor, group: dist.ProcessGroup, async_op: bool
) -> list[float]:
    """Seconds per call on the slowest rank: until the GPU is done, and on the calling thread."""
    part = torch.zeros(len(whole) // group.size(), device=whole.device)
    torch.cuda.synchronize()
    dist.barrier()
    start = time.perf_counter()
    works = [collective(whole, part, group, async_op) for _ in range(CALLS)]
    issued = time.perf_counter()
    for work in works:
        if isinstance(work, dist.Work):
            work.wait()
    torch.cuda.synchronize()
    times = torch.tensor([time.perf_counter() - start, issued - start], dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return (times / CALLS).tolist()


def measure(rank: int, ranks: int, store: str) -> None:
    import multiworld  # noqa: F401  (Registers the backend in a checkout that is not installed.)

    shared = ranks > torch.cuda.device_count()
    if shared:
        os.environ.update(NCCL_HOSTID=f"benchmark-{rank}", NCCL_NET="Socket", NCCL_MAX_CTAS="2")
        os.environ.update(NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
    torch.cuda.set_device(0 if shared else rank)
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    groups = [dist.new_group(backend=backend) for backend in ("nccl", "multiworld")]
    if rank == 0:
        layout = f"{ranks} ranks on one" if shared else f"{ranks} x"
        print(f"{layout} {torch.cuda.get_device_name()}, torch {torch.__version__}")
        print(f"{'microseconds per call':<31}{'total':>30}{'host':>30}")
        print(f"{'':<31}" + f"{'nccl':>10}{'multiworld':>12}{'ratio':>8}" * 2)
    for name, collective in COLLECTIVES.items():
        for label, size in SIZES.items():
            if shared and size > LARGEST_SHARED:
                break
            whole = torch.zeros(size // 4 // ranks * ranks, device="cuda")
            for async_op in (False, True):
                # They take turns, so that a noisy moment hits them alike. The first round connects.
                rounds = [
                    [one_round(collective, whole, group, async_op) for group in groups]
                    for _ in range(ROUNDS + 1)
                ][1:]
                line = f"{name:<15}{label:>8}{'async' if async_op else 'sync':>8}"
                for kind in range(2):
                    theirs, ours = (
                        statistics.median(times[who][kind] for times in rounds) for who in range(2)
                    )
                    line += f"{theirs * 1e6:>10.1f}{ours * 1e6:>12.1f}{ours / theirs:>8.3f}"
                if rank == 0:
                    print(line, flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=max(2, torch.cuda.device_count()))
    ranks = parser.parse_args().ranks
    if ranks < 1:
        parser.error("--ranks must be at least 1")
    if torch.cuda.device_count() == 0:
        sys.exit("this needs a GPU, and torch sees none")
    for backend in ("GLOO", "NCCL", "MULTIWORLD"):
        os.environ[f"{backend}_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(ranks) as pool:
        arguments = [(rank, ranks, f"file://{folder}/store") for rank in range(ranks)]
        pool.starmap(measure, arguments, chunksize=1)


if __name__ == "__main__":
    main()
