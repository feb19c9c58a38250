"""Real NCCL ranks in forked processes. This one never starts CUDA, or they could not.

With a GPU for each rank, each has its own. Otherwise they share the first, and each poses as a host
of its own, which makes NCCL connect them by sockets.
"""

import os
import time

import pytest
import torch

import multiworld as mw

from harness import Cluster, free_address, results

# A test that hangs uses up its patience, and the whole run still ends in time.
PATIENCE = 60.0
BUDGET = 330.0
LEAST_PATIENCE = 15.0

SHARING = {
    "NCCL_NET": "Socket",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}

_findings = []


class Gpus:
    def __init__(self, cluster, deadline):
        self._cluster = cluster
        self._deadline = deadline

    def start_ranks(self, function, size, sockets=False):
        """Runs `function(rank, device)`. With `sockets`, NCCL uses them on any machine."""
        shared = torch.cuda.device_count() < size

        def main(rank):
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
            os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32")
            if shared or sockets:
                os.environ.update(SHARING, NCCL_HOSTID=f"multiworld-test-{rank}")
            torch.cuda.set_device(device := torch.device("cuda", 0 if shared else rank))
            return function(rank, device)

        return self._cluster.start_ranks(main, size)

    def start_world(self, function, size, **options):
        """Runs `function(world, device)`."""
        address = free_address()

        def main(rank, device):
            return function(mw.create_world("test", rank, size, address, **options), device)

        return self.start_ranks(main, size)

    def results(self, members, patience=PATIENCE):
        left = self._deadline - time.monotonic()
        return results(members, max(LEAST_PATIENCE, min(patience, left)))

    def run_ranks(self, function, size, patience=PATIENCE, **options):
        return self.results(self.start_ranks(function, size, **options), patience)

    def run_world(self, function, size, **options):
        return self.results(self.start_world(function, size, **options))


@pytest.fixture(scope="session")
def deadline():
    if torch.cuda.device_count() == 0:
        pytest.skip("torch sees no GPU")
    return time.monotonic() + BUDGET


@pytest.fixture
def gpus(deadline, cluster):
    return Gpus(cluster, deadline)


@pytest.fixture(scope="session")
def run_apart(deadline):
    """`Gpus.run_ranks`, for fixtures that serve several tests."""

    def run(*args, **options):
        processes = Cluster()
        try:
            return Gpus(processes, deadline).run_ranks(*args, **options)
        finally:
            processes.close()

    return run


@pytest.fixture
def finding(request):
    """Notes what NCCL was seen to do, where either answer is acceptable."""
    return lambda text: _findings.append(f"{request.node.name}: {text}")


def pytest_terminal_summary(terminalreporter):
    if _findings:
        terminalreporter.section("findings on this GPU")
        for line in _findings:
            terminalreporter.line(line)
