"""A client, and two stages of two replicas. Every call must get the right answer."""

import asyncio
import itertools
import json
import logging
import os
import signal
import time

import torch

import multiworld as mw
from multiworld.serving import Client, StageError, _neighbours, serve

from chaos.actor import OPTIONS, WrongResultError
from chaos.mistakes import refused
from harness import PATIENCE, until

_CALLERS = 2
_SETTINGS = OPTIONS | {"tries": 1000}  # No request here is a killer.
_ROSTER = "multiworld/serving/p"
_OVERSIZED = 7, 7, 7  # A replica acts as if it had no memory for a tensor of this shape.


def _observe_edges(actor):
    create = _neighbours.found_async

    async def observed(*arguments, **options):
        return actor.observe(await create(*arguments, **options))

    _neighbours.found_async = observed


def _limit_memory():
    empty = torch.empty

    def limited(*arguments, **options):
        if arguments == (_OVERSIZED,):
            raise MemoryError("there is no room for this tensor")
        return empty(*arguments, **options)

    torch.empty = limited


def _replica(store, stage):
    def play(actor):
        def function(tensor):
            actor.board.whole_at[0] = time.monotonic()
            actor.board.busy = True
            if isinstance(tensor, str):
                return {tensor} if tensor == "return a set" else int(tensor)
            return tensor * 2 + stage

        def drain():
            actor.wait()
            os.kill(os.getpid(), signal.SIGTERM)

        _observe_edges(actor)
        _limit_memory()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Until it serves.
        try:
            actor.beside(drain)
            serve("p", function, store, stage=stage, stages=2, **_SETTINGS)
        except KeyboardInterrupt:
            pass

    return play, 1


async def _call_wrongly(actor, client):
    """Each of these must fail alone, while the other callers' requests are on their way."""
    for what, payload, kind, pattern in itertools.cycle(
        [
            ("an oversized request", torch.zeros(_OVERSIZED), StageError, "no room"),
            ("a request that is no payload", {1}, TypeError, "set"),
            ("a request on which a stage raises", "no number", StageError, "no number"),
            ("a result that is no payload", "return a set", StageError, "set"),
        ]
    ):
        with refused(actor, what, kind, pattern):
            await client.call(payload, timeout=PATIENCE / 2)
        await asyncio.sleep(0.1)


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
            wrong = [_call_wrongly(actor, client)] if actor.makes_bad_requests else []
            calls = asyncio.gather(*(call(actor, client, lane) for lane in range(_CALLERS)), *wrong)
            while not (calls.done() or actor.over):
                await asyncio.wait([calls], timeout=0.05)
            if not calls.cancel():
                calls.result()
            await asyncio.gather(calls, return_exceptions=True)

    def play(actor):
        _observe_edges(actor)
        asyncio.run(main(actor))

    return play, _CALLERS


def _listed(store):
    return json.loads(store.get(_ROSTER))["members"] if store.check([_ROSTER]) else []


def _wrong_stages(actor, store):
    # A store that has come back empty must first list the others again.
    until(lambda: len(_listed(mw.connect_store(store))) >= 5)
    with refused(actor, "another number of stages", ValueError, "stages=2"):
        serve("p", torch.zeros_like, store, **_SETTINGS)


def _wrong_secret(actor, store):
    """A worker cannot know whose secret is the wrong one, so it only warns."""

    def stop_at_the_warning(record):
        if "secret" in record.getMessage() and not warnings:
            warnings.append(record)
            os.kill(os.getpid(), signal.SIGTERM)
        return True

    warnings = []
    logging.getLogger("multiworld.serving").addFilter(stop_at_the_warning)
    serve("p", torch.zeros_like, store, stages=2, secret="wrong", **_SETTINGS)
    actor.history.write("refused", what="a wrong secret")


MISTAKES = _wrong_stages, _wrong_secret


def leased_keys(store):
    """Members that nobody saw die stay listed for a minute, and so do their edges."""
    ids = [each[0] for each in _listed(store)]
    return {key for key in store.list_keys() for each in ids if key == _ROSTER or each in key}


def parts(store):
    return [*(_replica(store, stage) for stage in (0, 0, 1, 1)), _client(store)]
