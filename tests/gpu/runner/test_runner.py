"""The runner of `make test-gpu`, on a small checkout with made-up tests. It needs no GPU."""

import os
import shutil
import subprocess
import sys

import pytest

from gpu.runner import order
from gpu.runner.extension import Extension
from harness import ROOT

SETUP = """
from pathlib import Path
from gpu.runner.extension import Extension

path = Extension(Path.cwd()).path
path.parent.mkdir(parents=True, exist_ok=True)
path.write_text(Path("csrc/a.cc").read_text())
print("compiled")
"""


class Checkout:
    def __init__(self, root):
        self.root = root
        for folder in ("tests/gpu/runner", "multiworld/_build"):
            shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("test_*"))
        shutil.copy(ROOT / "pyproject.toml", root)
        (root / "csrc").mkdir()
        (root / "csrc/a.cc").write_text("first")
        (root / "CMakeLists.txt").touch()
        (root / "setup.py").write_text(SETUP)

    def add(self, name, body="pass", arguments=""):
        file, function = name.split("::")
        with (self.root / "tests/gpu" / file).open("a") as source:
            source.write(f"import os, time, pytest\ndef {function}({arguments}):\n    {body}\n")

    def run(self, *arguments, folder="out"):
        """The exit status, and the new results as pairs of a kind and a test."""
        path = f"{self.root}/tests:{ROOT}:{os.environ.get('PYTHONPATH', '')}"
        done = subprocess.run(
            [sys.executable, "-m", "gpu.runner", "--results", folder, *arguments],
            cwd=self.root,
            env=os.environ | {"PYTHONPATH": path, "PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
        )
        lines = [tuple(line.split(": ")[:2]) for line in done.stdout.splitlines()]
        return done.returncode, [line for line in lines if line[0] != "note"]

    def read(self, name):
        return (self.root / name).read_text()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


FIRST, SECOND, THIRD = order.STAGES["1"][1], order.STAGES["2"][0], order.STAGES["3"][0]
OTHER = "test_a.py::test_other"


def test_the_order_the_stages_and_what_failed(checkout):
    for name in (OTHER, THIRD, order.PROBE, FIRST):
        checkout.add(name)
    checkout.add(SECOND, "assert os.path.exists('fixed'), os.environ['NCCL_DEBUG']")
    probe, first, third, other = (("passed", name) for name in (order.PROBE, FIRST, THIRD, OTHER))

    assert checkout.run() == (1, [probe, first, ("FAILED", SECOND), third, other])
    assert f"AssertionError: {os.environ.get('NCCL_DEBUG', 'WARN')}" in checkout.read("out/log.txt")
    assert checkout.run("--stages", "1", "3") == (0, [probe, first, third])
    (checkout.root / "fixed").touch()
    again = checkout.run("--stages", "failed", "--previous", "out", folder="next")
    assert again == (0, [probe, ("passed", SECOND)])
    assert checkout.run("--stages", "failed", folder="next") == (0, [probe])


def test_the_build_is_skipped_while_the_sources_are_unchanged(checkout):
    checkout.add(OTHER)
    checkout.run()
    shutil.rmtree(checkout.root / "multiworld/_native")
    assert checkout.run("--previous", "out", folder="next")[0] == 0
    assert "compiled" not in checkout.read("next/log.txt")
    assert Extension(checkout.root).path.read_text() == "first"

    (checkout.root / "csrc/a.cc").write_text("second")
    checkout.run(folder="next")
    assert Extension(checkout.root).path.read_text() == "second"


def test_the_deadline_includes_the_build(checkout):
    (checkout.root / "setup.py").write_text("import time; time.sleep(600)")
    assert checkout.run("--seconds", "1") == (1, [])
    assert "the deadline has passed" in checkout.read("out/results.txt")


def with_fixtures(checkout):
    """Gives the made-up tests the real `gpus` fixture, on one GPU that they never touch."""
    for name in ("conftest", "harness", "suites", "gpu/conftest", "gpu/stacks", "gpu/support"):
        shutil.copy(ROOT / f"tests/{name}.py", checkout.root / f"tests/{name}.py")
    (checkout.root / "tests/networks").symlink_to(ROOT / "tests/networks")
    with (checkout.root / "tests/gpu/conftest.py").open("a") as conftest:
        conftest.write("torch.cuda.device_count = lambda: 1\n")


def test_a_hung_test_is_cut_off_and_a_failed_probe_leaves_what_can_still_run(checkout):
    with_fixtures(checkout)
    ranks = "gpus.run_ranks(lambda *_: {}, {}, set_device=False, check=False)".format
    transport = "os.environ['MULTIWORLD_TRANSPORT']"
    checkout.add(order.PROBE, "assert False")
    checkout.add(FIRST, ranks(0, 2), "gpus")
    checkout.add(SECOND, f"assert {ranks(transport, 2)} == ['host'] * 2", "gpus")
    # This made-up test moves the deadline, so that nothing depends on how long imports take.
    checkout.add(
        THIRD, f"finding('seen'); {ranks(0, 1)}; shorten(request)", "gpus, finding, request"
    )
    checkout.add("test_a.py::test_hangs", ranks("time.sleep(600)", 1), "gpus")
    checkout.add(OTHER)
    with (checkout.root / "tests/gpu" / THIRD.split("::")[0]).open("a") as source:
        source.write(SHORTEN)

    assert checkout.run() == (
        1,
        [
            ("FAILED", order.PROBE),
            ("skipped", FIRST),
            ("passed", SECOND),
            ("finding", THIRD.split("::")[1]),
            ("passed", THIRD),
            ("FAILED", "test_a.py::test_hangs"),
        ],
    )
    assert f"no time for 1 tests, from {OTHER}" in checkout.read("out/results.txt")
    stacks = checkout.read("out/log.txt").partition("Threads of process")[2]
    assert 'test_a.py", line 3 in <lambda>' in stacks


SHORTEN = """
def shorten(request):
    from gpu.runner import plugin

    plugin.MIN_TIME_LEFT = 0.1
    request.config.option.deadline = time.monotonic() + 10
"""


def test_every_entry_of_the_order_names_a_test():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "tests/gpu"]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    entries = [order.PROBE, *order.OVER_THE_HOST, *(e for s in order.STAGES.values() for e in s)]
    assert [entry for entry in entries if f"\ntests/gpu/{entry}" not in f"\n{listed}"] == []
