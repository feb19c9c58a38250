"""Runs this checkout against processes of release 0.3.0: `make test-previous-release`."""

import os
import signal
import sys
import traceback

import pytest

from formats import member
from harness import ROOT, until

PREVIOUS = os.environ.get("PREVIOUS_RELEASE")

pytestmark = pytest.mark.skipif(not PREVIOUS, reason="it needs a build of release 0.3.0")


def run_previous(program, store):
    os.chdir(PREVIOUS)
    environment = os.environ | {"PYTHONPATH": f"{PREVIOUS}:{ROOT / 'tests'}"}
    command = [sys.executable, "-m", "formats.member", program.__name__, store]
    os.execve(sys.executable, command, environment)


def run_current(program, store):
    """Prints any error and reports it by exit status, as a separate program would."""
    try:
        program(store)
    except BaseException:
        traceback.print_exc()
        raise


@pytest.fixture(params=[1, -1], ids=["previous-first", "current-first"])
def releases(request):
    """The release that is there first, and the one that comes later."""
    return (run_previous, run_current)[:: request.param]


@pytest.mark.parametrize(
    ("hold", "state", "join"),
    [
        (member.hold_a_root, 0, member.complete_the_world),
        (member.hold_a_world, 1, member.join_the_world),
    ],
    ids=["forming", "formed"],
)
def test_a_world_refuses_the_other_release(cluster, store, releases, hold, state, join):
    first, later = releases
    holder = cluster.start(first, hold, store)
    cluster.start(until, lambda: (member.read(store, member.RECORD) or b"---")[2] == state).result()
    assert cluster.start(later, member.be_refused, store).status() == 0
    assert (cluster.start(first, join, store).status(), holder.status()) == (0, 0)


def test_a_pipeline_refuses_the_other_release(cluster, store, releases):
    first, later = releases
    worker = cluster.start(first, member.hold_a_pipeline, store)
    assert cluster.start(later, member.be_refused_by_the_pipeline, store).status() == 0
    assert cluster.start(first, member.call_the_pipeline, store).status() == 0
    worker.signal(signal.SIGTERM)
    assert worker.status() == 0
