"""Two trainers of one name, one of them sharded, and three subscribers that check every version.

A trainer starts again at version 1 in each life, with other weights. So subscribers keep meeting
lower and repeated version numbers, and any mix of two releases shows.
"""

import contextlib
import itertools
import os
import time

import torch
from torch.distributed.tensor import DTensor, Shard

import multiworld as mw
from multiworld.weights import Publisher, Subscriber

from chaos.mistakes import refused
from chaos.node import OPTIONS, WrongResultError
from chaos.pipeline import observe_connections

_ROWS, _COLUMNS = 256, 1024  # 1 MiB.


def _matrix(author, version, device):
    """Each version changes 2% of the elements, so that deltas pay."""
    places = torch.arange(_ROWS * _COLUMNS, dtype=torch.int32, device=device)
    places[version % 100 :: 100] += version
    return places.add_(author).view(_ROWS, _COLUMNS)


def _publish(node, publisher, author, version, shard=lambda whole: whole):
    began = time.monotonic()
    matrix = shard(_matrix(author, version, node.device))
    origin = torch.tensor([author, version, int(began * 1e6)])
    publisher.publish({"matrix": matrix, "origin": origin, "tied": matrix}, version)
    node.shared.busy = True
    return began


def _lone_trainer(store):
    def run(node):
        observe_connections(node)
        with Publisher("w", store, **OPTIONS) as publisher:
            for version in itertools.takewhile(lambda _: not node.over, itertools.count(1)):
                if node.makes_bad_requests and version % 5 == 0:
                    with refused(
                        node, "a state dict with a set of tensors", TypeError, "give each"
                    ):
                        publisher.publish({"x": {torch.ones(1)}}, version)
                node.succeeded(0, _publish(node, publisher, os.getpid(), version), large=True)
                time.sleep(0.01 if node.under_load else 0.4)

    return run, 1


def _sharded_trainer(store):
    def train(node, world, publisher):
        author = int(world.members[0], 16) % 2**20 + world.epoch

        def shard(whole):
            own = whole.chunk(world.size, dim=1)[world.rank].contiguous()
            return DTensor.from_local(own, world.mesh(node.device.type), [Shard(1)])

        for version in itertools.count(1):
            world.all_reduce(flags := torch.tensor([node.over, world.waiting, node.under_load]))
            if flags[:2].any():
                return
            try:
                began = _publish(node, publisher, author, version, shard)
            except (ValueError, RuntimeError):
                if world in mw.worlds():
                    raise
                return  # A command has destroyed the world, whose mesh torch then refuses.
            node.succeeded(0, began, full_size=world.size == 2, large=True)
            time.sleep(0.005 if flags[2] else 0.12)

    def run(node):
        observe_connections(node)
        # This workload's store is killed, and a world of two needs a store to regroup.
        own_store = f"file://{node.history.folder}/trainer.store"
        with Publisher("w", store, deltas=True, **OPTIONS) as publisher:
            while not node.over:
                with node.membership(world := node.join("trainer", own_store, 2)):
                    while not node.over:
                        with contextlib.suppress(mw.BrokenWorldError):
                            train(node, world, publisher)
                        if not node.over:
                            world.regroup()
                            node.record_view(world)

    return run, 1


def _check(node, version, state):
    author, stated, published_at = state["origin"].tolist()
    if stated != version or not torch.equal(state["matrix"], _matrix(author, version, node.device)):
        raise WrongResultError(f"version {version} of trainer {author} is not whole")
    if state["tied"] is not state["matrix"]:
        raise WrongResultError(f"version {version} of trainer {author} has lost its tie")
    return published_at / 1e6


def _subscriber(store):
    def run(node):
        observe_connections(node)
        previous = None
        with Subscriber("w", store, **OPTIONS) as subscriber:
            while not node.over:
                time.sleep(0.02)
                try:
                    current = subscriber.latest(timeout=0.1)
                except TimeoutError:
                    continue
                node.shared.busy = subscriber._fetcher._download is not None
                if previous is None or not torch.equal(current[1]["origin"], previous[1]["origin"]):
                    node.succeeded(0, _check(node, *current), large=True)
                    if previous is not None:  # Later versions must have left it alone.
                        _check(node, *previous)
                    previous = current

    return run, 1


def _wrong_secret(node, store):
    """It cannot tell which side has the wrong secret, so its timeout names that cause."""
    with Subscriber("w", store, secret="wrong", **OPTIONS) as subscriber:
        while "secret" not in subscriber._fetcher.last_error:
            time.sleep(0.01)
        with refused(node, "a wrong secret", TimeoutError, "no publisher is connected"):
            subscriber.latest(timeout=0)


MISTAKES = (_wrong_secret,)


def programs(store):
    subscribers = (_subscriber(store) for _ in range(3))
    return [*subscribers, _sharded_trainer(store), _sharded_trainer(store), _lone_trainer(store)]
