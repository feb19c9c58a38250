"""Runs the NCCL engine's C++ benchmark on the virtual GPU, so that it is ready for a real one."""

import os
import subprocess

import pytest

from multiworld._extension import C

from harness import ROOT, run_program

pytestmark = pytest.mark.virtual


@pytest.mark.slow
def test_it_checks_and_times_both_contestants(cluster):
    tree, name = ROOT / "build" / "bench", "multiworld_bench_nccl"
    options = ["-DMULTIWORLD_BENCHMARKS=ON", *os.environ.get("CMAKE_ARGS", "").split()]
    subprocess.run(["cmake", "-S", ROOT, "-B", tree, *options], check=True)
    subprocess.run(["cmake", "--build", tree, "--target", name, "--parallel", "2"], check=True)

    libraries = cluster.start(lambda: (C.load_nccl()[0], C.load_cuda(""))).result()
    done = run_program(tree / "benchmarks" / "cpp" / name, *libraries, "2", "64")
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[2:]]
    assert [(row[:2], len(row)) for row in rows] == [(["64", "1"], 5), (["64", "16"], 5)]
