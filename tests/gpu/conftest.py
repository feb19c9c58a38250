"""Ranks with CUDA tensors, on real GPUs or under tests/virtual_gpu/run.

The ranks are forked, so this process must never start CUDA. With a GPU for each rank, each has its
own. Otherwise they share one, and each poses as a host of its own, so NCCL connects them by sockets.
"""

import os
import time

import pytest
import torch

import multiworld as mw

from gpu.support import VIRTUAL, contexts, device_of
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

    def start_ranks(self, function, size, sockets=False, check=True):
        """Runs `function(rank, device)`, with `device` as the current one.

        With `sockets`, NCCL uses them on any machine. On the virtual GPU a rank fails if it has
        misused CUDA or NCCL, or has a context on another device, unless `check` is false.
        """
        shared = torch.cuda.device_count() < size

        def main(rank):
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
            os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32")
            if shared or sockets:
                os.environ.update(SHARING, NCCL_HOSTID=f"multiworld-test-{rank}")
            torch.cuda.set_device(device := device_of(rank, size))
            result = function(rank, device)
            if VIRTUAL and check:
                import virtual_gpu

                complaints = virtual_gpu.take_complaints()
                assert not complaints, complaints
                assert contexts() <= {device.index}, f"{device} is in use, not {contexts()}"
            return result

        return self._cluster.start_ranks(main, size)

    def start_world(self, function, size, check=True, **options):
        """Runs `function(world, device)`. The options are those of `create_world`."""
        address = free_address()

        def main(rank, device):
            return function(mw.create_world("test", rank, size, address, **options), device)

        return self.start_ranks(main, size, check=check)

    def results(self, members, patience=PATIENCE):
        left = self._deadline - time.monotonic()
        return results(members, max(LEAST_PATIENCE, min(patience, left)))

    def run_ranks(self, function, size, patience=PATIENCE, **options):
        return self.results(self.start_ranks(function, size, **options), patience)

    def run_world(self, function, size, patience=PATIENCE, **options):
        return self.results(self.start_world(function, size, **options), patience)


def pytest_runtest_setup(item):
    if item.get_closest_marker("virtual") and not VIRTUAL:
        pytest.skip("it needs the virtual GPU: see tests/virtual_gpu/run")
    if item.get_closest_marker("hardware") and VIRTUAL:
        pytest.skip("only real NCCL can answer this")


@pytest.fixture(scope="session")
def deadline():
    if torch.cuda.device_count() == 0:
        pytest.skip("torch sees no GPU")
    return float("inf") if VIRTUAL else time.monotonic() + BUDGET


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
