"""A process under test: runs a workload's program, takes the driver's commands, logs events."""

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
import weakref

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._extension import C

from chaos import cuda, leaks
from harness import HANG_TIMEOUT, end_with_parent
from networks.hosts import pretend_host

HEARTBEAT_TIMEOUT = 0.5

# The driver's timeout is shorter than the join timeout, so the latter cannot hide a hang.
OPTIONS = {"heartbeat_timeout": HEARTBEAT_TIMEOUT, "join_timeout": 10 * HANG_TIMEOUT}

_MAX_LOOPS = 4


class WrongResultError(Exception):
    pass


class NoClearError(Exception):
    """A deliberate mistake raised no error, or an error that does not name its cause."""


class SharedState(ctypes.Structure):
    """Memory that a node shares with the driver. The arrays have one entry per work loop."""

    _fields_ = (
        # When each loop last began work that succeeded with all members present.
        ("full_size_at", ctypes.c_double * _MAX_LOOPS),
        ("checked", ctypes.c_int64 * _MAX_LOOPS),
        ("large", ctypes.c_int64 * _MAX_LOOPS),
        ("interrupted", ctypes.c_int64 * _MAX_LOOPS),
        ("busy_until", ctypes.c_double),  # Set before a fault, so that it hits a large transfer.
        ("busy", ctypes.c_bool),
        ("over", ctypes.c_bool),
    )


class Node:
    """Runs `program(node)` on the main thread of a new process. The driver keeps its own copy.

    With a `gpu_slot`, the node's index in its workload, the tensors are on a GPU. With a `host`,
    the process pretends to run on the host of that number.
    """

    def __init__(
        self, program, loops, history, log, gpu_slot=None, makes_bad_requests=False, host=None
    ):
        self._host = host
        self.device, self._gpu_slot = torch.device("cpu"), gpu_slot
        self.loops, self.history = loops, history
        self.makes_bad_requests = makes_bad_requests
        self.shared = SharedState.from_buffer(mmap.mmap(-1, ctypes.sizeof(SharedState)))
        self._worlds = {}  # Maps to (store, full size) if the world was joined by name.
        self.command_lock = threading.Lock()
        self.told_to_destroy = weakref.WeakSet()  # The worlds that a command has destroyed.
        self._threads = []
        self._ended = threading.Event()
        self._exiting = False
        commands, self._commands = os.pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self._main, args=(program, commands, log))
        self.process.start()
        self.pid = self.process.pid
        os.close(commands)

    # Called in the driver's process.

    def command(self, verb, choice=0):
        with contextlib.suppress(BrokenPipeError):
            os.write(self._commands, f"{verb:7}".encode() + bytes([choice]))

    def signal(self, number):
        if self.process.exitcode is None:
            os.kill(self.pid, number)

    def has_recovered_since(self, moment):
        return all(at > moment for at in self.shared.full_size_at[: self.loops])

    def close(self):
        self.process.kill()
        self.process.join()
        self.process.close()
        os.close(self._commands)

    # Called by the workload's program.

    @property
    def over(self):
        return self.shared.over

    @property
    def under_load(self):
        """Whether to send large data without pause. Otherwise the load is kept light."""
        return time.monotonic() < self.shared.busy_until

    @property
    def uses_cuda(self):
        return self._gpu_slot is not None

    def succeeded(self, loop, began, *, full_size=True, large=False):
        self.shared.checked[loop] += 1
        self.shared.large[loop] += large
        if full_size:
            self.shared.full_size_at[loop] = began

    def spawn(self, function, *arguments):
        def run():
            with self._recording_errors():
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
        """Records the world's breaks in the history, and makes the world a target for faults."""
        self.record_view(world)
        me = _member(world)

        def on_broken(error):
            self.record_view(world)
            fields = {"cause": error.cause, "ranks": error.ranks, "text": str(error)}
            self.history.write("break", member=me, epoch=error.epoch, **fields)

        world.on_broken(on_broken)
        with self.command_lock:
            live = {each: joined_at for each, joined_at in self._worlds.items() if _is_live(each)}
            self._worlds = live | {world: joined}
        return world

    def record_view(self, world):
        while True:  # Retry if another thread regroups between the reads.
            epoch, members, rank = world.epoch, world.members, world.rank
            if epoch == world.epoch:
                break
        fields = {"world": world.name, "epoch": epoch, "members": members}
        self.history.write("view", member=members[rank], **fields)

    @contextlib.contextmanager
    def membership(self, world):
        """Records, and suppresses, an error that ends this membership. The checker examines it."""
        try:
            yield
        except (mw.BrokenWorldError, mw.RegroupError) as error:
            if isinstance(error, mw.BrokenWorldError) or "this member has left it" in str(error):
                kind = "dropped"
            else:
                kind = "evicted" if isinstance(error, mw.EvictedError) else "no regroup"
            self.history.write(kind, member=_member(world), text=str(error))
        finally:
            world.destroy()

    # The process's main function and command loop.

    def _main(self, program, commands, log):
        os.dup2(log, 2)
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR1, 2)
        end_with_parent()
        logging.getLogger("multiworld").addHandler(_HistoryHandler(self.history))
        logging.getLogger("asyncio").addHandler(_HistoryHandler(self.history))
        threading.excepthook = sys.unraisablehook = self._on_unhandled_error
        with self._recording_errors():
            if self._host is not None:
                pretend_host(self._host)
            # Starts the library's threads before the baseline for leaks is taken.
            mw.create_world("first", 0, 1, dist.HashStore()).destroy()
            if self.uses_cuda:
                self.device = cuda.start(self._gpu_slot)
            threading.Thread(target=self._run_commands, args=(commands,), daemon=True).start()
            before = leaks.usage()
            program(self)
            if not self._exiting:
                self._check_for_leaks(before)

    def _on_unhandled_error(self, report):
        """Records an exception that ended one of the library's threads or callbacks."""
        text = "".join(traceback.format_exception(report.exc_value))
        self.history.write("finding", what="crash", text=text)

    @contextlib.contextmanager
    def _recording_errors(self):
        try:
            yield
        except WrongResultError as error:
            self.history.write("finding", what="wrong result", text=str(error))
        except NoClearError as error:
            self.history.write("finding", what="no clear error", text=str(error))
        except Exception:
            self.history.write("finding", what="crash", text=traceback.format_exc())

    def _run_commands(self, commands):
        with self._recording_errors():
            while True:
                if not select.select([commands], [], [], 2)[0]:
                    self._leave_lost_names()
                    continue
                command = os.read(commands, 8)
                verb, choice = command[:7].decode().strip(), command[7]
                live = [world for world in self._worlds if _is_live(world)]
                if verb in ("exit", "finish"):
                    self._exiting = verb == "exit"
                    self._ended.set()
                    return
                if live:
                    world = live[choice % len(live)]
                    self.history.write(verb, member=_member(world), epoch=world.epoch)
                    if verb == "destroy":
                        self.told_to_destroy.add(world)
                    with self.command_lock:
                        world.abort("injected fault") if verb == "abort" else world.destroy()
                self.history.write("command done")
                world = live = None

    def _leave_lost_names(self):
        """Leaves worlds whose name was taken over while all members were frozen.

        The library does not notify such a world.
        """
        for world, joined in self._worlds.items():
            if joined and _is_live(world) and world.size < joined[1] and not world.waiting:
                with contextlib.suppress(ConnectionError, dist.DistError):
                    store = mw.connect_store(joined[0])
                    record = C.describe_record(store.get(C.RECORD_PREFIX + world.name))
                    if record and record["state"] == "forming":
                        self.history.write("evicted", member=_member(world), text="name lost")
                        world.destroy()

    def _check_for_leaks(self, before):
        for thread in self._threads:
            thread.join()
        self._worlds = {}
        if leaked := leaks.beyond(before):
            held = f", among {leaks.open_files()}" if "descriptors" in leaked else ""
            self.history.write("finding", what="leak", text=f"leaked resources: {leaked}{held}")


class _HistoryHandler(logging.Handler):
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
