"""What each rank does."""

import argparse
import functools
import os
import statistics
import time

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._bench import backends
from multiworld._bench.backends import Call, Contestant
from multiworld._bench.cases import Case
from multiworld._bench.report import Report
from multiworld._c10d.private import no_op

_ROUNDS = 7


def run_rank(arguments: argparse.Namespace, store: str, rank: int, ranks: int) -> None:
    torch.set_num_threads(1)
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
    options = mw.Options(transport=arguments.transport, min_size=1)
    dist.init_process_group("multiworld", store, rank=rank, world_size=ranks, pg_options=options)
    field = {name: _contestant(name) for name in ("multiworld", *arguments.rivals)}
    like = torch.empty(0, dtype=getattr(torch, arguments.dtype), device=arguments.device)

    report = Report(arguments, ranks) if rank == 0 else None
    for operation in arguments.operations:
        for size in arguments.sizes:
            case = Case(operation, size, rank, ranks, like)
            if report:
                report.announce(case)
            calls = {name: contestant(case) for name, contestant in field.items()}
            times = contest(calls, case, arguments.seconds)
            if report:
                report.add(case, times)
    dist.destroy_process_group()
    if report:
        report.finish()


def contest(calls: dict[str, Call], case: Case, seconds: float) -> dict[str, float]:
    """Checks each one's result, and then times it."""
    for name, call in calls.items():
        if name != "fake":
            _check(name, call, case)
    case.clear()
    return _race(calls, seconds, case.input.is_cuda)


def _contestant(name: str) -> Contestant:
    if name == "mpi":
        return backends.through_mpi
    if name == "fake":
        no_op.register()
    group = dist.new_group(backend=name)
    assert isinstance(group, dist.ProcessGroup)
    return functools.partial(backends.through_torch, group)


def _check(name: str, call: Call, case: Case) -> None:
    case.fill()
    call()
    if _largest(not case.is_right()):
        raise RuntimeError(f"{name} gave a wrong result for {case.operation} of {case.size} bytes")


def _race(calls: dict[str, Call], seconds: float, on_gpu: bool) -> dict[str, float]:
    """Each one's median time per call. They take turns, so that a noisy moment hits them alike."""

    def lap(call: Call, count: int) -> float:
        dist.barrier()
        call()
        _drain(on_gpu)
        start = time.perf_counter()
        for _ in range(count):
            call()
        _drain(on_gpu)
        return _largest(time.perf_counter() - start) / count

    counts = {name: int(seconds / _ROUNDS / lap(call, 2)) + 1 for name, call in calls.items()}
    rounds = [{name: lap(calls[name], counts[name]) for name in calls} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _drain(on_gpu: bool) -> None:
    if on_gpu:
        torch.cuda.synchronize()


def _largest(value: float) -> float:
    tensor = torch.tensor(float(value), dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()
