"""A small training problem, its fault-free answer, and replicas that work on it."""

import contextlib
import itertools
import mmap
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import multiworld as mw
from multiworld.training import Replicas

from clients.settings import random, whole
from harness import Cluster, Flags, die, until

BATCH = 11  # It divides among no number of replicas.
SMALL_BUCKETS = {"bucket_cap_mb": 0.0002}


class Net(nn.Module):
    def __init__(self, seed=0, spare=False, width=8):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(6, width), nn.Linear(width, 8)
        self.last = nn.Linear(8, 3)
        self.spare = nn.Linear(3, 3) if spare else None
        self.double()

    def forward(self, x):
        return self.last(self.second(self.first(x).tanh()).tanh())


def state_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 3 / (3 + step))
    return {"model": model, "optimizer": optimizer, "lr": scheduler}


def batch(step, size=BATCH):
    return random(step, size, 6).double()


def loss_of(output):
    return (output - 1).square().mean()


def apply(state):
    nn.utils.clip_grad_norm_(state["model"].parameters(), 0.5)
    state["optimizer"].step()
    state["lr"].step()


def outcome(state):
    """Weights, optimizer state and learning rate, as lists that a pipe can carry."""
    tensors = [*state["model"].parameters()]
    for parameter in state["model"].parameters():
        moments = state["optimizer"].state.get(parameter, {})
        tensors += [moments[key] for key in sorted(moments)]
    values = [whole(tensor.detach()).flatten().tolist() for tensor in tensors]
    return [*(x for each in values for x in each), state["optimizer"].param_groups[0]["lr"]]


def alone(function, *args):
    """Runs it in a process of its own: after a backward here, forked ranks could run none."""
    with contextlib.closing(Cluster()) as cluster:
        return cluster.start(function, *args).result()


def fault_free(steps, batches=batch, **model):
    def run():
        state = state_of(Net(**model))
        for step in range(steps):
            state["optimizer"].zero_grad()
            loss_of(state["model"](batches(step))).backward()
            apply(state)
        return outcome(state)

    return alone(run)


def assert_fault_free(outcomes, steps, **problem):
    assert all(each == outcomes[0] for each in outcomes), "the replicas differ"
    assert outcomes[0] == pytest.approx(fault_free(steps, **problem), rel=1e-7, abs=1e-10)


def train(replicas, model, steps, at=lambda point, step: None, is_over=lambda step: False):
    """Calls `at` at each point of a step. Returns every attempt as (step, replicas, committed)."""
    state, attempts = replicas.state, []
    for step in replicas.steps(steps):
        if is_over(step):
            break
        size = replicas.size
        at("start", step)
        state["optimizer"].zero_grad()
        loss = loss_of(model(batch(step)[replicas.share(BATCH)]))
        at("forward", step)
        loss.backward()
        at("backward", step)
        if committed := replicas.commit():
            at("commit", step)
            apply(state)
        attempts.append((step, size, committed))
    return attempts


def in_backward(model, action):
    """Runs `action` when the later layers' buckets are under way and the first's is not."""
    model.first.weight.register_hook(lambda gradient: action())


def ddp_replicas(world, model=None, **options):
    state = state_of(model or Net())
    replicas = Replicas(world, state)
    return replicas, replicas.ddp(state["model"], **SMALL_BUCKETS, **options)


def join(store, initial_size=None, name="dp", **options):
    return mw.join_world(name, store, initial_size=initial_size, **options)


def checkpoint(replicas):
    state = replicas.state
    weights, moments = get_state_dict(state["model"], state["optimizer"])
    return {"model": weights, "optimizer": moments, "lr": state["lr"], "replicas": replicas}


def resume(replicas, folder, **options):
    dcp.load(saved := checkpoint(replicas), checkpoint_id=folder, **options)
    parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
    set_state_dict(replicas.state["model"], replicas.state["optimizer"], **parts)


class Journal:
    """Lines of integers that processes append, and that outlast them."""

    def __init__(self, folder):
        self._path = Path(folder) / "journal"
        self._path.touch()

    def write(self, *numbers):
        with self._path.open("a") as file:
            file.write(" ".join(map(str, numbers)) + "\n")

    def read(self):
        return [tuple(map(int, line.split())) for line in self._path.read_text().split("\n")[:-1]]

    def await_step_by(self, members):
        """Until each has begun a line with its process id."""
        seen = len(self.read())
        pids = {member.process.pid for member in members}
        until(lambda: pids <= {line[0] for line in self.read()[seen:]})

    def note(self, point, step):
        if point == "commit":
            self.write(os.getpid(), step)


def strike(member, chance):
    """Kills or freezes it at some moment of the next few steps."""
    time.sleep(chance.random() * 0.02)
    member.signal(signal.SIGSTOP if chance.random() < 0.25 else signal.SIGKILL)


class Ending:
    """The step at which an open-ended run stops, chosen while it runs."""

    def __init__(self):
        self._step = memoryview(mmap.mmap(-1, 8)).cast("q")

    def has_come(self, step):
        return step == self._step[0] > 0

    def set(self, journal, members):
        """One stopped member holds all back, so that none can pass the step meanwhile."""
        members[0].signal(signal.SIGSTOP)
        members[0].wait_until_frozen()
        self._step[0] = max(step for _, step in journal.read()) + 4
        members[0].signal(signal.SIGCONT)
        return self._step[0]


def die_in_transfer(monkeypatch, after=10):
    """Ends this process once it has sent or received that many messages."""
    count = itertools.count(1)
    for name in "send", "recv":

        def counted(*args, function=getattr(dist, name), **kwargs):  # noqa: B008
            return function(*args, **kwargs) if next(count) <= after else die()

        if getattr(dist, name).__name__ == name:
            monkeypatch.setattr(dist, name, counted)


class Door:
    """Keeps newcomers out until step 2, and holds that step until they wait."""

    def __init__(self):
        self._open, self._has_held = Flags(), False

    def wait(self, *_):
        self._open.wait()

    def join(self, store, initial_size=None):
        if initial_size is None:
            self.wait()
        return join(store, initial_size)

    def admit(self, world, count=1):
        """An `at` for `train`."""

        def at(point, step):
            if (point, step) == ("start", 2) and not self._has_held:
                self._open.set()
                self._has_held = until(lambda: world.waiting >= count)

        return at
