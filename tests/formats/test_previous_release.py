"""Runs this checkout together with processes of release 0.3.0: `make test-previous-release`."""

import os
import signal
import sys
import traceback

import pytest

from formats import member
from harness import ROOT

PREVIOUS = os.environ.get("PREVIOUS_RELEASE")

pytestmark = pytest.mark.skipif(not PREVIOUS, reason="it needs a build of release 0.3.0")


@pytest.fixture(params=["tcp", "file"])
def store(request, cluster, tmp_path):
    return cluster.start_store() if request.param == "tcp" else f"file://{tmp_path}/store"


@pytest.fixture(params=[0, 1], ids=["previous-leads", "current-leads"])
def start(request, cluster, store):
    """Returns a function that starts a program. Ranks alternate between the two releases."""

    def run_previous(*arguments):
        os.chdir(PREVIOUS)
        environment = os.environ | {"PYTHONPATH": f"{PREVIOUS}:{ROOT / 'tests'}"}
        command = [sys.executable, "-m", "formats.member", *map(str, arguments)]
        os.execve(sys.executable, command, environment)

    def run_current(program, *arguments):
        """Prints any error and reports it by exit status, as a separate program would."""
        try:
            program(*arguments)
        except BaseException:
            traceback.print_exc()
            raise

    def start(program, rank, size, transport="auto"):
        if rank % 2 == request.param:
            return cluster.start(run_previous, program.__name__, rank, size, store, transport)
        return cluster.start(run_current, program, rank, size, store, transport)

    return start


def test_a_shared_world(start, transport):
    members = [start(member.share_a_world, rank, 4, transport) for rank in range(4)]
    assert members.pop().status() == -signal.SIGKILL
    newcomer = start(member.share_a_world, -1, 4, transport)
    assert [each.status() for each in (*members, newcomer)] == [0] * 4


def test_a_training_run_refuses_the_other_release(start):
    assert [each.status() for each in [start(member.train, rank, 2) for rank in range(2)]] == [0, 0]


def test_a_shared_pipeline(start):
    client, *stages = [start(member.serve, rank, 3) for rank in range(3)]
    assert client.status() == 0
    for stage in stages:
        stage.signal(signal.SIGTERM)
    assert [stage.status() for stage in stages] == [0, 0]
