import gc
import os
import signal

import pytest
import torch

# Loaded once here, not in every forked rank.
import multiworld._core.drop_in
import multiworld._create  # noqa: F401

from harness import Cluster

# OpenMP's threads do not survive a fork.
torch.set_num_threads(1)

# Torch renews its thread pool after a fork, at the first use and without a lock. Left to autograd's
# threads, of which a CUDA build starts eight once DTensor has run, that can abort the process.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

# A shell's background jobs inherit SIGINT ignored, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

for variable in [name for name in os.environ if name.startswith("MULTIWORLD_")]:
    del os.environ[variable]

# Without these, worlds that meet through a file would use the address of the host's name.
os.environ["MULTIWORLD_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def pytest_collection_finish():
    # Or a collection in a forked rank would visit, and so copy, every page of torch's modules.
    gc.collect()
    gc.freeze()


@pytest.fixture
def cluster():
    processes = Cluster()
    yield processes
    processes.close()


@pytest.fixture(params=["auto", "tcp"])
def transport(request):
    return request.param
