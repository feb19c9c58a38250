"""The benchmark's main loop, which every rank runs."""

import argparse
import functools
import os
import statistics
import time

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._bench import deepspeed
from multiworld._bench.backends import Backend, Call, mpi_call, torch_call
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
    backends = {name: _create_backend(name) for name in ("multiworld", *arguments.rivals)}
    like = torch.empty(0, dtype=getattr(torch, arguments.dtype), device=arguments.device)

    report = Report(arguments, ranks) if rank == 0 else None
    for operation in arguments.operations:
        for size in arguments.sizes:
            case = Case(operation, size, rank, ranks, like)
            if report:
                report.show_progress(case)
            calls = {name: call for name, backend in backends.items() if (call := backend(case))}
            times = measure(calls, case, arguments.seconds, arguments.fresh)
            if report:
                report.add(case, times)
    dist.destroy_process_group()
    if report:
        report.finish()


def measure(
    calls: dict[str, Call], case: Case, seconds: float, fresh: bool = False
) -> dict[str, float]:
    """Checks each backend's result, and returns its median seconds per call.

    The backends alternate over several rounds, so that noise affects them equally. With `fresh`,
    each call gets an input that this rank has just written, so no peer has it in its cache.
    """

    def synchronize() -> None:
        if case.input.is_cuda:
            torch.cuda.synchronize()

    def time_unchanged(call: Call, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return time.perf_counter() - start

    def time_fresh(call: Call, count: int) -> float:
        total = 0.0
        for _ in range(count):
            case.clear()
            start = time.perf_counter()
            call()
            total += time.perf_counter() - start
        return total

    def timed(call: Call, count: int) -> float:
        dist.barrier()
        call()
        synchronize()
        return _max_over_ranks((time_fresh if fresh else time_unchanged)(call, count)) / count

    for name, call in calls.items():
        if name != "fake":
            _check(name, call, case)
    case.clear()
    counts = {name: int(seconds / _ROUNDS / timed(call, 2)) + 1 for name, call in calls.items()}
    rounds = [{name: timed(calls[name], counts[name]) for name in calls} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _create_backend(name: str) -> Backend:
    if name == "mpi":
        return mpi_call
    if name == "deepspeed":
        return deepspeed.connect()
    if name == "fake":
        no_op.register()
    group = dist.new_group(backend=name)
    assert isinstance(group, dist.ProcessGroup)
    return functools.partial(torch_call, group)


def _check(name: str, call: Call, case: Case) -> None:
    case.fill()
    call()
    if _max_over_ranks(not case.is_correct()):
        raise RuntimeError(f"{name} gave a wrong result for {case.operation} of {case.size} bytes")


def _max_over_ranks(value: float) -> float:
    tensor = torch.tensor(float(value), dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()
