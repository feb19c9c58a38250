"""Helpers for tests with CUDA tensors. All work on real GPUs and on the virtual GPU."""

import concurrent.futures
import datetime
import importlib.util
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

from harness import thread_names

VIRTUAL = "VIRTUAL_GPU" in os.environ
LONG = datetime.timedelta(seconds=30)
MODES = ["blocking", "nonblocking"]
COUNT = 1 << 20
# For torch.cuda._sleep: some tens of milliseconds, in which the host runs ahead.
CYCLES = 100_000_000


def require(package):
    """Like `importorskip`, but without the import, which could initialise CUDA here."""
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"could not import {package!r}")


def device_of(rank, size):
    """With enough GPUs, a rank's index differs from the rank, to catch code that assumes so."""
    count = torch.cuda.device_count()
    return torch.device("cuda", (rank + 1) % count if count >= size else count - 1)


def contexts():
    """The indices of the devices on which this process has a CUDA context."""
    return {i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)}


def nccl_threads():
    """The names of the NCCL engine's threads in this process."""
    return [name for name in thread_names() if name.startswith("mw-nccl")]


def is_tearing_down():
    return "mw-nccl-abort" in nccl_threads()


def reduce_async(world, tensor):
    return dist.all_reduce(tensor, group=world.group, async_op=True)


def warm(world, device):
    """Makes NCCL connect all_reduce, and ranks 0 and 1 both ways, so later calls do not block.

    NCCL connects each algorithm at its first use, and the size of a tensor chooses the algorithm.
    """
    for count in (1, COUNT):
        dist.all_reduce(torch.zeros(count, device=device), group=world.group)
    tensor, peer = torch.zeros(1, device=device), 1 - world.rank
    for source in (0, 1) if world.rank < 2 else ():
        if world.rank == source:
            dist.send(tensor, group=world.group, group_dst=peer)
        else:
            dist.recv(tensor, group=world.group, group_src=peer)
    world.synchronize()
    dist.barrier(world.group)


def eventually(condition, seconds):
    """Whether `condition()` becomes true in time. Unlike `until`, a timeout is no failure."""
    deadline = time.monotonic() + seconds
    while not (answer := condition()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return bool(answer)


def in_background(device, action):
    """Runs `action()` on a daemon thread, and returns a future."""
    future = concurrent.futures.Future()

    def run():
        try:
            torch.cuda.set_device(device)
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def choose_mode(mode):
    """Chooses one of `MODES` for the communicators that this process makes from now on."""
    os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] = str(int(mode == "nonblocking"))


def assert_no_misuse():
    if VIRTUAL:
        import virtual_gpu

        complaints = virtual_gpu.take_complaints()
        assert not complaints, complaints


def set_knob(name, value):
    """Sets a knob of the virtual GPU, to force a rare timing. Does nothing on a real GPU."""
    if VIRTUAL:
        import virtual_gpu

        virtual_gpu.set(name, value)
