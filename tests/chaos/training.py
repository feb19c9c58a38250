"""Three replicas, of one process or of two. The state after any step is known in closed form."""

import contextlib
import dataclasses
import time

import torch
import torch._dynamo  # DDP needs it, and each new replica would take a second to import it.
from torch import nn

import multiworld as mw
from multiworld.training import Replicas

from chaos.mistakes import join_with_a_wrong_secret, refused
from chaos.node import OPTIONS, WrongResultError
from harness import HANG_TIMEOUT

REPLICAS = 3
_BATCH = torch.arange(11, dtype=torch.float64)  # 11 is prime, so the shares are always uneven.
_COUNTERS = 2**17  # Makes the state 1 MiB, so that healing is a large transfer.


class _Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.bias = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, samples):
        return samples.mean() * self.weight.sum() + self.bias.sum()


def _check(replicas, shard, thoroughly):
    """The gradient of step s is 5 + s + shard, and committing step s increments counter s."""
    done, state = replicas.step, replicas.state
    expected = -(5 + shard) * done - done * (done - 1) / 2
    if not all(abs(each - expected) < 1e-6 for each in state["model"].weight.tolist()):
        raise WrongResultError(f"{state['model'].weight} after {done} steps, not {expected}")
    if thoroughly and not state["counters"].cpu().equal((torch.arange(_COUNTERS) < done).long()):
        raise WrongResultError(f"the counters after {done} steps")


def _train(node, world, shard, replica):
    model, batch = _Model().to(node.device), _BATCH.to(node.device)
    counters = torch.zeros(_COUNTERS, dtype=torch.int64, device=node.device)
    with node.command_lock:  # Torch must not be given a group that a command is destroying.
        if not {world, replica or world} <= set(mw.worlds()):
            return
        replicas = Replicas(world, {"model": model, "counters": counters}, replica=replica)
        ddp = replicas.ddp(model)
    epoch = due = None
    for step in replicas.steps():
        if node.over:
            return
        if due not in (None, step):
            raise WrongResultError(f"step {step} came where step {due} was due")
        began, healed = time.monotonic(), due is None
        if world.epoch != epoch:
            epoch = world.epoch
            node.record_view(world)
        _check(replicas, shard, thoroughly=healed)
        node.shared.busy = True
        model.zero_grad()
        ddp((batch + step + shard)[replicas.share(len(_BATCH))]).backward()
        due = step
        if replicas.commit():
            due += 1
            model.weight.data -= model.weight.grad
            counters[step] += 1
            _check(replicas, shard, thoroughly=False)
            node.succeeded(0, began, full_size=replicas.size == REPLICAS, large=healed and step > 0)
            time.sleep(0 if node.under_load else 0.02)


def _run_replica(node, store, train):
    while not node.over:
        world = node.join("dp", store, REPLICAS)
        with node.membership(world):
            train(node, world, 0, None)


def _run_shard(node, store, slot, shard, train):
    """Losing either process ends a replica. The other then starts over with a new partner."""
    while not node.over:
        with contextlib.suppress(mw.JoinError):
            replica = mw.create_world(f"replica{slot}", shard, 2, store, **OPTIONS)
            with node.observe(replica):
                if world := _join_while_intact(node, f"shard{shard}", store, replica):
                    with node.membership(world):
                        train(node, world, shard, replica)


def _join_while_intact(node, name, store, replica):
    """Joins, but gives up once the replica has lost a process.

    A partial replica is never admitted, and there is no launcher here to stop it.
    """
    while replica in mw.worlds() and not (replica.error or replica.departed):
        with contextlib.suppress(mw.JoinError):
            world = node.join(name, store, REPLICAS, join_timeout=2, timeout=10 * HANG_TIMEOUT)
            # The short join timeout is only for polling. Restore the long one, because Replicas
            # derives from it how long to wait for a slow member, and would evict healthy members on
            # a loaded machine.
            world._state.settings = dataclasses.replace(world._settings, **OPTIONS)
            return world
    return None


def _step_as_newcomer(node, world, replica=None, *, frozen=False, through_ddp=True, **options):
    """Returns if it commits a step, which a misconfigured replica must never do."""
    model = _Model()
    model.bias.requires_grad_(not frozen)
    state = {"model": model, "counters": torch.zeros(_COUNTERS, dtype=torch.int64)}
    replicas = Replicas(world, state, replica=replica)
    ddp = replicas.ddp(model, **options)
    for _ in replicas.steps():
        node.record_view(world)
        (ddp if through_ddp else model)(_BATCH[replicas.share(len(_BATCH))]).backward()
        if replicas.commit():
            return


def _misconfigured(what, pattern, **difference):
    def mistake(node, store):
        world = node.observe(mw.join_world("dp", store, **OPTIONS))
        with world, refused(node, what, ValueError, pattern):
            _step_as_newcomer(node, world, **difference)

    mistake.__name__ = what
    return mistake


def _wrong_secret(node, store):
    join_with_a_wrong_secret(node, "dp", store, REPLICAS)


def _frozen_layer_in_one_shard(node, store):
    def shard(replica):
        name, options = f"shard{replica.rank}", OPTIONS | {"timeout": 10 * HANG_TIMEOUT}
        with node.observe(mw.join_world(name, store, **options)) as world:
            if replica.rank == 0:
                with contextlib.suppress(mw.BrokenWorldError, mw.RegroupError, ValueError):
                    _step_as_newcomer(node, world, replica)
                return
            with refused(node, "a frozen layer", ValueError, "does not match"):
                _step_as_newcomer(node, world, replica, frozen=True)

    mw.testing.run_ranks(shard, 2)


MISTAKES = (
    _wrong_secret,
    _misconfigured("a frozen layer", "does not match", frozen=True),
    _misconfigured("other options for DDP", "does not match", find_unused_parameters=True),
    _misconfigured("a step without DDP", "never averaged", through_ddp=False),
)
SHARDED_MISTAKES = (_frozen_layer_in_one_shard,)


def _program(function, *arguments):
    def run(node):
        node.spawn(function, node, *arguments)
        node.wait()

    return run, 1


def programs(store, train=_train):
    return [_program(_run_replica, store, train) for _ in range(REPLICAS)]


def sharded_programs(store, train=_train):
    return [
        _program(_run_shard, store, slot, shard, train)
        for slot in range(REPLICAS)
        for shard in (0, 1)
    ]
