"""Runs a program that starts Ray, in a network namespace with nothing but loopback."""

import os
import subprocess
import sys

import pytest

TIMEOUT = 900  # For a test. Ray starts a dozen interpreters, and several of them import torch.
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
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback.
        "RAY_worker_niceness": "0",  # By default its workers would starve beside other tests.
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(TIMEOUT),
    }
    command = [*ISOLATED, sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | variables, timeout=TIMEOUT - 20
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout
