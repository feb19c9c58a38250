"""Training under the launcher, with spares, lost hosts, preemptions and sharded replicas."""

import os
import re
import signal

import pytest

# Loaded once here, not in every forked process.
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401

import multiworld.training  # noqa: F401

from harness import until
from launcher.launchers import FOLDER, has_ended

pytestmark = pytest.mark.slow


def steps_of(launcher, process, size):
    """Waits until the process has trained among `size` replicas, and returns all its steps."""
    prefix = rf"(?m)^\[{launcher.name}-{process}\] step"
    launcher.until(lambda: re.search(rf"{prefix} \d+ size {size} ", launcher.stdout))
    return [int(step) for step in re.findall(rf"{prefix} (\d+) ", launcher.stdout)]


def assert_right_weights(launcher):
    reports = re.findall(r"step (\d+) size \d+ weight (\S+)", launcher.stdout)
    assert {int(step) + float(weight) for step, weight in reports} == {0}


def test_a_run_survives_the_loss_of_a_host_a_preemption_and_the_death_of_all(
    launch, cluster, tmp_path
):
    flags = f"--store={cluster.start_store()}", "--initial-size=2"
    script = [FOLDER / "train.py", tmp_path]
    (tmp_path / "a-r1.0.waits").touch()
    a = launch(*flags, "--spares=1", script=script, forks=True)
    b = launch(*flags, name="b", script=script, forks=True)
    steps_of(b, "r0.0", size=2)
    (tmp_path / "a-r1.0.waits").unlink()
    a.expect("a-r1.0 waits as a spare")
    os.killpg(b.pid, signal.SIGKILL)
    for process in "r0.0", "r1.0":
        steps_of(a, process, size=2)
    until(lambda: has_ended(b.pid_of("r0.0")))
    assert a.started == ["r0.0", "r1.0"]

    a.signal("r1.0", signal.SIGTERM)
    a.expect("a-r1.0 drained after SIGTERM")
    assert steps_of(a, "r1.1", size=2)[0] > 1

    a.until(lambda: any(int(path.name[5:]) for path in tmp_path.glob("checkpoints/step-????????")))
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in "r0.0", "r1.1":
            a.signal(process, number)
    resumed = min(steps_of(a, process, size=2)[0] for process in ("r0.1", "r1.2"))
    assert resumed > 1

    (tmp_path / "end").touch()
    assert a.status() == 0
    assert sorted(a.started) == ["r0.0", "r0.1", "r1.0", "r1.1", "r1.2"]
    assert_right_weights(a)


def test_a_sharded_spare_takes_over_and_the_next_starts_behind_it(launch, tmp_path):
    flags = "--replicas=2", "--procs-per-replica=2", "--spares=1", "--max-restarts=1"
    launcher = launch(*flags, script=[FOLDER / "train.py", tmp_path], forks=True)
    for shard in 0, 1:
        launcher.expect(f"a-r2.0-s{shard} waits as a spare of world 'shard{shard}'")
    assert re.search(r"(?s)joined world.*a-r2.0-s0 started", launcher.timeline)
    before = steps_of(launcher, "r0.0-s0", size=2)[-1]
    (tmp_path / "a-r0.1-s0.waits").touch()
    (tmp_path / "a-r0.1-s1.waits").touch()
    launcher.signal("r0.0-s1")
    for shard in 0, 1:
        assert steps_of(launcher, f"r2.0-s{shard}", size=2)[0] > before
    launcher.expect("a-r0.1-s1 started")

    (tmp_path / "end").touch()
    assert launcher.status() == 0
    assert len(launcher.started) == 8
    assert "ending a-r0.1, which is no longer needed" in launcher.timeline
    assert_right_weights(launcher)
