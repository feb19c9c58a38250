"""A process under test. It plays a part, obeys the driver, and writes down what it sees."""

import contextlib
import ctypes
import faulthandler
import logging
import mmap
import multiprocessing
import os
import select
import signal
import sys
import threading
import time
import traceback

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._extension import C

from chaos import cuda, leaks
from harness import PATIENCE, end_with_parent

HEARTBEAT_TIMEOUT = 0.5

# The driver gives up first, so that no deadline can end a hang and hide it.
OPTIONS = {"heartbeat_timeout": HEARTBEAT_TIMEOUT, "join_timeout": 10 * PATIENCE}

_MOST_LANES = 4


class WrongResultError(Exception):
    pass


class NoClearError(Exception):
    """A mistake got no error, or one that does not name its cause."""


class Board(ctypes.Structure):
    """The memory that an actor shares with the driver. A lane is one of its streams of work."""

    _fields_ = (
        # When each lane last began work that succeeded with nobody missing.
        ("whole_at", ctypes.c_double * _MOST_LANES),
        ("checked", ctypes.c_int64 * _MOST_LANES),
        ("large", ctypes.c_int64 * _MOST_LANES),
        ("cut_short", ctypes.c_int64 * _MOST_LANES),
        ("busy_until", ctypes.c_double),  # A fault is coming, and should meet data on the move.
        ("busy", ctypes.c_bool),
        ("over", ctypes.c_bool),
    )


class Actor:
    """`part(actor)` runs on the main thread. The driver has a copy of this object too.

    With a `gpu_place`, which tells it from the others of its workload, its tensors are on a GPU.
    """

    def __init__(self, part, lanes, history, log, gpu_place=None, makes_bad_requests=False):
        self.device, self._gpu_place = torch.device("cpu"), gpu_place
        self.lanes, self.history = lanes, history
        self.makes_bad_requests = makes_bad_requests
        self.board = Board.from_buffer(mmap.mmap(-1, ctypes.sizeof(Board)))
        self._worlds = {}  # With the store and the full size, if it was joined by name.
        self.obeying = threading.Lock()
        self._threads = []
        self._ended = threading.Event()
        self._exiting = False
        orders, self._orders = os.pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self._main, args=(part, orders, log))
        self.process.start()
        self.pid = self.process.pid
        os.close(orders)

    # For the driver.

    def order(self, verb, choice=0):
        with contextlib.suppress(BrokenPipeError):
            os.write(self._orders, f"{verb:7}".encode() + bytes([choice]))

    def signal(self, number):
        if self.process.exitcode is None:
            os.kill(self.pid, number)

    def is_whole_since(self, moment):
        return all(at > moment for at in self.board.whole_at[: self.lanes])

    def close(self):
        self.process.kill()
        self.process.join()
        self.process.close()
        os.close(self._orders)

    # For the part.

    @property
    def over(self):
        return self.board.over

    @property
    def should_hurry(self):
        """Otherwise the work is light, to leave the CPU to the faults."""
        return time.monotonic() < self.board.busy_until

    @property
    def uses_cuda(self):
        return self._gpu_place is not None

    def succeeded(self, lane, began, *, whole=True, large=False):
        self.board.checked[lane] += 1
        self.board.large[lane] += large
        if whole:
            self.board.whole_at[lane] = began

    def beside(self, function, *arguments):
        def run():
            with self._reporting():
                if self.uses_cuda:
                    cuda.enter(self.device)
                function(*arguments)

        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def wait(self):
        self._ended.wait()

    def join(self, name, store, size, **options):
        world = mw.join_world(name, store, initial_size=size, **OPTIONS | options)
        return self.observe(world, (store, size))

    def observe(self, world, joined=None):
        """Has its breaks written down, and exposes it to orders."""
        self.note_view(world)
        me = _member(world)

        def on_broken(error):
            self.note_view(world)
            facts = {"cause": error.cause, "ranks": error.ranks, "text": str(error)}
            self.history.write("break", member=me, epoch=error.epoch, **facts)

        world.on_broken(on_broken)
        with self.obeying:
            live = {each: how for each, how in self._worlds.items() if _is_live(each)}
            self._worlds = live | {world: joined}
        return world

    def note_view(self, world):
        while True:  # Another thread may be regrouping it.
            epoch, members, rank = world.epoch, world.members, world.rank
            if epoch == world.epoch:
                break
        facts = {"world": world.name, "epoch": epoch, "members": members}
        self.history.write("view", member=members[rank], **facts)

    @contextlib.contextmanager
    def staying_in(self, world):
        """Ends quietly if this member has to leave. The judge decides whether it had cause."""
        try:
            yield
        except (mw.BrokenWorldError, mw.RegroupError) as error:
            if isinstance(error, mw.BrokenWorldError) or "this member has left it" in str(error):
                kind = "dropped"
            else:
                kind = "evicted" if isinstance(error, mw.EvictedError) else "stranded"
            self.history.write(kind, member=_member(world), text=str(error))
        finally:
            world.destroy()

    # Its own life.

    def _main(self, part, orders, log):
        os.dup2(log, 2)
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR1, 2)
        end_with_parent()
        logging.getLogger("multiworld").addHandler(_Scribe(self.history))
        logging.getLogger("asyncio").addHandler(_Scribe(self.history))
        threading.excepthook = sys.unraisablehook = self._on_stray_error
        with self._reporting():
            mw.create_world("first", 0, 1, dist.HashStore()).destroy()  # The threads start.
            if self.uses_cuda:
                self.device = cuda.start(self._gpu_place)
            threading.Thread(target=self._obey, args=(orders,), daemon=True).start()
            before = leaks.holdings()
            part(self)
            if not self._exiting:
                self._account_for(before)

    def _on_stray_error(self, report):
        """One that ends a thread of the library's, or a callback."""
        text = "".join(traceback.format_exception(report.exc_value))
        self.history.write("finding", what="crash", text=text)

    @contextlib.contextmanager
    def _reporting(self):
        try:
            yield
        except WrongResultError as error:
            self.history.write("finding", what="wrong result", text=str(error))
        except NoClearError as error:
            self.history.write("finding", what="no clear error", text=str(error))
        except Exception:
            self.history.write("finding", what="crash", text=traceback.format_exc())

    def _obey(self, orders):
        with self._reporting():
            while True:
                if not select.select([orders], [], [], 2)[0]:
                    self._leave_lost_names()
                    continue
                order = os.read(orders, 8)
                verb, choice = order[:7].decode().strip(), order[7]
                live = [world for world in self._worlds if _is_live(world)]
                if verb in ("exit", "finish"):
                    self._exiting = verb == "exit"
                    self._ended.set()
                    return
                if live:
                    world = live[choice % len(live)]
                    self.history.write(verb, member=_member(world), epoch=world.epoch)
                    with self.obeying:
                        world.abort("the driver said so") if verb == "abort" else world.destroy()
                self.history.write("obeyed")
                world = live = None

    def _leave_lost_names(self):
        """A world whose members were all frozen may have lost its name, and is not told."""
        for world, joined in self._worlds.items():
            if joined and _is_live(world) and world.size < joined[1] and not world.waiting:
                with contextlib.suppress(ConnectionError, dist.DistError):
                    store = mw.connect_store(joined[0])
                    record = C.describe_record(store.get(C.RECORD_PREFIX + world.name))
                    if record and record["state"] == "forming":
                        self.history.write("evicted", member=_member(world), text="name lost")
                        world.destroy()

    def _account_for(self, before):
        for thread in self._threads:
            thread.join()
        self._worlds = {}
        if leaked := leaks.beyond(before):
            self.history.write("finding", what="leak", text=f"it holds too much: {leaked}")


class _Scribe(logging.Handler):
    def __init__(self, history):
        super().__init__()
        self._history = history

    def emit(self, record):
        self._history.write("log", logger=record.name, text=self.format(record))


def _member(world):
    epoch = world._core.epoch
    return f"{epoch.members()[epoch.rank][0]:016x}"


def _is_live(world):
    return not world._core.destroyed
