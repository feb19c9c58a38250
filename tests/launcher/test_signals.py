"""Signals to the launcher and to its processes, and that nothing outlives either."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import until
from launcher.launchers import has_ended

DRAINS = """
def drain(number, _):
    notify_drained(number)
    sys.exit()
signal.signal(signal.SIGTERM, drain)
signal.signal(signal.SIGUSR1, drain)
"""

# One child as a loader makes it, one without the environment, and a daemon in a session of its own.
HAS_DESCENDANTS = """
if (forked := os.fork()) == 0:
    time.sleep(600)
bare = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(600)"], env={})
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        print("descendants", forked, bare.pid, os.getpid())
        time.sleep(600)
    os._exit(0)
"""


def family_of(launcher, process):
    pattern = rf"\[a-{process}\] descendants (.*)\n"
    pids = launcher.until(lambda: re.search(pattern, launcher.stdout))[1]
    return [launcher.pid_of(process), *map(int, pids.split())]


def guards_of(launcher):
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    workers = re.findall(r"\(pid (\d+)\)", launcher.timeline)
    return [int(pid) for pid in children if pid not in workers]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_a_signal_is_passed_on_and_ends_the_launcher(launch, number):
    handler = f"signal.signal({number:d}, lambda number, _: sys.exit(print('got', number)))"
    launcher = launch("--replicas=2", first=handler)
    launcher.ready("r0.0", "r1.0")
    launcher.member.signal(number)
    assert launcher.status() == 128 + number
    assert sorted(launcher.stdout.splitlines()) == [f"[a-r{i}.0] got {number:d}" for i in (0, 1)]
    assert launcher.started == ["r0.0", "r1.0"]
    assert "finished" not in launcher.timeline


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_preempted_replica_is_replaced_unless_its_launcher_is_preempted(launch, number):
    launcher = launch("--max-restarts=0", first=DRAINS)
    launcher.ready("r0.0")
    launcher.signal("r0.0", number)
    launcher.ready("r0.1")
    launcher.member.signal(number)
    assert launcher.status() == 128 + number
    assert (
        re.findall(rf"a-(\S+) drained after {number.name}", launcher.timeline) == launcher.started
    )
    assert launcher.started == ["r0.0", "r0.1"]


def test_a_signal_that_the_script_only_handles_changes_nothing(launch):
    launcher = launch(first="signal.signal(signal.SIGUSR2, lambda *_: print('got it'))")
    launcher.ready("r0.0")
    launcher.member.signal(signal.SIGUSR2)
    launcher.until(lambda: launcher.stdout)
    launcher.signal("r0.0")
    launcher.send("r0.1", "sys.exit()")
    assert launcher.status() == 0


def test_descendants_do_not_get_the_signal(launch):
    first = """
reader, writer = os.pipe()
if (child := os.fork()) == 0:
    os.read(reader, 1)
    os._exit(7)
def drain(*_):
    os.write(writer, b"!")
    sys.exit(print(os.waitstatus_to_exitcode(os.wait()[1])))
signal.signal(signal.SIGTERM, drain)
"""
    launcher = launch(first=first)
    launcher.ready("r0.0")
    launcher.member.signal(signal.SIGTERM)
    assert (launcher.status(), launcher.stdout) == (143, "[a-r0.0] 7\n")


def test_a_replica_that_ignores_the_signal_is_dumped_after_the_grace_period(launch):
    launcher = launch("--grace-period=0.1", first="signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    launcher.ready("r0.0")
    launcher.member.signal(signal.SIGTERM)
    assert launcher.status() == 143
    assert "ending it, because it still runs 0.1 s after SIGTERM" in launcher.timeline
    assert re.search(r"\[a-r0.0\] .*puppet.py", launcher.stderr)


def test_a_process_that_cannot_be_dumped_is_ended_too(launch, monkeypatch):
    monkeypatch.setattr("multiworld._launcher.replica._DUMP_TIMEOUT", 0.1)
    first = "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())"
    launcher = launch("--grace-period=0", first=first)
    launcher.ready("r0.0")
    launcher.member.signal(signal.SIGTERM)
    assert launcher.status() == 143
    assert "a-r0.0 has been ended" in launcher.timeline


def test_a_second_ctrl_c_does_not_wait(launch):
    launcher = launch("--grace-period=inf", first="signal.signal(signal.SIGINT, signal.SIG_IGN)")
    launcher.ready("r0.0")
    launcher.member.signal(signal.SIGINT)
    launcher.expect("got SIGINT")
    launcher.member.signal(signal.SIGINT)
    assert launcher.status() == 130


def test_the_descendants_of_a_process_end_with_it(launch):
    launcher = launch("--replicas=2", first=HAS_DESCENDANTS)
    killed, other = family_of(launcher, "r0.0"), family_of(launcher, "r1.0")
    launcher.signal("r0.0")
    replacement = family_of(launcher, "r0.1")
    until(lambda: all(map(has_ended, killed)))
    assert not any(map(has_ended, other))
    launcher.send("r0.1", "sys.exit()")
    launcher.send("r1.0", "sys.exit()")
    assert launcher.status() == 0
    until(lambda: all(map(has_ended, other + replacement)))


@pytest.mark.parametrize("guard_dies_first", [False, True])
def test_nothing_outlives_a_killed_launcher(launch, guard_dies_first):
    launcher = launch("--replicas=2", first=HAS_DESCENDANTS)
    pids = family_of(launcher, "r0.0") + family_of(launcher, "r1.0")
    (guard,) = guards_of(launcher)
    if guard_dies_first:
        os.kill(guard, signal.SIGKILL)
        launcher.until(lambda: set(guards_of(launcher)) - {guard})
    # A replacement shows that the launcher has told its present guard of every process.
    launcher.signal("r1.0")
    pids += family_of(launcher, "r1.1") + guards_of(launcher)
    launcher.signal("r0.0", signal.SIGSTOP)
    os.killpg(launcher.pid, signal.SIGKILL)
    until(lambda: all(map(has_ended, pids)))
