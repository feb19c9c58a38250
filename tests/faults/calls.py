"""Calls that all differ, by the start of their descriptions in an error."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

LARGE = 100_000


def blocks(group, count):
    return [torch.ones(count) for _ in range(group.size())]


def on_root(group, count):
    return blocks(group, count) if group.rank() == 0 else None


CALLS = {
    "barrier()": lambda g: dist.barrier(g),
    "all_reduce(float32[4], SUM)": lambda g: dist.all_reduce(torch.ones(4), group=g),
    "all_reduce(float32[5], SUM)": lambda g: dist.all_reduce(torch.ones(5), group=g),
    "all_reduce(float32[4], MAX)": lambda g: dist.all_reduce(torch.ones(4), ReduceOp.MAX, g),
    "all_reduce(int32[4], SUM)": lambda g: dist.all_reduce(torch.ones(4).int(), group=g),
    f"all_reduce(float32[{LARGE}], SUM)": lambda g: dist.all_reduce(torch.ones(LARGE), group=g),
    "broadcast(float32[4], root=0)": lambda g: dist.broadcast(torch.ones(4), 0, g),
    "broadcast(float32[4], root=1)": lambda g: dist.broadcast(torch.ones(4), 1, g),
    f"broadcast(float32[{LARGE}], root=1)": lambda g: dist.broadcast(torch.ones(LARGE), 1, g),
    "reduce(float32[4], SUM, root=0)": lambda g: dist.reduce(torch.ones(4), 0, group=g),
    f"reduce(float32[{LARGE}], SUM, root=1)": lambda g: dist.reduce(torch.ones(LARGE), 1, group=g),
    "gather(float32[4], root=0)": lambda g: dist.gather(torch.ones(4), on_root(g, 4), 0, g),
    "scatter(float32[4], root=0)": lambda g: dist.scatter(torch.ones(4), on_root(g, 4), 0, g),
    "all_gather(float32[": lambda g: dist.all_gather(blocks(g, 4), torch.ones(4), g),
    "reduce_scatter(float32[": lambda g: dist.reduce_scatter(torch.ones(4), blocks(g, 4), group=g),
    "all_to_all(float32)": lambda g: dist.all_to_all(blocks(g, 4), blocks(g, 4), g),
}
