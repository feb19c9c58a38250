"""`multiworld bench`. These check what it reports, never how fast anything is."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

from multiworld._bench.arguments import OPERATIONS
from multiworld._bench.cases import Case
from multiworld._cli import main

from harness import free_port

QUICK = ["--seconds", "0.001", "--sizes", "4,96K"]


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.mark.slow
def test_every_operation_is_checked_beside_every_rival(tmp_path):
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    done = python("multiworld", "bench", "--operations", ",".join(OPERATIONS), *QUICK, *files)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["operation"] for row in rows[::2]] == list(OPERATIONS)
    assert [row["bus_bytes"] / row["bytes"] for row in rows[1::2]] == [2, 1, 1, 0.5, 0.5, 0.5, 1]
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
