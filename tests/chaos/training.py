"""Three replicas, of one process or of two. The state after any step is known in closed form."""

import contextlib
import dataclasses
import time

import torch
import torch._dynamo  # DDP needs it, and each new replica would take a second to import it.
from torch import nn

import multiworld as mw
from multiworld.training import Replicas

from chaos.actor import OPTIONS, WrongResultError
from chaos.mistakes import join_with_a_wrong_secret, refused
from harness import PATIENCE

_REPLICAS = 3
_BATCH = torch.arange(11, dtype=torch.float64)  # It divides among no number of replicas.
_TALLIES = 2**17  # They make a state of 1 MiB to heal.


class _Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.bias = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, samples):
        return samples.mean() * self.weight.sum() + self.bias.sum()


def _check(replicas, shard, thoroughly):
    """The gradient of step s is 5 + s + shard, and each committed step adds one to a tally."""
    done, state = replicas.step, replicas.state
    expected = -(5 + shard) * done - done * (done - 1) / 2
    if not all(abs(each - expected) < 1e-6 for each in state["model"].weight.tolist()):
        raise WrongResultError(f"{state['model'].weight} after {done} steps, not {expected}")
    if thoroughly and not state["tallies"].cpu().equal((torch.arange(_TALLIES) < done).long()):
        raise WrongResultError(f"the tallies after {done} steps")


def _train(actor, world, shard, replica):
    model, batch = _Model().to(actor.device), _BATCH.to(actor.device)
    tallies = torch.zeros(_TALLIES, dtype=torch.int64, device=actor.device)
    with actor.obeying:  # Torch cannot be given a group that is being destroyed.
        if not {world, replica or world} <= set(mw.worlds()):
            return
        replicas = Replicas(world, {"model": model, "tallies": tallies}, replica=replica)
        ddp = replicas.ddp(model)
    epoch = due = None
    for step in replicas.steps():
        if actor.over:
            return
        if due not in (None, step):
            raise WrongResultError(f"step {step} came where step {due} was due")
        began, healed = time.monotonic(), due is None
        if world.epoch != epoch:
            epoch = world.epoch
            actor.note_view(world)
        _check(replicas, shard, thoroughly=healed)
        actor.board.busy = True
        model.zero_grad()
        ddp((batch + step + shard)[replicas.share(len(_BATCH))]).backward()
        due = step
        if replicas.commit():
            due += 1
            model.weight.data -= model.weight.grad
            tallies[step] += 1
            _check(replicas, shard, thoroughly=False)
            actor.succeeded(0, began, whole=replicas.size == _REPLICAS, large=healed and step > 0)
            time.sleep(0 if actor.should_hurry else 0.02)


def _stay(actor, store):
    while not actor.over:
        world = actor.join("dp", store, _REPLICAS)
        with actor.staying_in(world):
            _train(actor, world, 0, None)


def _stay_as_shard(actor, store, place, shard):
    """The loss of either process ends a replica, and the other starts afresh with a new partner."""
    while not actor.over:
        with contextlib.suppress(mw.JoinError):
            replica = mw.create_world(f"replica{place}", shard, 2, store, **OPTIONS)
            with actor.observe(replica):
                if world := _join_while_whole(actor, f"shard{shard}", store, replica):
                    with actor.staying_in(world):
                        _train(actor, world, shard, replica)


def _join_while_whole(actor, name, store, replica):
    """Half a replica is never admitted, and no launcher is here to end it."""
    while replica in mw.worlds() and not (replica.error or replica.departed):
        with contextlib.suppress(mw.JoinError):
            world = actor.join(name, store, _REPLICAS, join_timeout=2, timeout=10 * PATIENCE)
            # That short timeout only lets this loop poll. Replicas would also derive from it how
            # long to wait for a slow member, and evict healthy ones on a loaded machine.
            world._settings = dataclasses.replace(world._settings, **OPTIONS)
            return world
    return None


def _step_as_newcomer(actor, world, replica=None, *, frozen=False, through_ddp=True, **options):
    """Returns if it commits a step, which a misconfigured replica must never do."""
    model = _Model()
    model.bias.requires_grad_(not frozen)
    state = {"model": model, "tallies": torch.zeros(_TALLIES, dtype=torch.int64)}
    replicas = Replicas(world, state, replica=replica)
    ddp = replicas.ddp(model, **options)
    for _ in replicas.steps():
        actor.note_view(world)
        (ddp if through_ddp else model)(_BATCH[replicas.share(len(_BATCH))]).backward()
        if replicas.commit():
            return


def _misconfigured(what, pattern, **difference):
    def mistake(actor, store):
        world = actor.observe(mw.join_world("dp", store, **OPTIONS))
        with world, refused(actor, what, ValueError, pattern):
            _step_as_newcomer(actor, world, **difference)

    mistake.__name__ = what
    return mistake


def _wrong_secret(actor, store):
    join_with_a_wrong_secret(actor, "dp", store, _REPLICAS)


def _frozen_layer_in_one_shard(actor, store):
    def shard(replica):
        name, options = f"shard{replica.rank}", OPTIONS | {"timeout": 10 * PATIENCE}
        with actor.observe(mw.join_world(name, store, **options)) as world:
            if replica.rank == 0:
                with contextlib.suppress(mw.BrokenWorldError, mw.RegroupError, ValueError):
                    _step_as_newcomer(actor, world, replica)
                return
            with refused(actor, "a frozen layer", ValueError, "does not match"):
                _step_as_newcomer(actor, world, replica, frozen=True)

    mw.testing.run_ranks(shard, 2)


MISTAKES = (
    _wrong_secret,
    _misconfigured("a frozen layer", "does not match", frozen=True),
    _misconfigured("other options for DDP", "does not match", find_unused_parameters=True),
    _misconfigured("a step without DDP", "never averaged", through_ddp=False),
)
SHARDED_MISTAKES = (_frozen_layer_in_one_shard,)


def _part(function, *arguments):
    def play(actor):
        actor.beside(function, actor, *arguments)
        actor.wait()

    return play, 1


def parts(store):
    return [_part(_stay, store) for _ in range(_REPLICAS)]


def sharded_parts(store):
    return [
        _part(_stay_as_shard, store, place, shard) for place in range(_REPLICAS) for shard in (0, 1)
    ]
