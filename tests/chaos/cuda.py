"""What a run with `--device cuda` adds: a GPU for each process, and the virtual GPU's checks."""

import os

import torch
import torch.distributed as dist

import multiworld as mw

from gpu.support import VIRTUAL, contexts, device_of, nccl_threads
from harness import thread_names, until

_MAX_PROCESSES = 6  # Per workload.
_PERMANENT_THREADS = {"mw-nccl-poll", "mw-nccl-watch"}
_REPORT_PREFIX = "virtual GPU, process "


def start(slot):
    """Initialises CUDA and NCCL, so that one-time setup is no leak, and returns the device."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", CUDA_DEVICE_MAX_CONNECTIONS="32")
    # NCCL lets two ranks share a GPU only if they appear to be on different hosts.
    if torch.cuda.device_count() < _MAX_PROCESSES:
        os.environ.update(NCCL_HOSTID=f"chaos-{slot}", NCCL_NET="Socket", NCCL_MAX_CTAS="2")
    enter(device := device_of(slot, _MAX_PROCESSES))
    tensor = torch.ones(1, device=device, requires_grad=True)
    (tensor * 2).sum().backward()
    with mw.create_world("first on a GPU", 0, 1, dist.HashStore()) as world:
        dist.all_reduce(tensor.detach(), group=world.group)
        world.synchronize()
    until(lambda: set(nccl_threads()) <= _PERMANENT_THREADS)
    return device


def enter(device):
    """Gives the calling thread its own stream, so that another world cannot block it."""
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())


def usage():
    counts = {"bytes of CUDA tensors": torch.cuda.memory_allocated()}
    if VIRTUAL:
        import virtual_gpu

        counts |= {name: virtual_gpu.get(name) for name in ("communicators", "streams")}
    return counts | {"CUDA contexts": len(contexts()), "threads": len(_threads())}


def _threads():
    """Thread names, except the virtual GPU's: it starts one per stream, at first use."""
    return [name for name in thread_names() if name != "virtual-gpu"]


class Reports:
    """Reads the virtual GPU's misuse reports from the nodes' stderr, which survives a kill."""

    def __init__(self, path):
        self._path, self._offset = path, 0

    def new(self):
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            complete_lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._offset += len(complete_lines)
        lines = complete_lines.decode(errors="replace").splitlines()
        return [line for line in lines if _REPORT_PREFIX in line]
