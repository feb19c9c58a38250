"""Stock frameworks on GPUs, with the backend's name changed, against Gloo on CPUs."""

import pytest
import torch

from clients import frameworks
from clients.isolated_ray import output_under_ray
from gpu.support import require
from harness import ROOT, SLOW_TEST_TIMEOUT, free_port

CPU, SIZE = torch.device("cpu"), 2


def assert_like_gloo(gpus, cluster, folder, job, on_gpus=None, **options):
    def train(backend, port, rank, device, **more):
        arguments = job, backend, port, rank, SIZE, device, folder
        return frameworks.train_one_epoch(*arguments, **options, **more)

    ports = free_port(), free_port()
    ours = gpus.run_ranks(
        lambda rank, device: train("multiworld", ports[0], rank, device, **on_gpus or {}), SIZE, 180
    )
    gloos = cluster.run_ranks(lambda rank: train("gloo", ports[1], rank, CPU), SIZE, 180)
    torch.testing.assert_close(ours, gloos, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["trainer", "accelerate", "lightning", "fabric"])
def test_the_numbers_are_those_of_gloo(gpus, cluster, tmp_path, name):
    assert_like_gloo(gpus, cluster, tmp_path, frameworks.job_named(name))


def test_on_gpus_trainer_takes_the_name_as_an_argument(gpus, cluster, tmp_path):
    job = frameworks.job_named("trainer")
    assert_like_gloo(gpus, cluster, tmp_path, job, on_gpus={"ddp_backend": "multiworld"})


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_the_numbers_of_deepspeed_are_those_of_gloo(gpus, cluster, tmp_path, stage):
    require("deepspeed")
    assert_like_gloo(gpus, cluster, tmp_path, frameworks.deepspeed, stage=stage)


@pytest.mark.slow
@pytest.mark.timeout(SLOW_TEST_TIMEOUT)  # Also on a real GPU.
def test_the_numbers_of_ray_train_are_those_of_gloo(gpu_count, tmp_path):
    require("ray")
    if gpu_count < 2:
        pytest.skip("Ray gives each worker a GPU of its own")
    output = output_under_ray(tmp_path, ROOT / "tests/clients/ray_train.py", "cuda")
    assert "the weights are those of Gloo" in output
