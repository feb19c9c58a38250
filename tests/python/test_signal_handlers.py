"""Public calls from a Python signal handler, which runs in the middle of any other call."""

import contextlib
import itertools
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

PACKAGE = str(Path(mw.__file__).parent)


@contextlib.contextmanager
def signal_at_line(number, handler):
    """Raises a real signal at the `number`th line that the package runs. Yields whether it did."""
    lines, raised = itertools.count(), []
    signal.signal(signal.SIGUSR1, lambda *_: handler())

    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            raised.append(True)
            signal.raise_signal(signal.SIGUSR1)
        return trace if frame.f_code.co_filename.startswith(PACKAGE) and not raised else None

    sys.settrace(trace)
    try:
        yield raised
    finally:
        sys.settrace(None)


def use(world):
    dist.all_reduce(torch.ones(1), group=world.group)
    dist.barrier(world.mesh("cpu").get_group())
    with world.as_default():
        mw.worlds()


def regroup(world):
    world.abort()
    world.regroup()


CALLS = {"use": use, "regroup": regroup, "destroy": mw.World.destroy}


@pytest.mark.parametrize("interrupted", CALLS)
@pytest.mark.parametrize("handler", CALLS)
def test_any_call_at_any_line_of_another(cluster, interrupted, handler):
    def attempt(call, world):
        """A call may find the world broken, regrouping or destroyed, and must then say so."""
        try:
            CALLS[call](world)
        except (mw.BrokenWorldError, mw.RegroupError):
            pass
        except (ValueError, RuntimeError):
            assert world._core.destroyed

    def main():
        for line in itertools.count():
            world = mw.create_world("test", 0, 1, dist.HashStore())
            with signal_at_line(line, lambda world=world: attempt(handler, world)) as raised:
                attempt(interrupted, world)
            if not world._core.destroyed:
                world.regroup()
                use(world)
            world.destroy()
            assert mw.worlds() == []
            assert not dist.distributed_c10d._world.pg_map
            assert not dist.is_initialized()
            if not raised:
                return line
        return None

    assert cluster.start(main).result(hang_timeout=180) > 5  # It makes a world for every line.
