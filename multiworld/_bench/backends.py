"""How each backend runs a case."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from multiworld._bench.cases import Case

Call = Callable[[], object]
Contestant = Callable[[Case], Call]

# Torch 2.13 renamed these, and warns of the old names.
_all_gather: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def through_torch(group: dist.ProcessGroup, case: Case) -> Call:
    bind = functools.partial
    given, taken, partner = case.input, case.output, case.partner
    calls: dict[str, Call] = {
        "round_trip": _round_trip(
            case, bind(dist.send, given, partner, group), bind(dist.recv, given, partner, group)
        ),
        "broadcast": bind(dist.broadcast, given, 0, group),
        "all_reduce": bind(dist.all_reduce, given, group=group),
        "all_gather": bind(_all_gather, taken, given, group),
        "reduce_scatter": bind(_reduce_scatter, taken, given, group=group),
        "all_to_all": bind(dist.all_to_all_single, taken, given, group=group),
        "new_group": bind(_in_new_group, dist.get_backend(group), given),
    }
    return calls[case.operation]


def _in_new_group(backend: str, tensor: torch.Tensor) -> None:
    group = dist.new_group(backend=backend)
    assert isinstance(group, dist.ProcessGroup)
    dist.all_reduce(tensor, group=group)
    _ = tensor[0].item()  # Waits for a GPU.
    dist.destroy_process_group(group)


def through_mpi(case: Case) -> Call:
    mpi = importlib.import_module("mpi4py.MPI")
    bind, world = functools.partial, mpi.COMM_WORLD
    kind = mpi.FLOAT if case.input.dtype == torch.float32 else mpi.DOUBLE
    given, taken = (
        (mpi.buffer.fromaddress(each.data_ptr(), each.nbytes), kind)
        for each in (case.input, case.output)
    )

    def in_new_group() -> None:
        fresh = world.Dup()
        fresh.Allreduce(mpi.IN_PLACE, given)
        fresh.Free()

    calls: dict[str, Call] = {
        "round_trip": _round_trip(
            case, bind(world.Send, given, case.partner), bind(world.Recv, given, case.partner)
        ),
        "broadcast": bind(world.Bcast, given, 0),
        "all_reduce": bind(world.Allreduce, mpi.IN_PLACE, given),
        "all_gather": bind(world.Allgather, given, taken),
        "reduce_scatter": bind(world.Reduce_scatter_block, given, taken),
        "all_to_all": bind(world.Alltoall, given, taken),
        "new_group": in_new_group,
    }
    return calls[case.operation]


def _round_trip(case: Case, send: Call, receive: Call) -> Call:
    if case.partner is None:
        return lambda: None
    first, second = (send, receive) if case.rank < case.partner else (receive, send)
    return lambda: (first(), second())
