"""Which replicas the launcher replaces, when, and when it gives up."""

import datetime
import re
import signal

import pytest

from multiworld._launcher.restarts import Outcome, Restarts

from launcher.launchers import has_ended


def test_only_the_failed_replica_is_replaced_with_backoff_until_the_limit(launch):
    launcher = launch("--replicas=2", "--max-restarts=2")
    launcher.send("r0.1", "raise ValueError('bad sample')")
    launcher.send("r0.2", "ctypes.string_at(0)")
    launcher.signal("r0.0")
    launcher.expect("a-r0.2 is not replaced: the restart limit is reached")
    launcher.send("r1.0", "sys.exit()")
    assert launcher.status() == 0
    assert launcher.started == ["r0.0", "r1.0", "r0.1", "r0.2"]
    for line in (
        "a-r0.0 was killed by SIGKILL\nreplacing a-r0.0\n",
        "a-r0.1 exited with status 1\nreplacing a-r0.1 in 0.5 s\n",
        "a-r0.2 was killed by SIGSEGV\n",
    ):
        assert line in launcher.timeline
    assert re.search(r"the run has finished, after \d+ s and 2 restarts\n$", launcher.timeline)

    def time_of(event):
        return datetime.datetime.fromisoformat(re.search(f"(.{{23}})] {event}", launcher.stderr)[1])

    assert (time_of("a-r0.2 started") - time_of("a-r0.0 was killed")).total_seconds() >= 0.49


def test_a_script_that_fails_everywhere_gives_its_first_traceback(launch, no_backoff):
    first = """
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    sys.exit("a consequence")
"""
    launcher = launch("--replicas=2", first=first)
    # The first to raise is the last to exit, and has printed a harmless traceback before.
    cause = """
import threading, traceback
try:
    1 / 0
except ZeroDivisionError:
    traceback.print_exc()
threading.Thread(target=signal.sigwait, args=[{signal.SIGUSR1}]).start()
try:
    {}["the cause"]
except KeyError as error:
    raise ValueError("the first") from error
"""
    launcher.call("r1.0", "signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})")
    launcher.send("r1.0", cause)
    launcher.until(lambda: "ValueError: the first" in launcher.stderr)
    launcher.send("r0.0", "raise RuntimeError('the second')")
    launcher.expect("a-r0.3 is not replaced")
    launcher.signal("r1.0", signal.SIGUSR1)
    assert launcher.status() == 1
    assert launcher.started == ["r0.0", "r1.0", "r0.1", "r0.2", "r0.3", "r1.1"]
    assert "a-r1.1 is not replaced: every replica fails" in launcher.timeline
    report = launcher.timeline.partition("the run has failed")[2]
    assert "the first to fail was a-r1.0, which exited with status 1:\nTraceback" in report
    assert "KeyError: 'the cause'" in report
    assert report.endswith("ValueError: the first\n")
    assert "ZeroDivisionError" not in report


@pytest.mark.parametrize(
    ("first", "status", "starts", "ending"),
    [
        ("print('no such flag', file=sys.stderr); sys.exit(2)", 2, 2, "status 2:\nno such flag\n"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, 11, "was killed by SIGKILL\n"),
    ],
)
@pytest.mark.usefixtures("no_backoff")
def test_the_launcher_fails_with_the_status_of_the_script(launch, first, status, starts, ending):
    launcher = launch(first=first)
    assert launcher.status() == status
    assert len(launcher.started) == starts
    assert launcher.timeline.endswith(ending)


def test_a_script_that_has_worked_gets_more_tries(launch, no_backoff, monkeypatch):
    monkeypatch.setattr("multiworld._launcher.replica.LONG_LIFE", 0)
    launcher = launch(first="sys.exit(3)")
    assert (launcher.status(), len(launcher.started)) == (3, 4)


def test_the_processes_of_a_replica_are_replaced_together(launch):
    launcher = launch("--replicas=2", "--procs-per-replica=2")
    launcher.ready("r0.0-s0", "r0.0-s1")
    launcher.signal("r0.0-s1")
    launcher.ready("r0.1-s0", "r0.1-s1")
    assert has_ended(launcher.pid_of("r0.0-s0"))
    assert "stacks of a-r0.0-s0 and ending it, because a-r0.0-s1 has failed" in launcher.timeline

    # A replica has finished only once all its processes have.
    launcher.send("r1.0-s0", "sys.exit()")
    launcher.expect("a-r1.0-s0 exited with status 0")
    launcher.send("r1.0-s1", "sys.exit(1)")
    launcher.ready("r1.1-s0", "r1.1-s1")
    for process in "r1.1-s0", "r1.1-s1", "r0.1-s0", "r0.1-s1":
        launcher.send(process, "sys.exit()")
    assert launcher.status() == 0
    assert len(launcher.started) == 8


def test_a_process_that_stays_stopped_is_dumped_and_replaced(launch):
    launcher = launch(MULTIWORLD_HEARTBEAT_TIMEOUT="0.25")
    launcher.send("r0.0", "def freeze(): os.kill(os.getpid(), signal.SIGSTOP); time.sleep(99)")
    launcher.send("r0.0", "freeze()")
    launcher.send("r0.1", "sys.exit()")
    assert launcher.status() == 0
    assert "because a-r0.0 has been stopped for 0.5 s" in launcher.timeline
    assert re.search(r"(?m)^\[a-r0.0\] .* in freeze$", launcher.stderr)


def pauses(restarts, outcome, count, uptime=1.0, is_founder=False):
    return [restarts.record(outcome, uptime, is_founder) for _ in range(count)]


def test_the_pause_doubles_up_to_its_limit_and_ends_with_a_replica_that_works():
    restarts = Restarts(100)
    assert pauses(restarts, Outcome.KILLED, 9) == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert pauses(restarts, Outcome.KILLED, 2, uptime=15) == [0, 0]


def test_a_limit_counts_every_failure_but_no_preemption(no_backoff):
    restarts = Restarts(1)
    assert (
        pauses(restarts, Outcome.DRAINED, 20) == pauses(restarts, Outcome.RELEASED, 20) == [0] * 20
    )
    assert pauses(restarts, Outcome.KILLED, 2, uptime=1e6) == [0, None]


def test_without_a_limit_only_a_script_that_keeps_failing_is_given_up():
    assert None not in pauses(Restarts(None), Outcome.KILLED, 1000, uptime=15)
    assert None not in pauses(Restarts(None), Outcome.ERROR, 1000, uptime=3600)
    assert pauses(Restarts(None), Outcome.ERROR, 4, uptime=60) == [0, 0, 0, None]
    assert pauses(Restarts(None), Outcome.ERROR, 4, 3600, is_founder=True) == [0, 0, 0, None]
