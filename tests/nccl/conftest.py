"""Runs the NCCL engine on CPU tensors, against the imitation of CUDA and NCCL in double/."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import pytest

import multiworld as mw
from multiworld._extension import C

from harness import ROOT, free_address, results


@pytest.fixture(scope="session")
def double():
    """The imitation's library, which is built once for each state of its sources."""
    sources = sorted(Path(__file__).with_name("double").iterdir())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    library = ROOT / "build" / "double" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        scratch = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-Wall", "-Wextra", "-fPIC", "-shared", "-pthread"]
        units = [path for path in sources if path.suffix == ".cc"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, *units, "-o", scratch], check=True)
        scratch.replace(library)
    return library


class Gpu:
    """The imitation in one process. `gpu[name]` is one of its knobs or counts."""

    def __init__(self, library, device):
        os.environ["MULTIWORLD_NCCL_LIBRARY"] = str(library)
        self._library = ctypes.CDLL(library)
        self._library.imitationGet.restype = ctypes.c_long
        self._library.imitationComplaints.restype = ctypes.c_char_p
        C.load_cuda(str(library))
        C.imitate_gpu(True)
        self.set_device(device)

    def set_device(self, device):
        """For this thread. Its CPU tensors count as lying there."""
        self.device = device
        assert self._library.cudaSetDevice(device) == 0

    def __getitem__(self, name):
        return self._library.imitationGet(name.encode())

    def __setitem__(self, name, value):
        self._library.imitationSet(name.encode(), ctypes.c_long(value))

    @staticmethod
    def threads():
        """The names of the NCCL engine's threads."""
        names = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                names.append((task / "comm").read_text().strip())
        return [name for name in names if name.startswith("mw-nccl")]

    def check(self):
        assert self._library.imitationComplaints().decode() == ""
        assert self["contexts"] in (0, 1 << self.device), "a context on a device nobody chose"


class Gpus:
    """Starts processes with an imitation GPU each. None is device 0, or that of its rank."""

    def __init__(self, cluster, library):
        self._cluster = cluster
        self._library = library

    def start_ranks(self, function, size):
        """Runs `function(rank, gpu)`."""

        def main(rank):
            gpu = Gpu(self._library, rank + 1)
            result = function(rank, gpu)
            gpu.check()
            return result

        return self._cluster.start_ranks(main, size)

    def start_world(self, function, size, **options):
        """Runs `function(world, gpu)`."""
        address = free_address()

        def main(rank, gpu):
            return function(mw.create_world("test", rank, size, address, **options), gpu)

        return self.start_ranks(main, size)

    def run_ranks(self, function, size):
        return results(self.start_ranks(function, size))

    def run_world(self, function, size, **options):
        return results(self.start_world(function, size, **options))


@pytest.fixture
def gpus(cluster, double):
    return Gpus(cluster, double)
