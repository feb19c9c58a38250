"""Runs a program that starts Ray, in a network namespace with nothing but loopback."""

import subprocess
import sys

import pytest

from harness import PROGRAM_TIMEOUT, run_program

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def output_under_ray(home, *arguments):
    if subprocess.run(["env", *ISOLATED, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    # Even with usage statistics off, Ray asks cloud metadata services where it is, unless it finds
    # this file in the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {
        "HOME": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback.
        "RAY_worker_niceness": "0",  # By default its workers would starve beside other tests.
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": int(PROGRAM_TIMEOUT),
    }
    done = run_program(*ISOLATED, sys.executable, *arguments, env=variables)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout
