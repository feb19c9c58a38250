"""Torch's own distributed tests: all that Gloo passes, and the all_to_all tests."""

import json
import sys
from pathlib import Path

import pytest
import torch

from harness import SLOW_TEST_TIMEOUT, run_program

# The tests that depend on the backend's name or wording, each with a part of its expected error.
EXPECTED_FAILURES = {
    # DDP logs the name of the group's BackendType, which is CUSTOM for every plugin.
    "test_ddp_logging_data_cpu": "'custom' != 'multiworld'",
}
if torch.__version__ < "2.14":
    # Before torch 2.14, dist.monitored_barrier refuses any backend that is not named "gloo".
    for suffix in "gloo", "gloo_subgroup", "failure_order", "wait_all_ranks":
        EXPECTED_FAILURES[f"test_monitored_barrier_{suffix}"] = "only implemented for GLOO"
if torch.__version__.startswith("2.12."):
    # It expects Gloo's words for a timeout. Other releases lack this test, or skip it on Linux.
    EXPECTED_FAILURES["test_barrier_timeout_arg"] = "collective 1 timed out after 0.001 s"


@pytest.mark.timeout(SLOW_TEST_TIMEOUT)
def test_torch_suite():
    script = Path(__file__).with_name("torch_suite.py")
    done = run_program(sys.executable, script)
    assert done.returncode == 0, done.stderr[-4000:]
    outcomes = json.loads(done.stdout.splitlines()[-1])

    for name, reason in EXPECTED_FAILURES.items():
        assert reason in outcomes.pop(name), name
    needs_gpu = (
        "skipped: multi-gpu",
        "skipped: multi-device",
        "skipped: no_cuda",
        "skipped: no_acc",
    )
    ran = {name: outcome for name, outcome in outcomes.items() if not outcome.startswith(needs_gpu)}
    failures = [f"{name}: {outcome}" for name, outcome in ran.items() if outcome != "passed"]
    assert not failures, "\n".join(failures)
    assert len(ran) >= 115
    assert sum("all_to_all" in name for name in ran) >= 9
