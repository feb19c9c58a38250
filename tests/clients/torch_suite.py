"""Runs the distributed tests that torch's wheel ships, and prints each one's outcome as JSON.

    python tests/clients/torch_suite.py [--cuda] [BACKEND [REGEX]]

It picks the tests that torch would run for Gloo, and those of all_to_all that it runs for MPI. With
--cuda it picks those for NCCL, which need a GPU for each rank.
Importing the suite changes torch's global settings, so this needs an interpreter of its own.
"""

import argparse
import functools
import gc
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

# The suite asks at import whether there is a GPU. That must not start CUDA, since ranks are forked.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
import torch._dynamo  # Importing it here saves time in every forked rank.
import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

import multiworld._core.drop_in  # noqa: F401

SUITE = "torch.testing._internal.distributed.distributed_test"
SKIPS = {skip.exit_code: name for name, skip in common_distributed.TEST_SKIPS.items()}
PARALLEL_TESTS = 4  # The suite's own barrier sleeps for most of a test's time.
HANG_TIMEOUT = 120

# These tests check nothing unless the suite believes that it runs on Gloo. They use only the
# default group, so they still exercise the backend that this script gives that group.
NEEDS_GLOO_NAME = "test_accumulate_gradients_no_sync"

fork = multiprocessing.get_context("fork")


def load(gate, size):
    """The suite's decorators read these settings at import, and mark what they would skip."""
    os.environ.update(BACKEND=gate, WORLD_SIZE=str(size), INIT_METHOD="file://")
    sys.modules.pop(SUITE, None)
    return importlib.import_module(SUITE)


def choose(pattern, cuda):
    """The module and the world size for each test whose name matches."""
    for_cpus = [("gloo", 3, ""), ("gloo", 4, ""), ("mpi", 3, "all_to_all")]
    for_gpus = [("nccl", 2, ""), ("nccl", 4, "")]
    chosen = {}
    for gate, size, needle in for_gpus if cuda else for_cpus:
        module = load(gate, size)
        for name, test in vars(module.DistributedTest._DistTestBase).items():
            wanted = name.startswith("test_") and needle in name and re.search(pattern, name)
            if wanted and not getattr(test, "__unittest_skip__", False):
                chosen.setdefault(name, (module, size))
    return chosen


def replace_nccl_by(backend):
    """Redirects the suite's NCCL groups: it uses CUDA tensors only if the backend is "nccl"."""

    def redirect(function):
        @functools.wraps(function)
        def call(*args, **options):
            if options.get("backend") == "nccl":
                options["backend"] = backend
            return function(*args, **options)

        return call

    dist.new_group = redirect(dist.new_group)
    dist.init_process_group = redirect(dist.init_process_group)


def destroy_groups_together(case):
    """For a test that expects rank 0 to time out in a group which the others destroy at once.

    Otherwise the error about their departure would race with the timeout.
    """
    destroy = dist.destroy_process_group

    def wait_and_destroy(*arguments):
        case._barrier(timeout=HANG_TIMEOUT)
        destroy(*arguments)

    dist.destroy_process_group = wait_and_destroy


def take_complaints():
    """Returns and clears the misuse that the virtual GPU has seen in this process."""
    if "VIRTUAL_GPU" not in os.environ:
        return []
    return importlib.import_module("virtual_gpu").take_complaints()


def run_rank(backend, module, name, rank, size, folder):
    torch.set_num_threads(1)  # Otherwise autograd's threads race to rebuild the pool after a fork.
    reported = "nccl" if module.BACKEND == "nccl" else backend
    os.environ.update(BACKEND=reported, WORLD_SIZE=str(size), TEMP_DIR=str(folder))
    sys.modules[SUITE], module.INIT_METHOD = module, f"file://{folder}/second_store"
    if reported == "nccl":
        replace_nccl_by(backend)
    elif not name.startswith(NEEDS_GLOO_NAME):
        module.BACKEND = backend
    case = type("Case", (module.TestDistBackend, module.DistributedTest._DistTestBase), {})(name)
    case.rank, case.file_name = rank, str(folder / "store")
    if name == "test_barrier_timeout_arg":
        destroy_groups_together(case)
    try:
        seconds = module.CUSTOM_PG_TIMEOUT.get(name, module.default_pg_timeout)
        timeout = timedelta(seconds=seconds)
        dist.init_process_group(backend, case.init_method, timeout, size, rank)
        if backend != "nccl":  # NCCL's barrier would bind a device before the test chooses one.
            dist.barrier()
        common_utils.set_rng_seed()
        getattr(case, name)()
        # After the barrier, another rank's failure can get this one killed. A complaint that it had
        # not taken by then would fail the whole run, even in a test that misuses CUDA on purpose.
        complaints = take_complaints()
        case._barrier(timeout=HANG_TIMEOUT)
        dist.destroy_process_group()
        complaints += take_complaints()
        assert not complaints, complaints
    except unittest.SkipTest:
        sys.exit(common_distributed.TEST_SKIPS["generic"].exit_code)
    except Exception:
        (folder / f"error-{rank}").write_text(traceback.format_exc())
        sys.exit(1)


def outcome_of(backend, module, name, size):
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        for needed in "barrier", "test_dir", "init_dir":
            (folder / needed).mkdir()
        ranks = [
            fork.Process(target=run_rank, args=(backend, module, name, rank, size, folder))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        running = {process.sentinel: process for process in ranks}
        while running and (ended := multiprocessing.connection.wait(running, HANG_TIMEOUT)):
            process = running.pop(ended[0])
            process.join()
            if process.exitcode != 0:
                break
        for process in ranks:
            process.kill()
            process.join()
        codes = {process.exitcode for process in ranks}
        if codes == {0}:
            return "passed"
        if skips := codes & SKIPS.keys():  # The first rank to skip may make the others fail.
            return f"skipped: {SKIPS[skips.pop()]}"
        reports = [file.read_text() for file in sorted(folder.glob("error-*"))]
        return "\n".join([f"failed with exit codes {codes}", *reports])


def supervise(backend, module, name, size, pipe):
    outcome = outcome_of(backend, module, name, size)
    if outcome == "skipped: small_worldsize":
        outcome = outcome_of(backend, module, name, 8)
    pipe.send(outcome)


def main(backend, pattern, cuda):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    for library in "GLOO", "NCCL", "MULTIWORLD":
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    for feature in common_distributed.DistTestCases.backend_feature.values():
        if "gloo" in feature:
            feature.add(backend)
    waiting, running, outcomes = list(choose(pattern, cuda).items()), {}, {}
    gc.freeze()  # Otherwise each forked rank would copy every page that a collection visits.
    while waiting or running:
        while waiting and len(running) < PARALLEL_TESTS:
            name, (module, size) = waiting.pop()
            ours, theirs = fork.Pipe(duplex=False)
            fork.Process(target=supervise, args=(backend, module, name, size, theirs)).start()
            theirs.close()
            running[ours] = name
        for pipe in multiprocessing.connection.wait(running):
            outcomes[running.pop(pipe)] = pipe.recv()
    print(json.dumps(outcomes, sort_keys=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", default="multiworld")
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--cuda", action="store_true")
    main(**vars(parser.parse_args()))
