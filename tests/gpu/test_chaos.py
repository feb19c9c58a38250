"""A short chaos run with CUDA tensors, and planted bugs that its GPU checks must find."""

import ctypes

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from chaos import driver

pytestmark = pytest.mark.slow


@pytest.mark.timeout(300)
def test_sixty_faults(gpu_count, cluster, tmp_path):
    outcome = cluster.start(lambda: driver.run(tmp_path, 0, faults=60, device="cuda")).result(280)
    assert not outcome.findings, f"{outcome.findings[:5]}; the history is in {tmp_path}"
    assert all(counts["results checked"] for counts in outcome.counts.values())
    assert sum(counts["breaks seen"] for counts in outcome.counts.values())


def test_mirrored_shards(gpu_count, cluster, tmp_path):
    options = {"faults": 8, "workloads": ["mirrors"], "device": "cuda"}
    outcome = cluster.start(lambda: driver.run(tmp_path, 0, **options)).result(200)
    assert not outcome.findings, f"{outcome.findings[:5]}; the history is in {tmp_path}"
    assert outcome.counts["mirrors"]["results checked"]


def read_too_early():
    import virtual_gpu

    tensor = torch.zeros(1, device="cuda")
    with virtual_gpu.stalled():
        tensor.add_(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor.clone()
    # Clear the report, so that only the chaos driver sees it and pytest's run does not fail.
    virtual_gpu.take_complaints()


def leak_a_stream():
    ctypes.CDLL("libcudart.so.13").cudaStreamCreateWithFlags(ctypes.byref(ctypes.c_void_p()), 1)


def leak_a_communicator():
    mw.create_world(f"leak{len(mw.worlds())}", 0, 1, dist.HashStore(), device="cuda")


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("plant", "kind", "text"),
    [
        (read_too_early, "misuse", "read before its stream has waited"),
        (leak_a_stream, "leak", "streams"),
        (leak_a_communicator, "leak", "communicators"),
    ],
)
def test_a_planted_bug_is_found(gpu_count, cluster, tmp_path, plant, kind, text):
    def run():
        join = mw.join_world
        mw.join_world = lambda *arguments, **options: (plant(), join(*arguments, **options))[1]
        return driver.run(tmp_path, 0, faults=0, workloads=["training"], device="cuda")

    findings = cluster.start(run).result().findings
    assert any(text in description for what, description in findings if what == kind), findings
