"""Three replicas with local steps, of one process or of two. Their rounds overlap with the steps.

All replicas move `weight` alike, so any average of it is known in closed form. Each moves `noise`
at random, so its global value is equal everywhere only if all have applied the same rounds.
"""

import random
import time
import zlib

import torch
from torch import nn

import multiworld as mw
from multiworld.training import Replicas

from chaos import training
from chaos.node import WrongResultError

_EVERY = 4
_WEIGHTS = 2**17  # Makes a round's average 1 MiB.


def _move(step, shard):
    """It is 0 while the round of `weight` is under way, which mixing would otherwise halve."""
    return step % _EVERY * (1 + shard)


def _check(model, step, shard, tolerance):
    rounds, rest = divmod(step, _EVERY)
    expected = sum(_move(each, shard) * (rounds + (each < rest)) for each in range(_EVERY))
    low, high = map(float, model["weight"].detach().aminmax())
    if not expected - tolerance <= low <= high <= expected + tolerance:
        raise WrongResultError(f"weights from {low} to {high} after {step} steps, not {expected}")


def _train(node, world, shard, replica):
    sizes = {"weight": _WEIGHTS, "noise": 3}
    model = nn.ParameterDict({name: torch.zeros(size) for name, size in sizes.items()})
    model.to(node.device, torch.float64)
    outer = torch.optim.SGD([model["noise"]], lr=0.7, momentum=0.9, nesterov=True)
    bits = 8 if replica else None
    with node.command_lock:  # Torch must not be given a group that a command is destroying.
        if not {world, replica or world} <= set(mw.worlds()):
            return
        replicas = Replicas(world, {"model": model}, replica=replica)
        replicas.diloco(model, every=_EVERY, outer=outer, fragments=2, delay=1, bits=bits)
    epoch = due = None
    began, rng, state = time.monotonic(), random.Random(), replicas._progress._outer
    for step in replicas.steps():
        if node.over:
            return
        if due not in (None, step):
            raise WrongResultError(f"step {step} came where step {due} was due")
        if world.epoch != epoch:
            epoch = world.epoch
            node.record_view(world)
        if state.merged_at == step:
            _check(model, step, shard, 0.1 if bits else 0)
            is_full = replicas.size == training.REPLICAS
            node.succeeded(0, began, full_size=is_full, large=step % _EVERY == 1)
            began = time.monotonic()
        # Replicas compare this digest, which is meant for their batch, and raise if it differs.
        noise = state.state_dict()["global"]["noise"].tolist()
        replicas._attempt.data = zlib.crc32(repr(noise).encode())
        node.shared.busy = True
        if not replicas.commit():
            raise WrongResultError(f"step {step} did not commit")
        due = step + 1
        model["weight"].data += _move(step, shard)
        model["noise"].data += rng.random()
        time.sleep(0 if node.under_load else 0.01)


def programs(store):
    return training.programs(store, _train)


def sharded_programs(store):
    return training.sharded_programs(store, _train)
