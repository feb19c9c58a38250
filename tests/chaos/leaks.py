"""Finds resources that a process still holds after it has left all its worlds."""

import contextlib
import ctypes
import gc
import os

import torch
import torch.distributed as dist

import multiworld as mw

from chaos import cuda
from harness import resources, thread_names, until

_HEAP_ALLOWANCE = 8 << 20  # For what torch and Python set up at their first use.


def usage():
    on_gpu = cuda.usage() if torch.cuda.is_initialized() else {}
    counts = resources() | {"bytes": _heap()} | on_gpu
    # Torch's CUDA build starts these in its first backward after DTensor has run, for good.
    counts["threads"] -= sum(name.startswith("pt_autograd") for name in thread_names())
    return counts


def beyond(before):
    """Returns the usage above `before`, after giving background threads time to clean up."""
    allowed = before | {"bytes": before["bytes"] + _HEAP_ALLOWANCE}

    def excess():
        return {kind: now - before[kind] for kind, now in usage().items() if now > allowed[kind]}

    _free_garbage()  # First, because the message buffers that it frees become spare ones.
    _displace_spare_buffers()
    _free_garbage()
    with contextlib.suppress(AssertionError):
        until(lambda: not excess(), 5)
        return {}  # A second look could count what a background thread holds for a moment.
    return excess()


def open_files():
    """Says what each descriptor refers to, so that a rare leak can be traced."""
    targets = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            targets.append(os.readlink(f"/proc/self/fd/{name}"))
    return targets


def _free_garbage():
    mw.worlds()  # The registry keeps destroyed worlds until it is next used.
    gc.collect()


def _displace_spare_buffers():
    """A process keeps 16 buffers of messages that came early. This leaves it the smallest ones."""
    with mw.create_world("last", 0, 1, dist.HashStore()) as world:
        tensor = torch.zeros(64 << 10, dtype=torch.uint8, device="cpu")
        for start in world.group.send, world.group.recv:
            for _ in range(32):
                start([tensor], 0, 0).wait()


def _heap():
    """Bytes allocated by malloc. RSS would not do: it grows with each shared page touched."""

    class Info(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    fields = mallinfo().fields
    return fields[4] + fields[7]  # hblkhd (mmapped blocks) and uordblks (arenas).
