"""Helpers for the tests of hangs, skips, draining and checkpoints."""

import contextlib
import logging
import math
import time

from torch.distributed.fsdp import fully_shard

import multiworld as mw
from multiworld.training import Replicas

from harness import results
from training.runs import (
    SMALL_BUCKETS,
    Net,
    apply,
    batch,
    in_subprocess,
    join,
    loss_of,
    snapshot,
    training_state,
)

LONG = 3600  # A step_timeout that no stall of the machine reaches.


def ddp(world, seed=0, **options):
    state = training_state(Net(seed))
    replicas = Replicas(world, state, **options)
    return replicas, replicas.ddp(state["model"], **SMALL_BUCKETS)


def hsdp(store, rank, count, seed=0, run="", **options):
    """Makes process `rank` shard `rank % 2` of replica `rank // 2`. Returns its world too."""
    replica, shard = divmod(rank, 2)
    inner = mw.create_world(f"{run}replica{replica}", shard, 2, store)
    world = join(store, count, f"{run}shard{shard}", label=f"replica {replica}")
    model, replicas = Net(seed), Replicas(world, replica=inner, **options)
    mesh = replicas.mesh("cpu", (1, 2), ("replicate", "shard"))
    for module in *model.children(), model:
        fully_shard(module, mesh=mesh["shard"])
    replicas.state.update(training_state(model))
    return world, replicas, replicas.hsdp(model)


def after_steps(steps):
    """Returns the snapshot of one process that has trained on these steps' batches."""

    def run():
        state = training_state(Net())
        for step in steps:
            state["optimizer"].zero_grad()
            loss_of(state["model"](batch(step))).backward()
            apply(state)
        return snapshot(state)

    return in_subprocess(run)


def shorten_step_timeout(world):
    """Lets a test keep a long timeout on its healthy paths."""
    world._core.watch_stalls(0.1, math.inf)


def outlast_step_timeout(world):
    shorten_step_timeout(world)
    time.sleep(0.4)
    world._core.watch_stalls(LONG, math.inf)


@contextlib.contextmanager
def logged(level=logging.WARNING):
    """Yields a list that receives this process's log messages."""
    messages, handler = [], logging.Handler(level)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("multiworld").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("multiworld").removeHandler(handler)


def survivors(members):
    """Returns the results of the members that were not killed."""
    return results([each for each in members if each.status() >= 0])
