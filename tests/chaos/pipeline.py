"""A client, and two stages of two replicas. Every call must get the right answer."""

import asyncio
import itertools
import json
import os
import signal
import time

import torch

from multiworld.serving import Client, _neighbours, serve

from chaos.actor import OPTIONS, WrongResultError
from harness import PATIENCE

_CALLERS = 2
_SETTINGS = OPTIONS | {"tries": 1000}  # No request here is a killer.


def _observe_edges(actor):
    create = _neighbours.found_async

    async def observed(*arguments, **options):
        return actor.observe(await create(*arguments, **options))

    _neighbours.found_async = observed


def _replica(store, stage):
    def play(actor):
        def function(tensor):
            actor.board.whole_at[0] = time.monotonic()
            actor.board.busy = True
            return tensor * 2 + stage

        def drain():
            actor.wait()
            os.kill(os.getpid(), signal.SIGTERM)

        _observe_edges(actor)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Until it serves.
        try:
            actor.beside(drain)
            serve("p", function, store, stage=stage, stages=2, **_SETTINGS)
        except KeyboardInterrupt:
            pass

    return play, 1


def _client(store):
    async def call(actor, client, lane):
        for number in itertools.count(os.getpid() * 1000 + lane, _CALLERS):
            began, large = time.monotonic(), number % 17 == 0 or actor.should_hurry
            count = 2**17 if large else number % 50
            sent = torch.arange(number, number + count, device=actor.device)
            if not torch.equal(await client.call(sent), sent * 4 + 1):
                raise WrongResultError(f"the answer to request {number}")
            actor.succeeded(lane, began, large=large)
            await asyncio.sleep(0 if actor.should_hurry else 0.04)

    async def main(actor):
        async with Client("p", store, timeout=10 * PATIENCE, **_SETTINGS) as client:
            calls = asyncio.gather(*(call(actor, client, lane) for lane in range(_CALLERS)))
            while not (calls.done() or actor.over):
                await asyncio.wait([calls], timeout=0.05)
            if not calls.cancel():
                calls.result()
            await asyncio.gather(calls, return_exceptions=True)

    def play(actor):
        _observe_edges(actor)
        asyncio.run(main(actor))

    return play, _CALLERS


def leased_keys(store):
    """Members that nobody saw die stay listed for a minute, and so do their edges."""
    keys, roster = store.list_keys(), "multiworld/serving/p"
    ids = [each[0] for each in json.loads(store.get(roster))["members"]] if roster in keys else []
    return {key for key in keys for each in ids if key == roster or each in key}


def parts(store):
    return [*(_replica(store, stage) for stage in (0, 0, 1, 1)), _client(store)]
