"""Starts the processes of one workload, and injects faults into them.

Faults come in bursts, so that some hit the recovery from earlier ones. After each burst the
workload must recover fully, so a later fault cannot end a hang and hide it.

Some bursts begin with a misconfigured newcomer. The first replica and the store are then spared:
without any correct member left, nothing would show that the newcomer's settings are the wrong ones.
"""

import collections
import itertools
import math
import os
import random
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import multiworld as mw
from multiworld._cli import store as store_command
from multiworld._extension import C

from chaos.node import HEARTBEAT_TIMEOUT, Node
from chaos.pipeline import leased_keys
from harness import free_address

_WEIGHTS = {"kill": 25, "freeze": 12, "abort": 30, "destroy": 25, "exit": 8}
FAULTS = tuple(_WEIGHTS)

# A slot is a position in a workload. When its process ends, a new one is started in it. The process
# in slot 0 is never ended, so that leaks accumulate there.
_LONG_LIVED = 0
_STORE = -1
_MISCONFIGURED = -2


class Workload(NamedTuple):
    programs: Callable  # Maps the store's address to (program, work loops) for each slot.
    mistakes: tuple  # Programs of misconfigured newcomers, called with a node and that address.
    replica_size: int = 1
    trains: bool = False
    copies: int = 0  # How many members may be lost at once without their shards, if any.


class Setting(NamedTuple):
    seed: int
    timeout: float
    device: str
    store_folder: object  # Where a file store goes. With None, a process serves a TCP store.
    mistakes: float  # Share of bursts with a misconfigured newcomer. Above 0, also bad requests.
    hosts: int  # Above 1, each process starts on a random one of this many pretended hosts.


class WorkloadRunner:
    """Its generator methods yield instead of blocking, so one thread can run all workloads."""

    def __init__(self, name, workload, setting, history, log):
        self.name = name
        self._workload, self._setting = workload, setting
        self.counts = collections.Counter()
        self._history, self._log, self._timeout = history, log, setting.timeout
        self._rng = random.Random(f"{setting.seed} {name}")
        self._mistake_rng = random.Random(f"{setting.seed} {name} mistakes")
        self._host_rng = random.Random(f"{setting.seed} {name} hosts")
        mistakes = self._mistake_rng.sample(workload.mistakes, len(workload.mistakes))
        self._mistakes = itertools.cycle(mistakes)
        folder = setting.store_folder
        self._address = f"file://{folder}/{name}.store" if folder else free_address()
        self._programs = dict(enumerate(workload.programs(self._address)))
        if not folder:
            self._programs[_STORE] = self._serve_store, 0
        self._spared = set()
        self._nodes = {}
        self._ending = set()  # Slots whose process has been told to end.
        self._frozen = {}  # Maps a slot to the time of its SIGCONT.
        self._pending_commands = collections.Counter()

    def run(self, wants_more):
        if _STORE in self._programs:
            self._start(_STORE)
            yield from self._until(self._store_answers, "the store did not start")
        for slot in sorted(self._programs.keys() - {_STORE}):
            self._start(slot)
        yield from self._recover()
        while wants_more():
            if self._mistake_rng.random() < self._setting.mistakes and self._workload.mistakes:
                self._start_misconfigured()
                # No fault follows, so no failure has an excuse.
                if self._mistake_rng.random() < 0.3:
                    yield from self._recover()
                    continue
            for _ in range(self._rng.choice([1, 1, 2, 3, 4, 6])):
                yield from self._inject_fault()
                yield from self._pause(self._rng.choice([0, 0.002, 0.01, 0.05]))
            yield from self._recover()
            if self._rng.random() < 0.05:  # A quiet period, in which no failure has an excuse.
                yield from self._pause(2 * HEARTBEAT_TIMEOUT)
        yield from self._finish()

    def on_event(self, event):
        if event.kind == "command done" and event.pid in self._pending_commands:
            self._pending_commands[event.pid] -= 1
        elif event.kind in ("abort", "destroy") and event.pid in self._pending_commands:
            self.counts[event.kind] += 1

    def close(self):
        for slot in list(self._nodes):
            self._remove(slot)

    def _serve_store(self, node):
        os.dup2(2, 1)
        store_command.serve(self._address)

    def _store_answers(self):
        if self._setting.store_folder:
            return True
        host, port = self._address.split(":")
        return C.store_answers(host, int(port))

    def _start(self, slot):
        gpu_slot = slot if self._setting.device == "cuda" and slot != _STORE else None
        bad_requests = self._setting.mistakes > 0
        node = Node(
            *self._programs[slot],
            self._history,
            self._log,
            gpu_slot,
            bad_requests,
            self._any_host(),
        )
        self._add(slot, node)

    def _any_host(self):
        return self._host_rng.randrange(self._setting.hosts) if self._setting.hosts > 1 else None

    def _start_misconfigured(self):
        mistake = next(self._mistakes)
        node = Node(
            lambda node: mistake(node, self._address),
            0,
            self._history,
            self._log,
            host=self._any_host(),
        )
        self._add(_MISCONFIGURED, node)
        self._ending.add(_MISCONFIGURED)
        self._spared = {_STORE, *range(self._workload.replica_size)}
        self.counts["misconfigured newcomers"] += 1
        self._history.write("mistake", victim=node.pid, what=mistake.__name__)

    def _add(self, slot, node):
        self._nodes[slot] = node
        self.counts["processes started"] += 1
        self._history.write("start", victim=node.pid, workload=self.name, slot=slot)

    def _remove(self, slot):
        node = self._nodes.pop(slot)
        self.counts["results checked"] += sum(node.shared.checked)
        self.counts["  of 1 MiB or more"] += sum(node.shared.large)
        self.counts["large operations interrupted"] += sum(node.shared.interrupted)
        self._ending.discard(slot)
        self._frozen.pop(slot, None)
        self._pending_commands.pop(node.pid, None)
        node.close()

    def _inject_fault(self):
        # Draw every random value even if it is unused, so that timing cannot shift later ones.
        rng = self._rng
        (fault,) = rng.choices(FAULTS, _WEIGHTS.values())
        slot = rng.choice(self._slots_for(fault))
        mid_transfer, choice = rng.random() < 0.3, rng.randrange(256)
        frozen_for = HEARTBEAT_TIMEOUT * rng.choice([0.05, 0.2, 0.5, 1.1, 1.6, 3])
        node = self._nodes[slot]
        if slot in self._ending | self._spared or (slot in self._frozen and fault != "kill"):
            return
        if mid_transfer and slot != _STORE:
            node.shared.busy, node.shared.busy_until = False, math.inf
            yield from self._pause(0.1, lambda: node.shared.busy)
            node.shared.busy_until = time.monotonic() + 0.01
            if self._nodes[slot] is not node:
                return
        if fault in ("abort", "destroy"):
            self._pending_commands[node.pid] += 1
            return node.command(fault, choice)
        self._history.write(fault, victim=node.pid)
        self.counts[fault] += 1
        if fault == "freeze":
            self._frozen[slot] = time.monotonic() + frozen_for
            node.signal(signal.SIGSTOP)
        elif fault == "kill":
            self._ending.add(slot)
            node.signal(signal.SIGKILL)
        else:
            self._ending.add(slot)
            node.shared.over = True
            node.command("exit")

    def _slots_for(self, fault):
        spared = {_LONG_LIVED} if fault in ("kill", "exit") else set()
        # Only these are meant to survive a store that restarts empty.
        if fault != "freeze" and (
            fault != "kill" or self.name not in ("pipeline", "serving", "weights")
        ):
            spared.add(_STORE)
        return [slot for slot in self._programs if slot not in spared]

    def _supervise(self):
        """Resumes frozen processes that are due, and replaces processes that have ended."""
        for slot, when in list(self._frozen.items()):
            if when <= time.monotonic():
                del self._frozen[slot]
                self._nodes[slot].signal(signal.SIGCONT)
                self._history.write("wake", victim=self._nodes[slot].pid)
        for slot, node in list(self._nodes.items()):
            if (status := node.process.exitcode) is None:
                continue
            if slot not in self._ending or status not in (0, -signal.SIGKILL):
                self._fail("crash", f"process {node.pid} ended with status {status}")
            self._remove(slot)
            if slot in self._programs:
                self._start(slot)

    def _pause(self, seconds, or_until=lambda: False):
        end = time.monotonic() + seconds
        while time.monotonic() < end and not or_until():
            yield
            self._supervise()

    def _until(self, condition, message):
        yield from self._pause(self._timeout, condition)
        if not condition():
            for node in self._nodes.values():
                os.write(self._log, f"\nProcess {node.pid} of {self.name}:\n".encode())
                node.signal(signal.SIGUSR1)  # Makes the process print its stack traces.
                time.sleep(0.05)
            self._fail("hang", message)
            yield

    def _recover(self):
        yield from self._until(
            lambda: _MISCONFIGURED not in self._nodes, "a misconfigured newcomer got no error"
        )
        yield from self._until(
            lambda: not (self._frozen or self._ending or +self._pending_commands), "a command hung"
        )
        now = time.monotonic()
        yield from self._until(
            lambda: all(node.has_recovered_since(now) for node in self._nodes.values()),
            "the workload did not return to full size",
        )
        self._history.write("recovered", workload=self.name)
        self._spared = set()

    def _finish(self):
        slots = [slot for slot in self._nodes if slot != _STORE]
        self._programs = {}
        self._ending.update(slots)
        for slot in slots:
            self._history.write("finish", victim=self._nodes[slot].pid)
            self._nodes[slot].shared.over = True
        for slot in slots:
            self._nodes[slot].command("finish")
        yield from self._until(lambda: not self._ending, "a process did not finish")
        yield from self._until(self._store_answers, "the store did not come back")
        store = mw.connect_store(self._address)
        if keys := set(store.list_keys()) - {C.STANDALONE_KEY} - leased_keys(store):
            self._fail("leak", f"keys are left in the store: {sorted(keys)}")

    def _fail(self, what, text):
        self._history.write("finding", what=what, text=f"{self.name}: {text}")
