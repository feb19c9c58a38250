"""Compares multiworld and MPI with the minimal ring of bare_ring.cc, a hardware baseline.

mpiexec -n 2 python benchmarks/python/bare_ring.py
"""

import ctypes
import functools
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from multiworld._bench import backends, measure
from multiworld._bench.cases import Case

MEBIBYTES = (1, 4, 16, 64)


def build(folder: Path) -> None:
    flags = ["-std=c++20", "-O3", "-march=native", "-fPIC", "-shared"]
    source = Path(__file__).with_suffix(".cc")
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, source, "-o", folder / "ring"], check=True
    )


def compare(rank: int, folder: Path) -> None:
    library = ctypes.CDLL(str(folder / "ring"))
    shared = torch.from_file(
        str(folder / "memory"), True, library.shared_bytes(), dtype=torch.uint8
    )
    group = dist.new_group()
    assert isinstance(group, dist.ProcessGroup)
    if rank == 0:
        print(f"{'microseconds':<20}{'multiworld':>12}{'MPI':>12}{'ring':>12}", end="")
        print(f"{'ours / ring':>14}{'MPI / ours':>12}{'MPI / ring':>12}")
    for operation in ("round_trip", "all_reduce"):
        for size in MEBIBYTES:
            case = Case(operation, size << 20, rank, 2, torch.empty(0))
            rings, data = (ctypes.c_void_p(each.data_ptr()) for each in (shared, case.input))
            count = ctypes.c_size_t(len(case.input))
            calls: dict[str, backends.Call] = {
                "multiworld": backends.torch_call(group, case),
                "mpi": backends.mpi_call(case),
                "ring": functools.partial(library[operation], rings, rank, data, count),
            }
            ours, mpi, ring = measure.measure(calls, case, seconds=0.5).values()
            if rank == 0:
                times = "".join(f"{seconds * 1e6:>12.0f}" for seconds in (ours, mpi, ring))
                ratios = f"{ours / ring:>14.2f}{mpi / ours:>12.2f}{mpi / ring:>12.2f}"
                print(f"{operation:<12}{size:>4} MiB{times}{ratios}", flush=True)


def main() -> None:
    world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    if world.size != 2:
        sys.exit(__doc__)
    os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as own:
        if world.rank == 0:
            build(Path(own))
        folder = Path(world.bcast(own))
        dist.init_process_group(
            "multiworld", f"file://{folder}/store", rank=world.rank, world_size=2
        )
        compare(world.rank, folder)
        dist.destroy_process_group()
        world.Barrier()


if __name__ == "__main__":
    main()
