"""Turns a case into a call without arguments, through torch.distributed or through mpi4py."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._bench.cases import Case

Call = Callable[[], object]
Backend = Callable[[Case], Call | None]  # None if the backend lacks the operation.

# Torch 2.13 renamed these, and warns when the old names are used.
_all_gather: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def torch_call(group: dist.ProcessGroup, case: Case) -> Call:
    bind = functools.partial
    source, target, partner = case.input, case.output, case.partner
    if case.operation == "direct_all_reduce" and dist.get_backend(group) == "multiworld":
        return bind(mw.world_of(group).all_reduce, source)
    calls: dict[str, Call] = {
        "round_trip": _round_trip(
            case, bind(dist.send, source, partner, group), bind(dist.recv, source, partner, group)
        ),
        "broadcast": bind(dist.broadcast, source, 0, group),
        "all_reduce": bind(dist.all_reduce, source, group=group),
        "all_gather": bind(_all_gather, target, source, group),
        "reduce_scatter": bind(_reduce_scatter, target, source, group=group),
        "all_to_all": bind(dist.all_to_all_single, target, source, group=group),
        "new_group": bind(_in_new_group, dist.get_backend(group), source),
    }
    return calls["all_reduce" if case.is_all_reduce else case.operation]


def _in_new_group(backend: str, tensor: torch.Tensor) -> None:
    group = dist.new_group(backend=backend)
    assert isinstance(group, dist.ProcessGroup)
    dist.all_reduce(tensor, group=group)
    _ = tensor[0].item()  # On a GPU, this waits for the kernel.
    dist.destroy_process_group(group)


def mpi_call(case: Case) -> Call:
    mpi = importlib.import_module("mpi4py.MPI")
    bind, world = functools.partial, mpi.COMM_WORLD
    kind = mpi.FLOAT if case.input.dtype == torch.float32 else mpi.DOUBLE
    source, target = (
        (mpi.buffer.fromaddress(each.data_ptr(), each.nbytes), kind)
        for each in (case.input, case.output)
    )

    def in_new_group() -> None:
        fresh = world.Dup()
        fresh.Allreduce(mpi.IN_PLACE, source)
        fresh.Free()

    calls: dict[str, Call] = {
        "round_trip": _round_trip(
            case, bind(world.Send, source, case.partner), bind(world.Recv, source, case.partner)
        ),
        "broadcast": bind(world.Bcast, source, 0),
        "all_reduce": bind(world.Allreduce, mpi.IN_PLACE, source),
        "all_gather": bind(world.Allgather, source, target),
        "reduce_scatter": bind(world.Reduce_scatter_block, source, target),
        "all_to_all": bind(world.Alltoall, source, target),
        "new_group": in_new_group,
    }
    return calls["all_reduce" if case.is_all_reduce else case.operation]


def _round_trip(case: Case, send: Call, receive: Call) -> Call:
    if case.partner is None:
        return lambda: None
    first, second = (send, receive) if case.rank < case.partner else (receive, send)
    return lambda: (first(), second())
