"""This process's virtual GPU, for commands under tests/virtual_gpu/run.

docs/virtual-gpu.md lists the knobs and counters.
"""

import contextlib
import ctypes
import os

_runtime = ctypes.CDLL("libcudart.so.13", os.RTLD_NOLOAD)
_runtime.virtualGpuGet.restype = _runtime.virtualGpuSet.restype = ctypes.c_bool
_runtime.virtualGpuNetName.restype = _runtime.virtualGpuTakeComplaints.restype = ctypes.c_char_p
_runtime.virtualGpuStall.restype = ctypes.c_void_p


def get(name):
    """The value of a knob or counter."""
    if name == "net_name":
        return _runtime.virtualGpuNetName().decode()
    value = ctypes.c_long()
    if not _runtime.virtualGpuGet(name.encode(), ctypes.byref(value)):
        raise KeyError(f"the virtual GPU has no knob or counter named {name!r}")
    return value.value


def set(name, value):
    """Sets a knob or counter."""
    if not _runtime.virtualGpuSet(name.encode(), ctypes.c_long(value)):
        raise KeyError(f"the virtual GPU has no knob or counter named {name!r}")


def take_complaints():
    """Returns a list of this process's reports of misuse, which then no longer fail the run."""
    return _runtime.virtualGpuTakeComplaints().decode().splitlines()


def contexts():
    """A sorted list of the devices on which this process has a context."""
    mask = get("contexts")
    return [device for device in range(mask.bit_length()) if mask >> device & 1]


@contextlib.contextmanager
def stalled(stream=None):
    """Keeps a torch stream busy until the block ends. The default is the current stream."""
    import torch

    if stream is None:
        stream = torch.cuda.current_stream()
    stall = _runtime.virtualGpuStall(ctypes.c_void_p(stream.cuda_stream), stream.device_index)
    try:
        yield
    finally:
        _runtime.virtualGpuResume(ctypes.c_void_p(stall))
