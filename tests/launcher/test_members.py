"""Processes that join real worlds: evictions, the end of a run, and serving."""

import asyncio
import re
import signal
import time

import pytest

import multiworld as mw
from multiworld.serving import Client

from harness import START_TIMEOUT, Flags, until
from launcher.launchers import has_ended, state_of

pytestmark = pytest.mark.slow

JOIN = """
import multiworld as mw
store, size = os.environ["MULTIWORLD_STORE"], int(os.environ["MULTIWORLD_INITIAL_SIZE"])
world = mw.join_world("w", store, initial_size=size, heartbeat_timeout={})
"""


def test_an_evicted_process_that_holds_the_gil_is_dumped_and_replaced(launch, cluster):
    """The evictor has no launcher, so the notice can come only from the process itself."""
    store, hangs = cluster.start_store(), Flags()

    def evictor():
        world = mw.join_world("w", store, initial_size=2, heartbeat_timeout=60)
        until(hangs.is_set, START_TIMEOUT)
        world.regroup(0.1)
        signal.pause()

    cluster.start(evictor)
    launcher = launch(f"--store={store}", "--initial-size=2")
    launcher.call("r0.0", JOIN.format(60))
    hang = "def hold_the_gil(): ctypes.PyDLL(None).system(b'echo hanging; sleep 600')"
    launcher.send("r0.0", f"{hang}\nhold_the_gil()")
    launcher.until(lambda: "hanging" in launcher.stdout)
    hangs.set()
    launcher.ready("r0.1")
    assert has_ended(launcher.pid_of("r0.0"))
    assert "a-r0.0 joined world 'w' in epoch 0, at size 2" in launcher.timeline
    assert "ending it, because a-r0.0 was evicted from world 'w'" in launcher.timeline
    launcher.until(lambda: re.search(r"(?m)^\[a-r0.0\] .* in hold_the_gil$", launcher.stderr))


def test_a_frozen_process_is_ended_on_the_word_of_another_host(launch, cluster):
    store, has_joined, is_frozen = cluster.start_store(), Flags(), Flags()

    def second_survivor():
        """Gives the survivors a majority, so that they need not wait for the silent member."""
        world = mw.join_world("w", store, initial_size=4)
        has_joined.set()
        until(lambda: world.error and is_frozen.is_set(), START_TIMEOUT)
        world.regroup()
        signal.pause()

    cluster.start(second_survivor)
    flags = f"--store={store}", "--initial-size=4"
    # With this timeout, the launchers would leave a stopped process alone for hours.
    a = launch(*flags, forks=True, MULTIWORLD_HEARTBEAT_TIMEOUT="1h")
    b = launch(
        *flags,
        "--replicas=2",
        name="b",
        first="pass",
        forks=True,
        MULTIWORLD_HEARTBEAT_TIMEOUT="1h",
    )
    for launcher, process in (a, "r0.0"), (b, "r0.0"), (b, "r1.0"):
        launcher.send(process, JOIN.format(5))
    for launcher, process in (a, "r0.0"), (b, "r0.0"):
        launcher.call(process, "pass")
    has_joined.wait()
    # One leaves by itself, in an epoch that is broken, and goes on with other work.
    b.call("r1.0", "world.abort('of a test'); world.destroy()")
    b.call("r0.0", "def freeze(): os.kill(os.getpid(), signal.SIGSTOP); time.sleep(99)")
    b.send("r0.0", "freeze()")
    b.until(lambda: state_of(b.pid_of("r0.0")) == "T")
    is_frozen.set()
    a.call("r0.0", "while not world.error: time.sleep(0.01)\nworld.regroup()")
    b.ready("r0.1")
    for launcher in a, b:
        launcher.expect("b-r0.0 was dropped from world 'w': rank")
    b.until(lambda: re.search(r"(?m)^\[b-r0.0\] .* in freeze$", b.stderr))

    # The two commands differ, so it is the shared world that makes them one run.
    a.send("r0.0", "sys.exit()")
    b.expect("ending b-r0.1, which is no longer needed")
    b.send("r1.0", "sys.exit(print('evaluated'))")
    assert (a.status(), b.status(), b.stdout) == (0, 0, "[b-r1.0] evaluated\n")
    assert b.started == ["r0.0", "r1.0", "r0.1"]


def test_a_spare_whose_world_ends_has_not_failed(launch, cluster):
    store, has_founded = cluster.start_store(), Flags()

    def founder():
        mw.join_world("w", store, initial_size=1, max_size=1, heartbeat_timeout=60)
        has_founded.set()
        signal.pause()

    member = cluster.start(founder)
    has_founded.wait()
    launcher = launch(f"--store={store}", "--max-restarts=0", forks=True)
    launcher.send("r0.0", JOIN.format(60))
    launcher.expect("a-r0.0 waits as a spare of world 'w'")
    member.kill()
    launcher.send("r0.1", "sys.exit()")
    assert launcher.status() == 0
    assert "a-r0.0 exited with status 1\nreplacing a-r0.0" in launcher.timeline


def test_nobody_waits_for_replicas_that_another_host_has_given_up(launch, cluster, monkeypatch):
    monkeypatch.setattr("multiworld._launcher.supervisor._STUCK_TIMEOUT", 0.5)
    flags = f"--store={cluster.start_store()}", "--initial-size=2"
    a = launch(*flags, forks=True)
    a.send("r0.0", "raise ValueError('no such data set')")
    a.send("r0.1", JOIN.format(60))
    a.ready("r0.1")
    b = launch(*flags, "--max-restarts=0", name="b")
    b.send("r0.0", "raise ValueError('no such data set')")
    assert (a.status(), b.status()) == (1, 1)
    assert "ending a-r0.1: too few are left to found its world" in a.timeline
    assert a.timeline.endswith("ValueError: no such data set\n")


def test_a_replica_waits_for_a_live_world_although_another_host_has_given_up(
    launch, cluster, monkeypatch
):
    monkeypatch.setattr("multiworld._launcher.supervisor._STUCK_TIMEOUT", 0.1)
    store, has_founded, is_awaited, admits = cluster.start_store(), Flags(), Flags(), Flags()

    def founder():
        world = mw.join_world("w", store, initial_size=1, heartbeat_timeout=60)
        has_founded.set()
        until(lambda: world.waiting, START_TIMEOUT)
        is_awaited.set()
        admits.wait()
        world.regroup()
        signal.pause()

    cluster.start(founder)
    has_founded.wait()
    flags = f"--store={store}", "--initial-size=3"
    a = launch(*flags, forks=True)
    a.send("r0.0", "raise ValueError('a bad sample')")
    a.send("r0.1", JOIN.format(60))
    is_awaited.wait()
    b = launch(*flags, "--max-restarts=0", name="b")
    b.send("r0.0", "sys.exit(1)")
    assert b.status() == 1
    time.sleep(1)  # Long enough for the other launcher to give up too, if it were going to.
    admits.set()
    a.send("r0.1", "sys.exit()")
    assert (a.status(), a.started) == (0, ["r0.0", "r0.1"])


def test_a_replica_that_never_joined_has_not_finished_the_run(launch):
    first = """
import multiworld as mw
try:
    mw.join_world("w", initial_size=2, join_timeout=0.2)
except mw.JoinError:
    sys.exit()
"""
    launcher = launch(first=first, forks=True)
    assert launcher.status() == 1
    assert "a-r0.0 has failed, because it never joined its world" in launcher.timeline


def test_errors_in_every_slot_do_not_end_a_world_that_outlives_them(launch, no_backoff):
    launcher = launch("--replicas=2", forks=True)
    # The regroup that drops the failed member may or may not admit its replacement.
    admit = """
while not world.error:
    time.sleep(0.01)
while world.error or world.size < 2:
    world.regroup() if world.error or world.waiting else time.sleep(0.01)
"""
    for process in "r0.0", "r1.0":
        launcher.send(process, JOIN.format(60))
    for failing, survivor, replacement in (
        ("r0.0", "r1.0", "r0.1"),
        ("r1.0", "r0.1", "r1.1"),
        ("r0.1", "r1.1", "r0.2"),
        ("r1.1", "r0.2", "r1.2"),
    ):
        launcher.call(survivor, "pass")
        launcher.send(failing, "sys.exit(1)")
        launcher.send(replacement, JOIN.format(60))
        launcher.call(survivor, admit)
        launcher.expect(f"a-{replacement} joined")


def test_a_serving_worker_is_replaced_and_never_finishes_the_run(launch, cluster):
    serve = """
import signal
from multiworld.serving import serve
def answer(request):
    while request == -os.getpid():
        signal.pause()
    return sys.exit() if request == os.getpid() else os.getpid()
sys.exit(serve("p", answer, os.environ["MULTIWORLD_STORE"], hang_timeout=1))
"""
    launcher = launch(first=serve, forks=True)
    store = launcher.expect(r"serving a store on (\S+)")[1]

    async def call(request):
        async with Client("p", store, timeout=START_TIMEOUT) as client:
            return await client.call(request)

    def answer(request=0):
        return cluster.start(lambda: asyncio.run(call(request))).result(START_TIMEOUT)

    assert answer() == launcher.pid_of("r0.0")
    launcher.signal("r0.0", signal.SIGTERM)
    launcher.expect("a-r0.0 drained")
    assert answer(launcher.pid_of("r0.1")) == launcher.pid_of("r0.2")  # That request retires r0.1.
    assert answer(-launcher.pid_of("r0.2")) == launcher.pid_of("r0.3")
    assert "r0.2 has passed its hang_timeout" in launcher.timeline
    launcher.member.signal(signal.SIGTERM)
    assert launcher.status() == 143
    assert re.findall(r"a-(\S+) drained", launcher.timeline) == ["r0.0", "r0.1", "r0.3"]
