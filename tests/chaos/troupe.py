"""The processes of one workload, and the faults that befall them.

Faults come in bursts, close enough together to meet the recovery from those before. After each
burst the troupe must become whole again, so a later fault cannot end a hang and hide it.
"""

import collections
import math
import os
import random
import signal
import time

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


class Troupe:
    """Its generators yield whenever they have to wait."""

    def __init__(self, name, parts, seed, history, log, patience, device):
        self.name = name
        self._device = device
        self.counts = collections.Counter()
        self._history, self._log, self._patience = history, log, patience
        self._chance = random.Random(f"{seed} {name}")
        self._address = free_address()
        self._parts = dict(enumerate(parts(self._address)))
        self._parts[_STORE] = self._serve_store, 0
        self._actors = {}
        self._ending = set()  # The places whose processes have been told to end.
        self._frozen = {}  # With the time to wake.
        self._orders_out = collections.Counter()

    def run(self, wants_more):
        self._start(_STORE)
        yield from self._until(self._store_answers, "the store did not start")
        for place in range(len(self._parts) - 1):
            self._start(place)
        yield from self._recover()
        while wants_more():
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
        host, port = self._address.split(":")
        return C.store_answers(host, int(port))

    def _start(self, place):
        gpu_place = place if self._device == "cuda" and place != _STORE else None
        actor = Actor(*self._parts[place], self._history, self._log, gpu_place)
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
        if place in self._ending or (place in self._frozen and fault != "kill"):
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
            lambda: not (self._frozen or self._ending or +self._orders_out), "an order was not done"
        )
        now = time.monotonic()
        yield from self._until(
            lambda: all(actor.is_whole_since(now) for actor in self._actors.values()),
            "it did not become whole again",
        )
        self._history.write("whole", troupe=self.name)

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
