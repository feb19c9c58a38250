"""`multiworld bench`. These check what it reports, never how fast anything is."""

import importlib.util
import json
import os
import sys

import pytest
import torch
import torch.distributed as dist

from multiworld._bench import measure, mpi
from multiworld._bench.arguments import OPERATIONS
from multiworld._bench.cases import Case
from multiworld._cli import main

from harness import free_port, run_program

QUICK = ["--seconds", "0.001", "--sizes", "4,96K"]


def python(*arguments):
    return run_program(sys.executable, "-m", *arguments)


@pytest.mark.slow
def test_every_operation_is_checked_beside_every_rival(tmp_path):
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    done = python("multiworld", "bench", "--operations", ",".join(OPERATIONS), *QUICK, *files)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["format"], report["buffers"]) == (1, "unchanged")
    assert report["mpi"].startswith("MPICH")
    rows = report["rows"]
    assert [row["operation"] for row in rows[::2]] == list(OPERATIONS)
    assert [row["bus_bytes"] / row["bytes"] for row in rows[1::2]] == [2, 1, 1, 1, 0.5, 0.5, 0.5, 1]
    assert all(list(row["seconds"]) == ["multiworld", "gloo", "mpi", "fake"] for row in rows)
    assert len(done.stdout.splitlines()) >= 4 + len(rows)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_it_runs_under_torchrun_with_an_odd_number_of_ranks():
    where = ["--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    what = ["--dtype", "bfloat16", "--operations", "round_trip,reduce_scatter", *QUICK]
    done = python("torch.distributed.run", *where, "-m", "multiworld", "bench", *what)
    assert done.returncode == 0, done.stderr
    assert "# ranks 3, dtype bfloat16" in done.stdout
    assert done.stdout.count("reduce_scatter") == 2


@pytest.mark.parametrize("fresh", [False, True])
def test_fresh_buffers_are_written_before_every_timed_call(cluster, fresh):
    def main():
        dist.init_process_group("multiworld", store=dist.HashStore(), rank=0, world_size=1)
        case, seen = Case("broadcast", 4, 0, 1, torch.empty(0)), []

        def call():
            seen.append(case.input.item())
            case.input.fill_(1)

        measure.measure({"fake": call}, case, 1e-9, fresh)
        return seen

    # Each round starts with one untimed call. The first round times two calls, and the rest one.
    timed = 0 if fresh else 1
    assert cluster.start(main).result() == [0, timed, timed] + [1, timed] * 7


def test_another_mpi_is_taken_from_its_folder_and_kept_to_shared_memory(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mpiexec").touch(0o755)
    assert mpi.find_mpiexec(tmp_path) == str(tmp_path / "bin/mpiexec")
    variables = mpi.environment(tmp_path, {"MPI4PY_LIBMPI": "/elsewhere", "OMPI_MCA_pml": "ucx"})
    assert variables["MPI4PY_LIBMPI"] == str(tmp_path / "lib")
    assert (variables["I_MPI_FABRICS"], variables["OMPI_MCA_pml"]) == ("shm", "ucx")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_that_does_nothing_fails_the_check(operation):
    case = Case(operation, 64, 1, 2, torch.empty(0))
    case.fill()
    assert not case.is_correct()


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({}, ["--sizes", "1X"], "'1X' is no size"),
        ({}, ["--sizes", "9999999999999G"], "more than this machine's memory"),
        ({}, ["--operations", "gossip"], "not one of round_trip"),
        ({}, ["--json", "/no/such/folder/out.json"], "cannot write"),
        ({}, ["--rivals", "mpi", "--dtype", "float16"], "it has no float16"),
        ({}, ["--rivals", "deepspeed", "--dtype", "float64"], "it has no float64"),
        ({}, ["--mpi", "/no/such/folder"], "has no bin/mpiexec"),
        ({}, ["--plot", "out.xyz"], "ends in one of"),
        ({"WORLD_SIZE": "1", "RANK": "0"}, [], "2 ranks or more"),
        ({"WORLD_SIZE": "2", "RANK": ""}, [], "must set RANK and WORLD_SIZE"),
    ],
)
def test_bad_flags_are_reported_before_anything_starts(cluster, capfd, variables, flags, message):
    if "--plot" in flags and not importlib.util.find_spec("matplotlib"):
        message = "pip install matplotlib"

    def bench():
        os.environ.update(variables)
        sys.argv = ["multiworld", "bench", *QUICK, *flags]
        try:
            return main()
        except SystemExit as refusal:
            return refusal.code

    assert cluster.start(bench).result() in (1, 2)
    printed = capfd.readouterr()
    assert message in printed.err
    assert not printed.out
