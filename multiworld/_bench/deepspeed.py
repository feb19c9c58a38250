"""DeepSpeed's shared-memory all_reduce, as a rival."""

import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from multiworld._bench.cases import Case


def connect() -> Callable[[Case], Callable[[], object] | None]:
    """Sets DeepSpeed up among the default group. The first use on a machine compiles its kernel."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    accelerator = importlib.import_module("deepspeed.accelerator").get_accelerator()
    extension = accelerator.create_op_builder("ShareMemCommBuilder").load(verbose=False)

    # DeepSpeed opens no socket here. It names its files after the address, and never removes them.
    run = torch.tensor(os.getpid())
    dist.broadcast(run, 0)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    os.environ.update(LOCAL_SIZE=str(ranks), MASTER_ADDR="multiworld", MASTER_PORT=str(int(run)))
    extension.initialize(ranks, rank)
    dist.barrier()
    for file in Path("/dev/shm").glob(f"deepspeed_*_multiworld_{int(run)}_{rank}"):
        file.unlink()

    all_reduce = torch.ops.deepspeed.inference_all_reduce_.default
    return lambda case: functools.partial(all_reduce, case.input) if case.is_all_reduce else None
