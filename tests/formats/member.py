"""Programs that use only the public API of release 0.3.0, so that either release can run them.

python -m formats.member PROGRAM STORE

Each `hold_` program has a world or a pipeline, which must outlast the other release's attempts.
"""

import asyncio
import logging.handlers
import queue
import sys

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld import serving

from harness import HANG_TIMEOUT, until

RECORD = "multiworld/world/w"
REFUSAL = r"incompatible release of multiworld: it speaks protocol \d.* and this release \d"


def read(store, key):
    value = mw.connect_store(store).compare_set(key, "none", "none")
    return None if value == b"none" else value


def hold_a_root(store):
    with mw.create_world("w", 0, 2, store) as world:
        dist.barrier(group=world.group)


def complete_the_world(store):
    with mw.create_world("w", 1, 2, store) as world:
        dist.barrier(group=world.group)


def hold_a_world(store):
    world = mw.join_world("w", store, initial_size=1)
    until(lambda: world.waiting, 2 * HANG_TIMEOUT)
    assert world.error is None
    world.regroup()
    dist.barrier(group=world.group)
    assert (world.epoch, world.size) == (1, 2)
    world.destroy()


def join_the_world(store):
    with mw.join_world("w", store) as world:
        dist.barrier(group=world.group)


def be_refused(store):
    """The default join_timeout is far longer than the test waits, so each refusal comes at once."""
    record = read(store, RECORD)
    for join in (
        lambda: mw.create_world("w", 0, 2, store),
        lambda: mw.create_world("w", 1, 2, store),
        lambda: mw.join_world("w", store),
        lambda: mw.join_world("w", store, initial_size=1),
    ):
        with pytest.raises(mw.JoinError, match=REFUSAL):
            join()
        assert read(store, RECORD) == record


def hold_a_pipeline(store):
    serving.serve("p", abs, store)


def call_the_pipeline(store):
    async def call():
        async with serving.Client("p", store) as client:
            assert await client.call(-7) == 7

    asyncio.run(call())


def be_refused_by_the_pipeline(store):
    records = queue.SimpleQueue()
    logging.getLogger("multiworld.serving").addHandler(logging.handlers.QueueHandler(records))

    async def call():
        async with serving.Client("p", store) as client:
            await asyncio.to_thread(records.get, timeout=HANG_TIMEOUT)
            with pytest.raises(serving.DeadlineError, match=REFUSAL):
                await client.call(-7, timeout=0.1)

    asyncio.run(call())


if __name__ == "__main__":
    program, address = sys.argv[1:]
    assert mw.__version__ == "0.3.0"
    torch.set_num_threads(1)
    globals()[program](address)
