"""The client for code without an event loop."""

import concurrent.futures
import itertools
import os
import signal
import threading
import time

import pytest
import torch

from multiworld.serving import (
    BlockingClient,
    DeadlineError,
    ServingError,
    SessionLostError,
    StageError,
    session_state,
)

from harness import HANG_TIMEOUT, Flags, run_script


def run(pipeline, main):
    def with_client():
        with BlockingClient("p", pipeline.store, timeout=HANG_TIMEOUT / 2) as client:
            return main(client)

    return pipeline.cluster.start(with_client).result()


def function(request):
    kind, value = request
    if kind == "add":
        session_state()["total"] = session_state().get("total", 0) + value
        return session_state()["total"]
    return iter(range(value)) if kind == "stream" else value * 2


def test_threads_share_a_client_for_calls_streams_and_sessions(stored):
    stored.add(0, function)

    def work(client, number):
        assert client.call(("double", torch.tensor(number))).item() == 2 * number
        assert list(client.stream(("stream", 3 * number))) == list(range(3 * number))
        with client.session() as session:
            assert list(session.stream(("stream", 2))) == [0, 1]
            with pytest.raises(StageError, match="TypeError"):
                session.call(("add", None))
            return [session.call(("add", number)) for _ in range(3)]

    def main(client):
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            return list(threads.map(work, itertools.repeat(client), range(8)))

    assert run(stored, main) == [[n, 2 * n, 3 * n] for n in range(8)]


def test_a_stream_survives_a_death_and_a_session_does_not(stored):
    doomed, spare = stored.add(0, function), stored.add(0, function, held=True)

    def main(client):
        with client.session() as session:
            session.call(("add", 1))
            stream = client.stream(("stream", 40))
            first = next(stream)
            stored.signal(doomed, signal.SIGKILL)
            with pytest.raises(SessionLostError):
                session.call(("add", 1))
        with pytest.raises(DeadlineError, match="stage 0 has no replica"):
            client.call(None, timeout=0.01)
        spare.release()
        return [first, *stream]

    assert run(stored, main) == list(range(40))


def test_closing_a_stream_closes_its_generator(stored):
    closed = Flags()

    def generate(_):
        try:
            yield from itertools.count()
        finally:
            closed.set()

    def main(client):
        next(stream := client.stream(None))
        stream.close()
        closed.wait()

    stored.add(0, generate)
    run(stored, main)


def test_ctrl_c_ends_a_call_and_closing_ends_those_of_other_threads(stored):
    interrupted, running = Flags(), Flags()

    def stage(request):
        if request == "block":
            running.set()
            time.sleep(600)
        elif request is not None:
            os.kill(request, signal.SIGINT)
            interrupted.wait()

    def main():
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            with BlockingClient("p", stored.store) as client:
                with pytest.raises(KeyboardInterrupt):
                    client.call(os.getpid())
                interrupted.set()
                assert client.call(None) is None
                blocked = threads.submit(client.call, "block")
                running.wait()
            with pytest.raises(ServingError, match="closed during the call"):
                blocked.result()
        with pytest.raises(RuntimeError, match="inside its `with` block"):
            client.call(None)
        return [thread.name for thread in threading.enumerate() if thread.name == "mw-client"]

    stored.add(0, stage)
    assert stored.cluster.start(main).result() == []


def test_misuse_is_named(stored):
    def main(client):
        with pytest.raises(TypeError, match="store must be"), BlockingClient("p", 5):
            pytest.fail("it opened")
        with pytest.raises(RuntimeError, match="open already"), client:
            pytest.fail("it opened twice")
        with pytest.raises(TypeError, match="cannot hold a set"):
            client.stream({1})
        with pytest.raises(pytest.fail.Exception, match="a forked process cannot use"):
            stored.cluster.start(client.call, None).result()

    run(stored, main)


EXIT_WHILE_OPEN = """
import sys
from multiworld.serving import BlockingClient

client = BlockingClient("p", sys.argv[1]).__enter__()
session = client.session().__enter__()
stream = session.stream(("stream", 100))
print(next(stream))
"""


def test_python_exits_cleanly_with_a_client_a_session_and_a_stream_open(stored):
    stored.add(0, function)
    ended = run_script(EXIT_WHILE_OPEN, stored.store)
    assert (ended.returncode, ended.stdout) == (0, "0\n"), ended.stderr
    assert "Traceback" not in ended.stderr
