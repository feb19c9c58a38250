"""Ranks with CUDA tensors, on real GPUs or under tests/virtual_gpu/run.

The ranks are forked, so this process must never initialise CUDA. Each rank gets its own GPU if
there are enough. Otherwise they share one and pose as different hosts, so that NCCL connects them
by sockets.
"""

import contextlib
import os

import pytest
import torch

import multiworld as mw

from gpu import stacks
from gpu.runner import results as results_file
from gpu.support import VIRTUAL, assert_no_misuse, contexts, device_of
from harness import HANG_TIMEOUT, Cluster, free_address, results

SHARING = {
    "NCCL_NET": "Socket",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}

_findings = []


class Gpus:
    def __init__(self, cluster):
        assert not torch.cuda.is_initialized(), "an earlier test started CUDA: run tests/gpu alone"
        self._cluster = cluster
        stacks.enable()

    def start_ranks(self, function, size, sockets=False, check=True, set_device=True):
        """Runs `function(rank, device)`.

        Args:
            sockets: Makes NCCL use sockets on any machine.
            check: On the virtual GPU, a rank then fails if it has misused CUDA or NCCL, or has a
                context on another device.
            set_device: Makes `device` the current one, which starts CUDA.
        """
        shared = torch.cuda.device_count() < size
        over_nccl = os.environ.get("MULTIWORLD_TRANSPORT") != "host"
        if shared and over_nccl and "GPU_TESTS_CANNOT_SHARE" in os.environ:
            pytest.skip("NCCL ranks cannot share a GPU here")

        def main(rank):
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
            os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32")
            if shared or sockets:
                os.environ.update(SHARING, NCCL_HOSTID=f"multiworld-test-{rank}")
            device = device_of(rank, size)
            if set_device:
                torch.cuda.set_device(device)
            result = function(rank, device)
            if VIRTUAL and check:
                assert_no_misuse()
                assert contexts() <= {device.index}, f"{device} is in use, not {contexts()}"
            return result

        return self._cluster.start_ranks(main, size)

    def start_world(self, function, size, check=True, **options):
        """Runs `function(world, device)`. The options are those of `create_world`."""
        address = free_address()

        def main(rank, device):
            return function(mw.create_world("test", rank, size, address, **options), device)

        return self.start_ranks(main, size, check=check)

    def results(self, members, hang_timeout=HANG_TIMEOUT):
        return results(members, hang_timeout)

    def run_ranks(self, function, size, hang_timeout=HANG_TIMEOUT, **options):
        return results(self.start_ranks(function, size, **options), hang_timeout)

    def run_world(self, function, size, hang_timeout=HANG_TIMEOUT, **options):
        return results(self.start_world(function, size, **options), hang_timeout)


def pytest_runtest_setup(item):
    if item.get_closest_marker("virtual") and not VIRTUAL:
        pytest.skip("it needs the virtual GPU: see tests/virtual_gpu/run")
    if item.get_closest_marker("hardware") and VIRTUAL:
        pytest.skip("only real NCCL can answer this")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    with _stacks_on_failure():
        return (yield)


@contextlib.contextmanager
def _stacks_on_failure():
    try:
        yield
    except (Exception, pytest.fail.Exception):
        stacks.dump()
        raise


@pytest.fixture(scope="session")
def gpu_count():
    """Skips the test where there is no GPU."""
    if (count := torch.cuda.device_count()) == 0:
        pytest.skip("torch sees no GPU")
    return count


@pytest.fixture
def gpus(gpu_count, cluster):
    return Gpus(cluster)


@pytest.fixture(scope="session")
def run_apart(gpu_count):
    """Like `Gpus.run_ranks`, but usable in fixtures that several tests share."""

    def run(*args, **options):
        with contextlib.closing(Cluster()) as processes, _stacks_on_failure():
            return Gpus(processes).run_ranks(*args, **options)

    return run


@pytest.fixture
def finding(request):
    """Records an observation of real NCCL, where either behaviour is acceptable."""

    def record(text):
        _findings.append(f"{request.node.name}: {text}")
        if folder := request.config.getoption("results", None):
            results_file.append(folder, "finding", _findings[-1])

    return record


def pytest_terminal_summary(terminalreporter):
    if _findings and not VIRTUAL:
        terminalreporter.section("findings on this GPU")
        for line in _findings:
            terminalreporter.line(line)
