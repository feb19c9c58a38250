"""What a process still holds once it has left all its worlds."""

import contextlib
import ctypes
import gc

import torch

import multiworld as mw

from chaos import cuda
from harness import resources, until

_HEAP_ALLOWANCE = 8 << 20  # For what torch and Python set up at their first use.


def holdings():
    on_gpu = cuda.holdings() if torch.cuda.is_initialized() else {}
    return resources() | {"bytes": _heap()} | on_gpu


def beyond(before):
    """What it holds more of than `before`, after a moment for background threads to let go."""
    allowed = before | {"bytes": before["bytes"] + _HEAP_ALLOWANCE}

    def excess():
        return {kind: now - before[kind] for kind, now in holdings().items() if now > allowed[kind]}

    mw.worlds()  # The registry keeps destroyed worlds until it is next used.
    gc.collect()
    with contextlib.suppress(AssertionError):
        until(lambda: not excess(), patience=5)
    return excess()


def _heap():
    """The bytes that malloc has handed out. Resident memory would grow with every page shared."""

    class Info(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    fields = mallinfo().fields
    return fields[4] + fields[7]  # Mapped by themselves, and in the arenas.
