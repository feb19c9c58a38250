"""The processes of one workload, and the faults that befall them.

Faults come in bursts, close enough together to meet the recovery from those before. After each
burst the troupe must become whole again, so a later fault cannot end a hang and hide it.

Some bursts begin with a misconfigured newcomer. The first replica and the store are spared then,
because once every correct member is gone, nothing says that the newcomer is the one who is wrong.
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

from chaos.actor import HEARTBEAT_TIMEOUT, Actor
from chaos.pipeline import leased_keys
from harness import free_address

_WEIGHTS = {"kill": 25, "freeze": 12, "abort": 30, "destroy": 25, "exit": 8}
FAULTS = tuple(_WEIGHTS)

# The first place's process is never ended, so that whatever leaks adds up in it.
_ELDER = 0
_STORE = -1
_MISCONFIGURED = -2


class Workload(NamedTuple):
    parts: Callable  # Given the store's address, it returns a program and its lanes for each place.
    mistakes: tuple  # Programs of misconfigured newcomers. Each takes an actor and that address.
    replica_size: int = 1


class Setting(NamedTuple):
    seed: int
    patience: float
    device: str
    store_folder: object  # For a file store. With None, a process serves a TCP store.
    mistakes: float  # The share of bursts with a misconfigured newcomer. Any adds bad requests.


class Troupe:
    """Its generators yield whenever they have to wait."""

    def __init__(self, name, workload, setting, history, log):
        self.name = name
        self._workload, self._setting = workload, setting
        self.counts = collections.Counter()
        self._history, self._log, self._patience = history, log, setting.patience
        self._chance = random.Random(f"{setting.seed} {name}")
        self._mistake_chance = random.Random(f"{setting.seed} {name} mistakes")
        mistakes = self._mistake_chance.sample(workload.mistakes, len(workload.mistakes))
        self._mistakes = itertools.cycle(mistakes)
        folder = setting.store_folder
        self._address = f"file://{folder}/{name}.store" if folder else free_address()
        self._parts = dict(enumerate(workload.parts(self._address)))
        if not folder:
            self._parts[_STORE] = self._serve_store, 0
        self._spared = set()
        self._actors = {}
        self._ending = set()  # The places whose processes have been told to end.
        self._frozen = {}  # With the time to wake.
        self._orders_out = collections.Counter()

    def run(self, wants_more):
        if _STORE in self._parts:
            self._start(_STORE)
            yield from self._until(self._store_answers, "the store did not start")
        for place in sorted(self._parts.keys() - {_STORE}):
            self._start(place)
        yield from self._recover()
        while wants_more():
            if self._mistake_chance.random() < self._setting.mistakes:
                self._start_misconfigured()
                if self._mistake_chance.random() < 0.3:  # Alone, so that nothing excuses any harm.
                    yield from self._recover()
                    continue
            for _ in range(self._chance.choice([1, 1, 2, 3, 4, 6])):
                yield from self._strike()
                yield from self._pause(self._chance.choice([0, 0.002, 0.01, 0.05]))
            yield from self._recover()
            if self._chance.random() < 0.05:  # A calm, in which nothing has any excuse.
                yield from self._pause(2 * HEARTBEAT_TIMEOUT)
        yield from self._finish()

    def hear(self, event):
        if event.kind == "obeyed" and event.pid in self._orders_out:
            self._orders_out[event.pid] -= 1
        elif event.kind in ("abort", "destroy") and event.pid in self._orders_out:
            self.counts[event.kind] += 1

    def close(self):
        for place in list(self._actors):
            self._remove(place)

    def _serve_store(self, actor):
        os.dup2(2, 1)
        store_command.serve(self._address)

    def _store_answers(self):
        if self._setting.store_folder:
            return True
        host, port = self._address.split(":")
        return C.store_answers(host, int(port))

    def _start(self, place):
        gpu_place = place if self._setting.device == "cuda" and place != _STORE else None
        bad_requests = self._setting.mistakes > 0
        self._add(
            place, Actor(*self._parts[place], self._history, self._log, gpu_place, bad_requests)
        )

    def _start_misconfigured(self):
        mistake = next(self._mistakes)
        actor = Actor(lambda actor: mistake(actor, self._address), 0, self._history, self._log)
        self._add(_MISCONFIGURED, actor)
        self._ending.add(_MISCONFIGURED)
        self._spared = {_STORE, *range(self._workload.replica_size)}
        self.counts["misconfigured newcomers"] += 1
        self._history.write("mistake", victim=actor.pid, what=mistake.__name__)

    def _add(self, place, actor):
        self._actors[place] = actor
        self.counts["processes started"] += 1
        self._history.write("start", victim=actor.pid, troupe=self.name, place=place)

    def _remove(self, place):
        actor = self._actors.pop(place)
        self.counts["results checked"] += sum(actor.board.checked)
        self.counts["  of 1 MiB or more"] += sum(actor.board.large)
        self.counts["large operations cut short"] += sum(actor.board.cut_short)
        self._ending.discard(place)
        self._frozen.pop(place, None)
        self._orders_out.pop(actor.pid, None)
        actor.close()

    def _strike(self):
        # Every choice is drawn whether or not it is used, so the timing cannot change later ones.
        chance = self._chance
        (fault,) = chance.choices(FAULTS, _WEIGHTS.values())
        place = chance.choice(self._places_for(fault))
        aimed, choice = chance.random() < 0.3, chance.randrange(256)
        frozen_for = HEARTBEAT_TIMEOUT * chance.choice([0.05, 0.2, 0.5, 1.1, 1.6, 3])
        actor = self._actors[place]
        if place in self._ending | self._spared or (place in self._frozen and fault != "kill"):
            return
        if aimed and place != _STORE:
            actor.board.busy, actor.board.busy_until = False, math.inf
            yield from self._pause(0.1, lambda: actor.board.busy)
            actor.board.busy_until = time.monotonic() + 0.01
            if self._actors[place] is not actor:
                return
        if fault in ("abort", "destroy"):
            self._orders_out[actor.pid] += 1
            return actor.order(fault, choice)
        self._history.write(fault, victim=actor.pid)
        self.counts[fault] += 1
        if fault == "freeze":
            self._frozen[place] = time.monotonic() + frozen_for
            actor.signal(signal.SIGSTOP)
        elif fault == "kill":
            self._ending.add(place)
            actor.signal(signal.SIGKILL)
        else:
            self._ending.add(place)
            actor.board.over = True
            actor.order("exit")

    def _places_for(self, fault):
        spared = {_ELDER} if fault in ("kill", "exit") else set()
        # Only the pipeline promises to go on with a store that has come back empty.
        if fault != "freeze" and (fault, self.name) != ("kill", "pipeline"):
            spared.add(_STORE)
        return [place for place in self._parts if place not in spared]

    def _tend(self):
        """Wakes those whose time has come, and replaces those who have ended."""
        for place, when in list(self._frozen.items()):
            if when <= time.monotonic():
                del self._frozen[place]
                self._actors[place].signal(signal.SIGCONT)
                self._history.write("wake", victim=self._actors[place].pid)
        for place, actor in list(self._actors.items()):
            if (status := actor.process.exitcode) is None:
                continue
            if place not in self._ending or status not in (0, -signal.SIGKILL):
                self._fail("crash", f"process {actor.pid} ended with status {status}")
            self._remove(place)
            if place in self._parts:
                self._start(place)

    def _pause(self, seconds, or_until=lambda: False):
        end = time.monotonic() + seconds
        while time.monotonic() < end and not or_until():
            yield
            self._tend()

    def _until(self, condition, complaint):
        yield from self._pause(self._patience, condition)
        if not condition():
            for actor in self._actors.values():
                os.write(self._log, f"\nProcess {actor.pid} of {self.name}:\n".encode())
                actor.signal(signal.SIGUSR1)  # It prints its stacks.
                time.sleep(0.05)
            self._fail("hang", complaint)
            yield

    def _recover(self):
        yield from self._until(
            lambda: _MISCONFIGURED not in self._actors, "a misconfigured newcomer got no error"
        )
        yield from self._until(
            lambda: not (self._frozen or self._ending or +self._orders_out), "an order was not done"
        )
        now = time.monotonic()
        yield from self._until(
            lambda: all(actor.is_whole_since(now) for actor in self._actors.values()),
            "it did not become whole again",
        )
        self._history.write("whole", troupe=self.name)
        self._spared = set()

    def _finish(self):
        places = [place for place in self._actors if place != _STORE]
        self._parts = {}
        self._ending.update(places)
        for place in places:
            self._history.write("finish", victim=self._actors[place].pid)
            self._actors[place].board.over = True
        for place in places:
            self._actors[place].order("finish")
        yield from self._until(lambda: not self._ending, "a process did not finish")
        yield from self._until(self._store_answers, "the store did not come back")
        store = mw.connect_store(self._address)
        if keys := set(store.list_keys()) - {C.STANDALONE_KEY} - leased_keys(store):
            self._fail("leak", f"keys are left in the store: {sorted(keys)}")

    def _fail(self, what, text):
        self._history.write("finding", what=what, text=f"{self.name}: {text}")
