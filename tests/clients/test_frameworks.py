"""Stock frameworks with nothing changed but the backend's name, and what a regroup does to them."""

import contextlib
import re
import warnings

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.training import Replicas

from clients.frameworks import SAMPLES, as_under_torchrun, job_named, train_one_epoch
from clients.isolated_ray import output_under_ray
from harness import ROOT, Flags, broken_by, die, free_port, results

CPU, SIZE = torch.device("cpu"), 3


def with_deepspeed(*values):
    return pytest.param("deepspeed", *values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "zero_stage"),
    [
        *((name, None) for name in ("trainer", "accelerate", "lightning", "fabric")),
        *(with_deepspeed(stage) for stage in (1, 2, 3)),
    ],
)
def test_the_numbers_are_those_of_gloo(cluster, tmp_path, name, zero_stage):
    job, options = job_named(name), {"stage": zero_stage} if zero_stage else {}

    def run(backend, port):
        def main(rank):
            return train_one_epoch(job, backend, port, rank, SIZE, CPU, tmp_path, **options)

        return cluster.run_ranks(main, SIZE, hang_timeout=180)

    ours, gloos = run("multiworld", free_port()), run("gloo", free_port())
    torch.testing.assert_close(ours, gloos, atol=1e-6, rtol=0)
    assert sorted(number for each in ours for number in each["samples"]) == list(range(SAMPLES))


@pytest.mark.slow
def test_the_numbers_of_ray_train_are_those_of_gloo(tmp_path):
    output = output_under_ray(tmp_path, ROOT / "tests/clients/ray_train.py", "cpu")
    assert "the weights are those of Gloo" in output


def test_the_lines_in_the_manual_are_those_that_are_tested():
    table = (ROOT / "docs/frameworks.md").read_text().split("| The line |")[1].split("\n\n")[0]
    lines = re.findall(r"\| `(.*?)`", table)
    programs = [ROOT / "tests/clients" / name for name in ("frameworks.py", "ray_train.py")]
    source = "".join(path.read_text() for path in programs)
    source = re.sub(r"(?<=[(=])backend(?=\))", '"multiworld"', source)
    assert len(lines) == 5
    assert [line for line in lines if line not in source] == []


def test_trainer_and_accelerate_refuse_the_name_as_an_argument_on_cpus(cluster, tmp_path):
    """Once they take it, the manual can offer that simpler line."""
    trainer = job_named("trainer")

    def main():
        from accelerate import Accelerator, InitProcessGroupKwargs

        as_under_torchrun(free_port(), 0, 1, CPU)
        with pytest.raises(ValueError, match="backend multiworld is not available"):
            Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="multiworld")])
        with pytest.raises(ValueError, match="backend multiworld is not available"):
            trainer("multiworld", CPU, tmp_path, ddp_backend="multiworld")

    cluster.start(main).result()


def after_a_death(cluster, job, folder, action):
    """Trains an epoch on three ranks and kills the last. The others run `action(model, train)`."""
    port, trained = free_port(), Flags(SIZE)

    def main(rank):
        as_under_torchrun(port, rank, SIZE, CPU)
        model, train = job("multiworld", CPU, folder)
        train()
        trained.barrier(rank)
        if rank == 2:
            die()
        assert broken_by(dist.barrier).ranks == (2,)
        model.trained_on.clear()
        return action(model, train)

    return results(cluster.start_ranks(main, SIZE)[:2], hang_timeout=180)


@pytest.mark.parametrize(
    ("name", "title", "failure"),
    [
        ("lightning", "Lightning", None),
        ("fabric", "Fabric", None),
        ("accelerate", "accelerate", ValueError),  # In `gather`.
        ("trainer", "Trainer", ValueError),
        with_deepspeed("DeepSpeed", mw.BrokenWorldError),  # Its own groups have not regrouped.
    ],
)
def test_a_regroup_warns_that_the_framework_remembers_its_size(
    cluster, tmp_path, name, title, failure
):
    def go_on(model, train):
        message = f"to 2 ranks, but {title} still divides the data among the 3 ranks"
        with pytest.warns(RuntimeWarning, match=message):
            mw.world_of().regroup()
        with pytest.raises(failure) if failure else contextlib.nullcontext():
            train()
        return model.trained_on

    first, second = after_a_death(cluster, job_named(name), tmp_path, go_on)
    if name in ("lightning", "fabric", "accelerate"):  # The others raise in their first step.
        assert len({*first, *second}) == SAMPLES * 2 // 3


def test_as_an_error_the_warning_leaves_the_regroup_complete(cluster, tmp_path):
    def go_on(model, train):
        warnings.filterwarnings("error", "multiworld has regrouped")
        with pytest.raises(RuntimeWarning):
            mw.world_of().regroup()
        mw.world_of().regroup()  # This one changes nothing, so it does not warn.
        dist.all_reduce(count := torch.ones(1))
        return count.item(), dist.get_world_size()

    assert after_a_death(cluster, job_named("fabric"), tmp_path, go_on) == [(2, 2)] * 2


@pytest.mark.parametrize("case", ["only imported", "another world", "Replicas"])
def test_a_regroup_that_harms_no_framework_does_not_warn(cluster, case):
    job_named("accelerate")
    port, store, ready = free_port(), cluster.start_store(), Flags(SIZE)

    def main(rank):
        from accelerate import Accelerator

        as_under_torchrun(port, rank, SIZE, CPU)
        dist.init_process_group("multiworld")
        kept = [] if case == "only imported" else [Accelerator(cpu=True)]
        world = (
            mw.create_world("w", rank, SIZE, store) if case == "another world" else mw.world_of()
        )
        kept += [Replicas(world)] if case == "Replicas" else []
        ready.barrier(rank)
        if rank == 2:
            die()
        broken_by(dist.barrier, world.group)
        warnings.simplefilter("error", RuntimeWarning)
        world.regroup()
        return world.size

    assert results(cluster.start_ranks(main, SIZE)[:2]) == [2, 2]
