"""The interpreter exits cleanly while daemon threads or callbacks are inside the library."""

import pytest

from harness import run_script

PRELUDE = """
import itertools, threading, time, torch, torch.distributed as dist, multiworld as mw

class SlowExit:
    "Releases the GIL in the middle of finalization, so that the other threads ask for it then."
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

slow, names = SlowExit(), itertools.count()

def new_world():
    return mw.create_world(f"w{next(names)}", 0, 1, dist.HashStore())

def completed_later(world, callback):
    work = world.group.recv([torch.ones(1)], 0, 0)
    work.get_future().then(callback)
    world.group.send([torch.ones(1)], 0, 0)

def forever(step):
    started = threading.Event()
    def loop(world):
        while True:
            step(world)
            started.set()
    threading.Thread(target=loop, args=(new_world(),), daemon=True).start()
    started.wait()
"""

DAEMONS = """
forever(lambda world: (world.abort(), world.regroup()))
forever(lambda world: new_world().destroy())
forever(lambda world: dist.all_reduce(torch.ones(1), group=world.group))
forever(lambda world: (world.synchronize(), world.stats()))
forever(lambda world: completed_later(world, lambda future: future.value()))
"""

CALLBACKS = """
def compute(_):
    while True:
        torch.ones(100, 100) @ torch.ones(100, 100)

def chain(_, world=new_world()):
    completed_later(world, chain)

completed_later(new_world(), compute)
completed_later(new_world(), lambda _: time.sleep(2.1))
chain(None)
new_world().group.recv([torch.ones(1)], 0, 0).get_future().then(print)
"""

PYTHON_STORES = """
class Store(dist.Store):
    inner, delay, called = dist.HashStore(), 0, threading.Event()
    def compare_set(self, *arguments):
        self.called.set()
        time.sleep(self.delay)
        return self.inner.compare_set(*arguments)

idle, busy = Store(), Store()
mw.create_world("left at exit", 0, 1, dist.PrefixStore("job", idle))
busy.delay, busy.called = 0.1, threading.Event()
threading.Thread(target=mw.create_world, args=("joining", 0, 2, busy), daemon=True).start()
busy.called.wait()
"""

FORKED_CHILD = """
import multiprocessing

class Store(dist.Store):
    inner = dist.HashStore()
    def compare_set(self, *arguments):
        return self.inner.compare_set(*arguments)

def main():
    store, called = Store(), threading.Event()
    with mw.create_world("child", 0, 1, store) as world:
        completed_later(world, lambda _: called.set())
        assert called.wait(30)

new_world()
child = multiprocessing.get_context("fork").Process(target=main)
child.start()
child.join()
assert child.exitcode == 0
"""


@pytest.mark.parametrize(
    "program", [DAEMONS, CALLBACKS, PYTHON_STORES], ids=["daemons", "callbacks", "Python stores"]
)
def test_the_exit_status_is_zero(program):
    process = run_script(PRELUDE + program)
    assert (process.returncode, process.stderr) == (0, "")


def test_a_forked_child_does_not_run_its_parents_exit_hook():
    """From Python 3.13, multiprocessing frees the inherited `atexit` handlers in a new child."""
    process = run_script(PRELUDE + FORKED_CHILD)
    assert process.returncode == 0, process.stderr
