"""Injects faults into a training run that two launchers supervise, and checks how it recovers."""

import collections
import contextlib
import ctypes
import dataclasses
import gc
import json
import os
import random
import re
import signal
import time
from pathlib import Path

import torch._dynamo  # noqa: F401 (DDP needs it, and each worker would take a second to import it)

import multiworld._launcher.main  # noqa: F401 (loaded once here, not in every launcher)
from multiworld._launcher import restarts

from chaos.launched import train
from chaos.launched.history import History
from harness import START_TIMEOUT, Cluster, end_with_parent
from launcher.forking import fork_workers
from launcher.launchers import Launcher, has_ended

# The faults, with their shares. One of the second group ends its burst.
OF_ONE = {"kill": 6, "freeze": 3, "hang": 2, "hang with the GIL": 2, "preempt": 4}
OF_MANY = {"kill all": 1, "preempt all": 1, "kill a launcher": 1, "preempt a launcher": 1}
FAULTS = OF_ONE | OF_MANY

_HOSTS = {"a": 2, "b": 1}  # The replicas of each. Each also has a spare.
_SIZE = sum(_HOSTS.values())
_HEARTBEAT_TIMEOUT, _STEP_TIMEOUT = 1.0, 2.0
_LAST_STEPS = 10
_PR_SET_CHILD_SUBREAPER = 36


@dataclasses.dataclass
class Outcome:
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    findings: list[str] = dataclasses.field(default_factory=list)
    # The replicas that were evicted without a fault. A stall of the machine can cause that.
    false_alarms: list[str] = dataclasses.field(default_factory=list)


class _StuckError(Exception):
    pass


def random_bursts(seed, faults):
    """Returns lists of faults. The later faults of a burst hit the recovery from the earlier."""
    rng, bursts = random.Random(seed), []
    while faults:
        burst = []
        for kind in rng.choices(list(FAULTS), list(FAULTS.values()), k=rng.randint(1, 3))[:faults]:
            # A hang is found only if a replica is left to wait for it.
            if kind == "kill a launcher" and any("hang" in each for each in burst):
                break
            burst.append(kind)
            if kind in OF_MANY:
                break
        bursts.append(burst)
        faults -= len(burst)
    return bursts


def run(folder, address, seed, bursts, *, shards=1, fresh=False, patience=START_TIMEOUT):
    """Needs a process of its own, which adopts every orphan, and so finds them all."""
    end_with_parent()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if not fresh:
        fork_workers()
    restarts._MAX_BACKOFF = 0.2
    gc.freeze()
    driver = _Driver(folder, address, seed, shards, patience)
    try:
        driver.start()
        for burst in bursts:
            if not driver.outcome.findings:
                driver.inject(burst)
        driver.finish()
    except _StuckError as error:
        driver.outcome.findings.append(str(error))
    finally:
        driver.close()
    driver.outcome.counts["weights checked"] = driver.history.check_weights()
    return driver.outcome


def _parent_of(pid):
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return None


class _Driver:
    def __init__(self, folder, address, seed, shards, patience):
        self._folder, self._shards, self._patience = folder, shards, patience
        self._rng, self._cluster = random.Random(seed), Cluster()
        self._store = self._cluster.start_store(address)
        self._launchers, self._starts = {}, 0  # The running launchers, by name.
        self._judged = set()  # The labels of the replicas whose end has been judged.
        self.outcome = Outcome()
        self.history = History(folder / "events", self.outcome.findings)

    def start(self):
        self._set_steps(10**9)
        for host in _HOSTS:
            self._launch(host)
        self._until("the first checkpoint", self._latest_checkpoint)
        self._await_recovery("the start", [])

    def inject(self, burst):
        # One member is spared, or else nobody might be left to find a hang or to hold the state.
        spared, doomed = self._rng.choice(self._until("a member", self._members)), []
        for kind in burst:
            time.sleep(self._rng.choice([0, 0.02, 0.2]) * self._rng.random())
            if kind in OF_ONE:
                doomed += self._hit_one(kind, spared)
            else:
                doomed += self._hit_many(kind)
            self.outcome.counts[kind] += 1
        self._await_recovery(burst, doomed)
        for replica in doomed if burst[-1] in OF_ONE else ():
            if "hangs" in replica.kinds:
                self._await_stacks(replica)

    def finish(self):
        """Preempts the whole job, and lets the same commands resume it for a few last steps."""
        self._stop_launchers(list(self._launchers), signal.SIGTERM)
        self.history.update()
        self._set_steps(steps := self.history.step + _LAST_STEPS)
        for host in _HOSTS:
            self._launch(host)
        for name in list(self._launchers):
            self._await_exit(name, 0)
        self._await_no_orphan()
        self.history.update()
        replicas = self.history.replicas.values()
        if {each.step for each in replicas if "finished" in each.kinds} - {0} != {steps}:
            self.outcome.findings.append(f"no replica has finished the run at step {steps}")
        if self._latest_checkpoint() != steps:
            self.outcome.findings.append(f"the last checkpoint is not that of step {steps}")
        self.outcome.counts.update({"steps": steps, "replicas started": len(replicas)})

    def close(self):
        self._cluster.close()
        while orphans := self._orphans():
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)

    def _hit_one(self, kind, spared):
        """Returns the replica in a list, if it must end."""

        def candidates():
            replicas = self._members() if "hang" in kind else self._running()
            return [each for each in replicas if each is not spared and not each.is_hit]

        replica = self._rng.choice(self._until(f"a replica for '{kind}'", candidates))
        replica.is_hit, pids = True, [self._rng.choice(replica.pids)]
        self._note(kind, replica.label)
        number = {
            "kill": signal.SIGKILL,
            "freeze": signal.SIGSTOP,
            "hang": train.HANG,
            "hang with the GIL": train.HANG_WITH_GIL,
            "preempt": signal.SIGTERM,
        }[kind]
        self._signal(pids, number)
        if "hang" in kind:
            self._until("a hang", lambda: "hangs" in replica.kinds or has_ended(pids[0]))
        elif kind == "freeze" and self._rng.random() < 0.5:  # It resumes, before or after its drop.
            time.sleep(self._rng.uniform(0, 1.5 * _HEARTBEAT_TIMEOUT))
            self._signal(pids, signal.SIGCONT)
            replica.was_resumed = True
            return []
        return [replica]

    def _hit_many(self, kind):
        number = signal.SIGKILL if "kill" in kind else signal.SIGTERM
        if number == signal.SIGKILL:
            self.history.may_return_to = self._latest_checkpoint()
        if "launcher" in kind:
            name = self._rng.choice(sorted(self._launchers))
            self._note(kind, name)
            self._stop_launchers([name], number)
            self._launch(name[0])
            return []
        self._note(kind, "")
        replicas = self._running()
        for replica in self._rng.sample(replicas, len(replicas)):
            replica.is_hit = True
            self._signal(replica.pids, number)
        return replicas

    def _stop_launchers(self, names, number):
        for name in names:
            self._launchers[name].member.signal(number)
        for name in names:
            self._await_exit(name, -number if number == signal.SIGKILL else 128 + number)
        self._await_no_orphan()
        self.history.update()
        for replica in self.history.replicas.values():
            replica.is_hit |= replica.launcher in names and replica.label not in self._judged

    def _await_recovery(self, cause, doomed):
        self._until(f"the end of the victims of {cause}", lambda: all(map(_is_over, doomed)))
        # A step that was under way proves nothing, so each member must commit two more.
        before = {each.label: each.step for each in self._running()}

        def recovered():
            members = [each for each in self._members() if each.size == _SIZE]
            return sum(each.step > before.get(each.label, 0) + 1 for each in members) == _SIZE

        self._until(f"full size after {cause}", recovered)
        self.history.may_return_to = None
        self.history.step = max(each.step for each in self._running())
        for replica in self.history.replicas.values():
            if replica.label not in self._judged and _is_over(replica):
                self._judged.add(replica.label)
                self._judge(replica)
        for replica in self._running():
            replica.is_hit = False
        self._orphans()  # It reaps the workers' children.

    def _judge(self, replica):
        if replica.is_hit and self._shards > 1:
            return  # The partners of a process may raise anything about their broken replica.
        output = (self._folder / f"{replica.launcher}.stderr").read_text()
        if re.search(rf"\[{re.escape(replica.label)}-s.* gives way to another", output):
            self.outcome.counts["half-admitted spares that gave way"] += 1
            return
        for error in replica.errors:
            if "waited as a spare" in error:
                self.outcome.counts["spares whose world ended"] += 1
                return
            if replica.was_resumed and re.search("'default_pg' broke .* has been silent", error):
                self.outcome.counts["replicas that a short freeze broke up"] += 1
                return
            if not error.startswith("EvictedError"):
                self.outcome.findings.append(f"{replica.label} raised {error}")
        if not (replica.is_hit or replica.was_resumed):
            self.outcome.false_alarms.append(replica.label)

    def _await_stacks(self, replica):
        launcher, pattern = self._launchers[replica.launcher], r"\b.* in hang_if_asked"
        pattern = re.escape(f"[{replica.label}") + pattern
        self._until(f"the stacks of {replica.label}", lambda: re.search(pattern, launcher.stderr))
        self.outcome.counts["hangs whose stacks were printed"] += 1

    def _await_exit(self, name, expected):
        launcher = self._launchers[name]
        process = launcher.member.process
        self._until(f"the exit of {name}", lambda: process.exitcode is not None, is_ending=True)
        del self._launchers[name]
        status = process.exitcode or launcher.status()
        if status != expected:
            self.outcome.findings.append(f"launcher {name} exited with {status}, not {expected}")

    def _await_no_orphan(self):
        self._until("the end of all orphans", lambda: not self._orphans(), is_ending=True)

    def _orphans(self):
        """Returns the adopted processes that still run, and reaps the others."""
        own = {self._cluster.store.process.pid, *(each.pid for each in self._launchers.values())}
        pids = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - own
        adopted = [pid for pid in pids if _parent_of(pid) == os.getpid()]
        return [pid for pid in adopted if not os.waitpid(pid, os.WNOHANG)[0]]

    def _launch(self, host):
        self._starts += 1
        name = f"{host}{self._starts}"
        words = [
            *(f"--store={self._store}", f"--initial-size={_SIZE}", f"--replicas={_HOSTS[host]}"),
            *("--spares=1", f"--procs-per-replica={self._shards}"),
            *("--max-restarts=1000000", train.__file__, self._folder),
        ]
        variables = {"MULTIWORLD_HEARTBEAT_TIMEOUT": str(_HEARTBEAT_TIMEOUT)}
        self._launchers[name] = Launcher(self._cluster, self._folder, name, words, variables)

    def _running(self):
        replicas = self.history.replicas.values()
        return [each for each in replicas if each.label not in self._judged and not _is_over(each)]

    def _members(self):
        return [each for each in self._running() if each.step]

    def _signal(self, pids, number):
        launchers = {each.pid for each in self._launchers.values()}
        for pid in pids:
            if _parent_of(pid) in launchers:  # Or else it has ended, and its pid may be another's.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _until(self, what, condition, is_ending=False):
        deadline = time.monotonic() + self._patience
        while True:
            self.history.update()
            if value := condition():
                return value
            for name, launcher in () if is_ending else self._launchers.items():
                if launcher.member.process.exitcode is not None:
                    raise _StuckError(f"launcher {name} exited during the wait for {what}")
            if time.monotonic() > deadline:
                raise _StuckError(f"waited in vain for {what}")
            time.sleep(0.02)

    def _latest_checkpoint(self):
        paths = self._folder.glob("checkpoints/step-????????")
        return max((int(path.name[5:]) for path in paths), default=0)

    def _set_steps(self, steps):
        settings = {"steps": steps, "step_timeout": _STEP_TIMEOUT}
        (self._folder / "settings.json").write_text(json.dumps(settings))

    def _note(self, kind, target):
        with (self._folder / "faults").open("a") as file:
            print(f"{time.time():.3f} {kind} {target}", file=file)


def _is_over(replica):
    return all(map(has_ended, replica.pids))
