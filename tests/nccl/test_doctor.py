"""Tests of `multiworld doctor`. Each forks, since a loaded NCCL would affect later tests."""

import contextlib
import io
import os

from multiworld._cli import doctor


def run_doctor(cluster, timeout=None, **environment):
    def main():
        os.environ.update(environment)
        if timeout is not None:
            doctor._SELF_TEST_TIMEOUT = timeout
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return doctor.main(), output.getvalue()

    return cluster.start(main).result(240)


def test_a_healthy_machine_with_a_risky_setting(cluster):
    status, output = run_doctor(cluster, NCCL_LAUNCH_ORDER_IMPLICIT="1")
    assert status == 0, output
    report = [(line[:15].strip(), line[15:]) for line in output.splitlines()]
    assert {"torch", "CUDA", "NCCL", "shared memory"} <= dict(report).keys()
    assert dict(report)["address"].startswith("127.0.0.1, from MULTIWORLD_SOCKET_IFNAME=lo")
    assert any(text.startswith("NCCL_LAUNCH_ORDER_IMPLICIT=1: ") for _, text in report)
    assert ("self-test", "passed: cpu tensors summed over shm, and a death was reported") in report


def test_each_problem_is_named_and_hides_no_other(cluster):
    status, output = run_doctor(
        cluster, 0.0, MULTIWORLD_NCCL_LIBRARY="/no/such.so", MULTIWORLD_SOCKET_IFNAME="nonesuch"
    )
    assert status == 1
    for words in ("/no/such.so", "nonesuch", "no result after"):
        assert words in output
