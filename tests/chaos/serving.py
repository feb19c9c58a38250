"""Streams, sessions and batches in two stages, one of whose replicas has two ranks.

Every stream must have each item once. A session must see exactly its own history, or be lost.
"""

import contextlib
import functools
import itertools
import os
import signal
import threading
import time
import weakref

import torch

import multiworld as mw
from multiworld.serving import BlockingClient, SessionLostError, serve, session_state

from chaos.node import OPTIONS, WrongResultError
from chaos.pipeline import observe_connections
from harness import HANG_TIMEOUT

_SETTINGS = OPTIONS | {"tries": 1000}  # Only injected faults kill replicas, so always retry.
_ITEMS = 12  # More than a generator may run ahead, so that it is held back.
_TURNS = 3
_MAX_SESSIONS = 8  # The client has one at a time, but a loss may not be known yet.


class _History(list):
    __hash__ = object.__hash__


def _function(node, world=None):
    """A stage that adds one, and in a session the sum of all the tensors that it was sent."""
    histories = weakref.WeakSet()

    def add_one(tensor):
        if world is None:
            return tensor + 1
        world.all_reduce(result := tensor * world.rank + world.rank)
        return result

    def answer(index, kind, is_last, tensor):
        if kind != "plain stream":
            history = session_state(index).setdefault("history", _History())
            histories.add(history)
            assert len(histories) <= _MAX_SESSIONS, "abandoned sessions are not freed"
            history.append(tensor)
            tensor = sum(history)
        if not is_last:
            return kind, True, add_one(tensor)
        return add_one(tensor) if kind == "call" else (add_one(tensor + n) for n in range(_ITEMS))

    def function(batch):
        node.shared.full_size_at[0] = time.monotonic()
        node.shared.busy = True
        return [answer(index, *request) for index, request in enumerate(batch)]

    return function


def _worker(serve_once):
    """Serves again whenever its replica has ended for another rank's sake."""

    def run(node):
        def drain():
            node.wait()
            while not has_ended.wait(0.02):  # The signal is ignored between two calls of `serve`.
                os.kill(os.getpid(), signal.SIGTERM)

        has_ended = threading.Event()
        observe_connections(node)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        node.spawn(drain)
        while not node.over:
            serve_once(node)
        has_ended.set()
        node.wait()

    return run, 1


def _serve(store, stage, node, world=None):
    options = {"stage": stage, "stages": 2, "max_batch": 3, "max_wait": 0.002, "world": world}
    serve("p", _function(node, world), store, **options, **_SETTINGS)


def _serve_as_rank(store, rank, node):
    options = OPTIONS | {"join_timeout": 1}  # The other rank may have finished.
    # Given the pipeline's address, rank 0 would take the port of a store that has been killed.
    own_store = f"file://{node.history.folder}/ranks.store"
    node.history.write("serves as a rank")
    with (
        contextlib.suppress(mw.JoinError, mw.BrokenWorldError),
        node.observe(mw.create_world("ranks", rank, 2, own_store, **options)) as world,
    ):
        _serve(store, 1, node, world)


def _check(found, expected, what):
    if len(found) != len(expected) or not all(map(torch.equal, found, expected)):
        raise WrongResultError(what)


def _read_a_stream(client, sent):
    items = list(client.stream(("plain stream", False, sent)))
    _check(items, [sent + 2 + n for n in range(_ITEMS)], "the items of a stream")


def _converse(client, sent):
    with client.session() as session:
        answers = [session.call(("call", False, sent)) for _ in range(_TURNS - 1)]
        answers += itertools.islice(session.stream(("stream", False, sent)), 2)
    # The first stage sends on `turn * sent + 1`, and the second adds those up.
    sums = [sent * (turn * (turn + 1) // 2) + turn + 1 for turn in range(1, _TURNS + 1)]
    _check(answers, [*sums, sums[-1] + 1], "the answers in a session")


def _client(store):
    jobs = _read_a_stream, _read_a_stream, _converse

    def work(node, client, loop):
        for number in itertools.count(os.getpid()):
            began, large = time.monotonic(), number % 17 == 0 or node.under_load
            sent = torch.arange(number, number + (2**17 if large else 5), device=node.device)
            try:
                jobs[loop](client, sent)
                node.succeeded(loop, began, large=large)
            except SessionLostError as error:
                assert jobs[loop] is _converse
                node.history.write("session lost", text=str(error))
            except RuntimeError:
                if not node.over:  # Otherwise the client has been closed.
                    raise
                return
            time.sleep(0 if node.under_load else 0.15)

    def run(node):
        observe_connections(node)
        with BlockingClient("p", store, timeout=10 * HANG_TIMEOUT, **_SETTINGS) as client:
            for loop in range(len(jobs)):
                node.spawn(work, node, client, loop)
            node.wait()

    return run, len(jobs)


def programs(store):
    single = [functools.partial(_serve, store, stage) for stage in (0, 0, 1)]
    ranks = [functools.partial(_serve_as_rank, store, rank) for rank in range(2)]
    return [*map(_worker, single + ranks), _client(store)]
