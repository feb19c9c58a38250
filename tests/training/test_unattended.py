"""All the options of an unattended run together, under faults at random moments."""

import os
import random
import signal
import time

import pytest

from multiworld.training import Checkpoints

from harness import until
from training.runs import CommitLog, join, snapshot, solo_world, train
from training.unattended import LONG, after_steps, ddp, shorten_step_timeout

FAULTS = int(os.environ.get("UNATTENDED_FAULTS", "10"))
HANG = signal.SIGUSR1


def is_bad(step):
    return step % 4 == 1


def test_kills_hangs_and_preemptions_of_one_or_all_change_no_weight(cluster, store, tmp_path):
    log, rng = CommitLog(tmp_path), random.Random(FAULTS)
    options = {"drain_on": signal.SIGTERM, "step_timeout": LONG}
    options["checkpoints"] = Checkpoints(tmp_path / "saved", every=3, keep=2)

    def run(world, steps):
        replicas, model = ddp(world, **options)
        commit, hangs = replicas.commit, []
        replicas.commit = lambda: commit(ok=replicas.rank > 0 or not is_bad(replicas.step))
        signal.signal(HANG, lambda *_: hangs.append(rng.choice(["start", "forward", "commit"])))

        def at(point, step):
            log.record_commit(point, step)
            if point in hangs:
                shorten_step_timeout(world)
                time.sleep(LONG)

        train(replicas, model, steps, at)
        return replicas.step, snapshot(replicas.state)

    def replica(name, initial_size):
        return run(join(store, initial_size, name), None)

    members, name = [], ""
    for fault in range(FAULTS + 1):
        size, name = (None, name) if members else (3, f"run{fault}")
        members += [cluster.start(replica, name, size) for _ in range(3 - len(members))]
        log.wait_for_commit_by(members)
        time.sleep(rng.random() * 0.02)
        number = rng.choice([signal.SIGKILL, signal.SIGTERM, HANG])
        count = rng.randint(1, 2 if number == HANG else 3)
        if fault == FAULTS:
            number, count = signal.SIGTERM, 3
        rng.shuffle(members)
        victims, members = members[:count], members[count:]
        for each in victims:
            each.signal(number)
        if number == HANG:
            until(lambda victims=victims: commits_without(log, victims))
        steps = [each.result()[0] if number == signal.SIGTERM else each.kill() for each in victims]

    last = max(steps)
    step, final = cluster.start(lambda: run(solo_world(), 0)).result()
    assert step == last
    good = [each for each in range(last) if not is_bad(each)]
    assert final == pytest.approx(after_steps(good), rel=1e-6, abs=1e-9)


def commits_without(log, members):
    """Returns whether the latest commits are all those of other processes."""
    return not {each.process.pid for each in members} & {pid for pid, _ in log.read()[-8:]}
