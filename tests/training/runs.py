"""A small training problem, its fault-free result, and helpers that run it with faults."""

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

from clients.settings import full_tensor, random
from harness import Cluster, Flags, die, until

BATCH = 11  # A prime, so that the replicas' shares are always uneven.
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


def training_state(model):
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


def snapshot(state):
    """Returns the weights, the optimizer's state and the learning rate as one list of numbers."""
    tensors = [*state["model"].parameters()]
    for parameter in state["model"].parameters():
        moments = state["optimizer"].state.get(parameter, {})
        tensors += [moments[key] for key in sorted(moments)]
    values = [full_tensor(tensor.detach()).flatten().tolist() for tensor in tensors]
    return [*(x for each in values for x in each), state["optimizer"].param_groups[0]["lr"]]


def in_subprocess(function, *args):
    """A backward in this process would break autograd in every rank that is forked later."""
    with contextlib.closing(Cluster()) as cluster:
        return cluster.start(function, *args).result()


def fault_free(steps, batches=batch, **model):
    def run():
        state = training_state(Net(**model))
        for step in range(steps):
            state["optimizer"].zero_grad()
            loss_of(state["model"](batches(step))).backward()
            apply(state)
        return snapshot(state)

    return in_subprocess(run)


def assert_fault_free(snapshots, steps, **problem):
    assert all(each == snapshots[0] for each in snapshots), "the replicas differ"
    assert snapshots[0] == pytest.approx(fault_free(steps, **problem), rel=1e-7, abs=1e-10)


def train(replicas, model, steps, at=lambda point, step: None, is_over=lambda step: False):
    """Trains, calling `at(point, step)` on the way. Returns (step, size, committed) per attempt."""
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


def commit_one_step(replicas, action):
    """Runs `action` in each attempt until a step commits. Returns the results of `commit()`."""
    return [(action(), replicas.commit())[1] for _ in replicas.steps(1)]


def raises_if(condition, message, kind=ValueError):
    return pytest.raises(kind, match=message) if condition else contextlib.nullcontext()


def solo_world():
    return mw.create_world("solo", 0, 1, dist.HashStore())


def in_backward(model, action):
    """Runs `action` after the later layers' buckets have started, and before the first layer's."""
    model.first.weight.register_hook(lambda gradient: action())


def ddp_replicas(world, model=None, **options):
    state = training_state(model or Net())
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


class CommitLog:
    """A file to which processes append lines of integers, and which survives their death."""

    def __init__(self, folder):
        self._path = Path(folder) / "log"
        self._path.touch()

    def write(self, *numbers):
        with self._path.open("a") as file:
            file.write(" ".join(map(str, numbers)) + "\n")

    def read(self):
        return [tuple(map(int, line.split())) for line in self._path.read_text().split("\n")[:-1]]

    def wait_for_commit_by(self, members):
        """Waits until each member has logged a new commit with `record_commit`."""
        seen = len(self.read())
        pids = {member.process.pid for member in members}
        until(lambda: pids <= {line[0] for line in self.read()[seen:]})

    def record_commit(self, point, step):
        if point == "commit":
            self.write(os.getpid(), step)


def kill_or_freeze(member, rng):
    """Kills or freezes the member at a random moment within the next few steps."""
    time.sleep(rng.random() * 0.02)
    member.signal(signal.SIGSTOP if rng.random() < 0.25 else signal.SIGKILL)


class StopStep:
    """The step at which an open-ended run stops, chosen while it runs."""

    def __init__(self):
        self._step = memoryview(mmap.mmap(-1, 8)).cast("q")

    def is_reached(self, step):
        return step == self._step[0] > 0

    def set(self, log, members):
        """Picks a future step. Freezing one member meanwhile keeps all from running past it."""
        members[0].signal(signal.SIGSTOP)
        members[0].wait_until_frozen()
        self._step[0] = max(step for _, step in log.read()) + 4
        members[0].signal(signal.SIGCONT)
        return self._step[0]


def die_in_transfer(monkeypatch, after=10):
    """Kills this process once it has sent or received `after` messages."""
    count = itertools.count(1)
    for name in "send", "recv":

        def counted(*args, function=getattr(dist, name), **kwargs):  # noqa: B008
            return function(*args, **kwargs) if next(count) <= after else die()

        if getattr(dist, name).__name__ == name:
            monkeypatch.setattr(dist, name, counted)


class StepBarrier:
    """Holds every process at the start of one step until all have begun it.

    A test that kills a replica in that step needs this to count on a failed attempt. A survivor
    that hears of a death between two steps regroups at once, and no attempt of its own fails.
    """

    def __init__(self, step, size):
        self._step, self._has_begun = step, Flags(size)

    def at(self, index, then=lambda point, step: None):
        """Returns an `at` callback for `train` in process number `index`, which calls `then`."""

        def at(point, step):
            if (point, step) == ("start", self._step):
                self._has_begun.barrier(index)
            then(point, step)

        return at


class JoinGate:
    """Holds newcomers back until step 2, and holds that step until they have asked to join."""

    def __init__(self, store):
        self._store, self._open, self._has_held = store, Flags(), False

    def wait(self, *_):
        self._open.wait()

    def join(self, initial_size=None):
        """Joins the world. Without `initial_size`, the caller is a newcomer and waits first."""
        if initial_size is None:
            self.wait()
        return join(self._store, initial_size)

    def admit(self, world, count=1):
        """Returns an `at` callback for `train` that opens the gate for `count` newcomers."""

        def at(point, step):
            if (point, step) == ("start", 2) and not self._has_held:
                self._open.set()
                self._has_held = until(lambda: world.waiting >= count)

        return at
