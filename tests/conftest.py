import os

import pytest
import torch

import multiworld._create  # noqa: F401  (Loaded once here, not in every forked rank.)

from harness import Cluster

# OpenMP's threads do not survive a fork.
torch.set_num_threads(1)

for variable in [name for name in os.environ if name.startswith("MULTIWORLD_")]:
    del os.environ[variable]

# Without these, worlds that meet through a file would use the address of the host's name.
os.environ["MULTIWORLD_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture
def cluster():
    processes = Cluster()
    yield processes
    processes.close()


@pytest.fixture(params=["auto", "tcp"])
def transport(request):
    return request.param
