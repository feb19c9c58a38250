"""With "env://", a rank or size of None comes from the launcher's variables."""

import asyncio
import os

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import free_port

TORCH = "RANK", "WORLD_SIZE"
OPEN_MPI = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"
SLURM = "SLURM_PROCID", "SLURM_NTASKS"


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in *TORCH, *OPEN_MPI, *SLURM, "SLURM_STEP_NUM_TASKS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))


@pytest.mark.parametrize("variables", [TORCH, OPEN_MPI, SLURM], ids=["torch", "Open MPI", "Slurm"])
def test_a_world_forms(cluster, variables):
    def main(rank):
        os.environ |= dict(zip(variables, (str(rank), "2"), strict=True))
        arguments = "w", None, None, "env://"
        with (
            asyncio.run(mw.create_world_async(*arguments)) if rank else mw.create_world(*arguments)
        ) as world:
            dist.all_reduce(total := torch.tensor([10**rank]), group=world.group)
            return world.rank, world.size, total.item()

    assert cluster.run_ranks(main, 2) == [(0, 2, 11), (1, 2, 11)]


def outcome(cluster, variables, rank=None, size=None, store="env://"):
    def main():
        os.environ |= dict(each.split("=") for each in variables.split())
        try:
            world = mw.create_world("w", rank, size, store, transport="fake")
        except (TypeError, ValueError) as error:
            return f"{type(error).__name__}: {error}"
        return world.rank, world.size

    return cluster.start(main).result()


IN_SLURM = "SLURM_PROCID=1 SLURM_NTASKS=8"
IN_MPIRUN = f"{IN_SLURM} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (f"{IN_SLURM} SLURM_STEP_NUM_TASKS=3", (1, 3)),
        (f"{IN_SLURM} RANK= WORLD_SIZE=4", (1, 4)),
        (IN_MPIRUN, (2, 6)),
        (f"{IN_MPIRUN} RANK=0 WORLD_SIZE=5", (0, 5)),
        ("SLURM_PROCID=8 SLURM_NTASKS=8", "ValueError: SLURM_PROCID must be 0 to 7, not 8"),
        ("RANK=0 WORLD_SIZE=-1", "ValueError: WORLD_SIZE must be 1 to 65536, not -1"),
        (f"{IN_SLURM} RANK=one", "ValueError: RANK must be an integer, not 'one'"),
        (
            "WORLD_SIZE=2",
            "ValueError: rank=None needs one of RANK, OMPI_COMM_WORLD_RANK, SLURM_PROCID to be set",
        ),
    ],
)
def test_the_innermost_launcher_counts_and_errors_name_the_variable(cluster, variables, expected):
    assert outcome(cluster, variables) == expected


def test_an_argument_overrides_the_launcher(cluster):
    assert outcome(cluster, IN_SLURM, rank=5) == (5, 8)
    assert outcome(cluster, IN_SLURM, size=2) == (1, 2)


def test_other_stores_ignore_the_launcher(cluster):
    expected = "TypeError: rank must be an integer, not None"
    assert outcome(cluster, IN_SLURM, size=2, store="127.0.0.1:1") == expected
