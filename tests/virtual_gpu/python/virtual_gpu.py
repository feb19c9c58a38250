"""This process's virtual GPU, for commands under tests/virtual_gpu/run.

The variable VIRTUAL_GPU holds the number of GPUs. VIRTUAL_GPU_KNOBS=trace=1,lag_us=200 sets knobs
in every process, and `set` in the calling one.

Knobs:
    trace: Prints each launch with the memory that it touches and the work that it follows.
    lag_us: Delays each kernel and copy.
    own_devices: A bit mask of the devices on which a context is no misuse.
    free_locks, synchronize_locks: Whether a free (default 1) or cudaDeviceSynchronize (default 0)
        holds a lock while it waits, which blocks other threads' CUDA calls and NCCL's launches.
    context_locked: Holds that lock while any NCCL kernel is unfinished.
    cuda_failed: Waits and queries return an error.
    version: NCCL's version. Before 22907, an average or scaled sum on one rank can skip the last
        elements, as in NCCL.
    hold_init, fail_init: Making a communicator blocks, or fails.
    hold_enqueue: A launch blocks until its communicator's kernels have ended.
    launch_delay_us: Delays each of NCCL's launches.
    call_delay_us: Keeps the caller that long inside each call that enqueues an operation.
    hold_kernels: NCCL's kernels do not start until an abort.
    feed_garbage: NCCL's kernels send garbage, and do not end until an abort.
    die_slowly, ignore_abort: An abort does not end a kernel, or a call that is connecting.
    refuse_calls: NCCL refuses every operation.
    network_error: The communicator with this number, counted from 1, reports a network error.
    report_order: Reports collectives that two ranks launch in different orders. Independent worlds
        do that on purpose, so it is off by default.

Counters:
    streams, high_priority_streams, events, communicators: Those that exist, torch's included.
    torch_kernels: Torch's kernels that have been launched.
    kernels, most_kernels, kernels_ended: NCCL's kernels that are unfinished, the most at once on
        one communicator, and those that have ended.
    groups, communicators_made, aborts_begun, order_inversions: All so far.
    device_waits: The threads that are now in a device-wide wait.
    blocked_calls: The calls so far that the lock or hold_enqueue has blocked.
    blocking, min_ctas, max_ctas, cga_cluster_size, net_name: The last communicator's settings.
    calls.NAME: Calls of an NCCL operation, or of CUDA's waits, event calls, copies and allocations,
        as in calls.cudaStreamWaitEvent.

Races are found by vector clocks and the bytes that each launch touches, but only in the first 32
contiguous pieces of a tensor, and not for the host's own use of pinned memory. Every stream always
runs, and a graph replays its branches one after another. Which calls hold a lock is an assumption
that errs on the side of blocking. A function or kernel that is not emulated fails with its name.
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
