"""The virtual GPU's own tests. Each runs in forked processes, so this one never starts CUDA."""

import ctypes
import importlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from harness import free_address, results


@pytest.fixture(scope="session")
def gpu():
    """The module `virtual_gpu`."""
    if "VIRTUAL_GPU" not in os.environ:
        pytest.skip("it needs the virtual GPU: see tests/virtual_gpu/run")
    # Optimizers and FSDP need these, which are loaded here once and not in every process.
    for module in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"):
        importlib.import_module(module)
    import virtual_gpu

    return virtual_gpu


@pytest.fixture
def run(gpu, cluster):
    """Runs `function()` in a process, and returns the misuse that was reported there."""

    def run(function):
        def main():
            torch.cuda.set_device(1)
            function()
            return gpu.take_complaints()

        return cluster.start(main).result()

    return run


@pytest.fixture
def run_nccl(gpu, cluster):
    """Like `run`, for `function(rank)` on ranks of torch's own backend="nccl"."""

    def run(function, size=2, eager=False):
        address = free_address()

        def main(rank):
            gpu.set("own_devices", 1 << rank + 1)
            torch.cuda.set_device(device := torch.device("cuda", rank + 1))
            options = {"rank": rank, "world_size": size, "device_id": device if eager else None}
            dist.init_process_group("nccl", f"tcp://{address}", **options)
            function(rank)
            dist.destroy_process_group()
            return gpu.take_complaints()

        return [line for lines in results(cluster.start_ranks(main, size)) for line in lines]

    return run


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


class Config(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
        ("unset", ctypes.c_int * 3),
        ("net_name", ctypes.c_char_p),
    )


class Nccl:
    """NCCL's C interface, for the calls that no backend would make."""

    def __init__(self):
        self.library = ctypes.CDLL("libnccl.so.2")

    def unique_id(self):
        made = UniqueId()
        assert self.library.ncclGetUniqueId(ctypes.byref(made)) == 0
        return made

    def init(self, size=1, rank=0, unique_id=None, blocking=True, expected=0):
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21700, blocking, (-(2**31),) * 3)
        communicator = ctypes.c_void_p()
        result = self.library.ncclCommInitRankConfig(
            ctypes.byref(communicator),
            size,
            unique_id or self.unique_id(),
            rank,
            ctypes.byref(config),
        )
        assert result == expected
        return communicator

    def state(self, communicator):
        state = ctypes.c_int()
        assert self.library.ncclCommGetAsyncError(communicator, ctypes.byref(state)) == 0
        return state.value

    def all_reduce(self, communicator, tensor, output=None, op=0, stream=None):
        """Of floats."""
        output = tensor if output is None else output
        pointers = [ctypes.c_void_p(each.data_ptr()) for each in (tensor, output)]
        handle = ctypes.c_void_p((stream or torch.cuda.current_stream()).cuda_stream)
        count = ctypes.c_size_t(tensor.numel())
        return self.library.ncclAllReduce(*pointers, count, 7, op, communicator, handle)

    @staticmethod
    def in_thread(function):
        """Returns a future."""
        return ThreadPoolExecutor(1).submit(function)


@pytest.fixture
def nccl(gpu):
    return Nccl()
