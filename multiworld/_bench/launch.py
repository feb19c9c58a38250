"""Selects the rival backends, and starts the ranks unless a launcher already has."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from multiworld._bench import mpi
from multiworld._bench.arguments import RIVALS
from multiworld._bench.measure import run_rank
from multiworld._bench.report import SHOW_PROGRESS, check_plot
from multiworld._subprocesses import module_command

_STORE = "_MULTIWORLD_BENCH_STORE"  # Set for the ranks that this command starts.


def main(arguments: argparse.Namespace) -> int:
    if not arguments.operations:
        raise ValueError("--operations names none")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch sees no GPU")
    if arguments.fresh and arguments.device != "cpu":
        raise ValueError("--fresh needs --device cpu")
    if arguments.plot and _STORE not in os.environ:
        check_plot(arguments.plot)
    under_torchrun = "WORLD_SIZE" in os.environ and _STORE not in os.environ
    arguments.rivals = _rivals(arguments, under_torchrun)

    if under_torchrun:
        run_rank(arguments, "env://", *_rank_and_size_from_launcher())
    elif _STORE not in os.environ:
        return _start_ranks(arguments)
    elif "mpi" in arguments.rivals:
        world = importlib.import_module("mpi4py.MPI").COMM_WORLD
        if world.size != arguments.ranks:
            raise ValueError(
                f"{mpi.find_mpiexec(arguments.mpi)} is not of the MPI that mpi4py uses"
            )
        run_rank(arguments, os.environ[_STORE], world.rank, world.size)
    else:
        run_rank(arguments, os.environ[_STORE], int(os.environ["RANK"]), arguments.ranks)
    return 0


def _rank_and_size_from_launcher() -> tuple[int, int]:
    rank, ranks = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not rank.isdecimal() or not ranks.isdecimal():
        raise ValueError(f"a launcher must set RANK and WORLD_SIZE, not {rank!r} and {ranks!r}")
    if int(ranks) < 2:
        raise ValueError(f"it needs 2 ranks or more, and the launcher started {ranks}")
    return int(rank), int(ranks)


def _rivals(arguments: argparse.Namespace, under_torchrun: bool) -> list[str]:
    reasons = {name: _why_unavailable(name, arguments, under_torchrun) for name in RIVALS}
    # DeepSpeed takes part only on request, because it compiles for a minute at first.
    usual = [name for name in RIVALS if not reasons[name] and name != "deepspeed"]
    rivals = usual if arguments.rivals is None else list(arguments.rivals)
    if arguments.mpi and "mpi" not in rivals:
        rivals.append("mpi")
    for name in rivals:
        if reasons[name]:
            raise ValueError(f"{name} cannot take part: {reasons[name]}")
    return rivals


def _why_unavailable(rival: str, arguments: argparse.Namespace, under_torchrun: bool) -> str | None:
    if rival == "nccl" and not (arguments.device == "cuda" and dist.is_nccl_available()):
        return "it needs --device cuda, and a torch with NCCL"
    if rival in ("gloo", "mpi", "deepspeed") and arguments.device != "cpu":
        return "it needs --device cpu"
    if rival not in ("mpi", "deepspeed"):
        return None
    if under_torchrun or arguments.transport != "auto":
        return "it is compared only through shared memory, on ranks that this command starts"
    if rival == "deepspeed":
        return _why_no_deepspeed(arguments.dtype)
    if arguments.dtype not in ("float32", "float64"):
        return f"it has no {arguments.dtype}"
    if not importlib.util.find_spec("mpi4py") or not mpi.find_mpiexec(arguments.mpi):
        return "pip install mpi4py" if arguments.mpi else "pip install mpich mpi4py"
    return None


def _why_no_deepspeed(dtype: str) -> str | None:
    if dtype == "float64":
        return "it has no float64"
    if dtype != "float32" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return f"it needs AVX-512 for {dtype}"
    return None if importlib.util.find_spec("deepspeed") else "pip install deepspeed"


def _start_ranks(arguments: argparse.Namespace) -> int:
    command = [*module_command("multiworld"), *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        environ = {"GLOO_SOCKET_IFNAME": "lo", "MULTIWORLD_SOCKET_IFNAME": "lo", **os.environ}
        environ[_STORE] = f"file://{folder}/store"
        if sys.stderr.isatty():
            environ[SHOW_PROGRESS] = "1"
        if "mpi" in arguments.rivals:
            command = [mpi.find_mpiexec(arguments.mpi) or "", "-n", str(arguments.ranks), *command]
            environ = mpi.environment(arguments.mpi, environ)
            return _supervise([subprocess.Popen(command, env=environ)])
        ranks = map(str, range(arguments.ranks))
        return _supervise([subprocess.Popen(command, env=environ | {"RANK": r}) for r in ranks])


def _supervise(processes: list[subprocess.Popen[bytes]]) -> int:
    """Waits for all processes. If one fails, ends the rest, which rival backends would block."""
    try:
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                return int(any(statuses))
            time.sleep(0.2)
    finally:
        for process in processes:
            process.terminate()
            process.wait()
