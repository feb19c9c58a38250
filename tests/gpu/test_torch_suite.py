"""Torch's own distributed tests: those that it runs for NCCL."""

import json
import sys

import pytest
import torch

from harness import ROOT, SLOW_TEST_TIMEOUT, run_program

# The tests that cannot pass, and a part of what each must fail with.
EXPECTED_FAILURES = {
    "test_get_backend": "'multiworld' != 'nccl'",
    # These two match the words of ProcessGroupNCCL's error for `work.wait(timeout)`.
    "test_monitored_barrier_allreduce_hang": "the wait timed out",
    "test_monitored_barrier_allreduce_hang_wait_all_ranks": "the wait timed out",
}

# This test writes to a buffer during that buffer's all_reduce, on purpose. The virtual GPU reports
# the race under backend="nccl" too, unless the all_reduce is already known to be done.
RACES = "test_ddp_buffer_hook_allreduce_return_future"

# This test trains a large convolutional network many times: too slow on the virtual GPU.
TOO_LONG = "test_ddp_uneven_inputs"


@pytest.mark.slow
@pytest.mark.timeout(SLOW_TEST_TIMEOUT)  # Also on a real GPU.
def test_torch_suite(gpu_count):
    if gpu_count < 8:
        pytest.skip("some of torch's tests need 8 GPUs")
    script = ROOT / "tests/clients/torch_suite.py"
    done = run_program(sys.executable, script, "--cuda", "multiworld", f"^(?!{TOO_LONG}$)")
    assert done.returncode == 0, done.stderr[-4000:]
    outcomes = json.loads(done.stdout.splitlines()[-1])

    for name, reason in EXPECTED_FAILURES.items():
        assert reason in outcomes.pop(name), name
    if "aten::add_ on the default stream" in outcomes[RACES]:
        del outcomes[RACES]
    failures = [f"{name}: {outcome}" for name, outcome in outcomes.items() if outcome != "passed"]
    assert not failures, "\n".join(failures)
    passed = len(outcomes.keys() - {RACES})
    assert passed == 157 if torch.__version__.startswith("2.14.") else passed >= 150
