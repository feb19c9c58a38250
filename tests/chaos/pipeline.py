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
from multiworld._codec import payload as codec
from multiworld._discovery import pairs
from multiworld.serving import Client, StageError, serve

from chaos.mistakes import refused
from chaos.node import OPTIONS, WrongResultError
from harness import HANG_TIMEOUT, until

_CALLERS = 2
_SETTINGS = OPTIONS | {"tries": 1000}  # Only injected faults kill replicas, so always retry.
_REGISTRY_KEY = "multiworld/serving/p"


def observe_connections(node):
    create = pairs.create_from_settings

    async def observed(*arguments, **options):
        return node.observe(await create(*arguments, **options))

    pairs.create_from_settings = observed


def _replica(store, stage):
    def run(node):
        def function(tensor):
            node.shared.full_size_at[0] = time.monotonic()
            node.shared.busy = True
            if isinstance(tensor, str):
                return {tensor} if tensor == "return a set" else int(tensor)
            return tensor * 2 + stage

        def drain():
            node.wait()
            os.kill(os.getpid(), signal.SIGTERM)

        observe_connections(node)
        del codec._DTYPES[b"int16"]  # As if its torch lacked this dtype.
        # Until serve() installs its own handler.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            node.spawn(drain)
            serve("p", function, store, stage=stage, stages=2, **_SETTINGS)
        except KeyboardInterrupt:
            pass

    return run, 1


async def _call_wrongly(node, client):
    """Sends bad requests. Each must fail without affecting the other callers' requests."""
    for what, payload, kind, pattern in itertools.cycle(
        [
            ("a request of an unknown dtype", torch.zeros(343).short(), StageError, "int16"),
            ("a request that is no payload", {1}, TypeError, "set"),
            ("a request on which a stage raises", "no number", StageError, "no number"),
            ("a result that is no payload", "return a set", StageError, "set"),
        ]
    ):
        with refused(node, what, kind, pattern):
            await client.call(payload, timeout=HANG_TIMEOUT / 2)
        await asyncio.sleep(0.1)


def _client(store):
    async def call(node, client, loop):
        for number in itertools.count(os.getpid() * 1000 + loop, _CALLERS):
            began, large = time.monotonic(), number % 17 == 0 or node.under_load
            count = 2**17 if large else number % 50
            sent = torch.arange(number, number + count, device=node.device)
            if not torch.equal(await client.call(sent), sent * 4 + 1):
                raise WrongResultError(f"the answer to request {number}")
            node.succeeded(loop, began, large=large)
            await asyncio.sleep(0 if node.under_load else 0.04)

    async def main(node):
        async with Client("p", store, timeout=10 * HANG_TIMEOUT, **_SETTINGS) as client:
            wrong = [_call_wrongly(node, client)] if node.makes_bad_requests else []
            calls = asyncio.gather(*(call(node, client, loop) for loop in range(_CALLERS)), *wrong)
            while not (calls.done() or node.over):
                await asyncio.wait([calls], timeout=0.05)
            if not calls.cancel():
                calls.result()
            await asyncio.gather(calls, return_exceptions=True)

    def run(node):
        observe_connections(node)
        asyncio.run(main(node))

    return run, _CALLERS


def _listed(store, key=_REGISTRY_KEY):
    return json.loads(store.get(key))["members"] if store.check([key]) else []


def _wrong_stages(node, store):
    # If the store restarted empty, wait until the other members have registered again.
    until(lambda: len(_listed(mw.connect_store(store))) >= 5)
    with refused(node, "another number of stages", ValueError, "stages=2"):
        serve("p", torch.zeros_like, store, **_SETTINGS)


def _wrong_secret(node, store):
    """A worker cannot tell which side has the wrong secret, so it only warns."""

    def stop_at_the_warning(record):
        if "secret" in record.getMessage() and not warnings:
            warnings.append(record)
            os.kill(os.getpid(), signal.SIGTERM)
        return True

    warnings = []
    logging.getLogger("multiworld.serving").addFilter(stop_at_the_warning)
    serve("p", torch.zeros_like, store, stages=2, secret="wrong", **_SETTINGS)
    node.history.write("refused", what="a wrong secret")


MISTAKES = _wrong_stages, _wrong_secret


def leased_keys(store):
    """Keys that may remain: a member whose death nobody saw stays registered for a minute.

    So do the worlds that connected it to its peers.
    """
    records = _REGISTRY_KEY, "multiworld/weights/w"
    ids = [each[0] for record in records for each in _listed(store, record)]
    return {key for key in store.list_keys() for each in ids if key in records or each in key}


def programs(store):
    return [*(_replica(store, stage) for stage in (0, 0, 1, 1)), _client(store)]
