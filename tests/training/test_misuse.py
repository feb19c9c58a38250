"""Mistakes get an error that names them."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import multiworld as mw
from multiworld.training import Replicas, Sampler

from clients.settings import forked
from harness import ROOT
from training.runs import Net, ddp_replicas, train


def solo():
    return mw.create_world("solo", 0, 1, dist.HashStore())


@forked
def test_bad_arguments_leave_the_run_unharmed():
    world = solo()
    replicas, ddp = ddp_replicas(world)
    loader = DataLoader(range(4), batch_sampler=Sampler(4, 2))
    for error, complaint, call in [
        (TypeError, "must be a multiworld.World", lambda: Replicas(world.group)),
        (TypeError, "state must be a dict", lambda: Replicas(world, Net())),
        (TypeError, "must be another", lambda: Replicas(world, replica=world)),
        (TypeError, "must be strings", lambda: next(Replicas(world, {1: 2}).steps())),
        (TypeError, r"\['f'\]\[0\] is a type", lambda: next(Replicas(world, {"f": [int]}).steps())),
        (TypeError, "total must be an integer", lambda: replicas.steps(1.5)),
        (ValueError, "total must be at least 0", lambda: replicas.steps(-1)),
        (TypeError, "batch_size must be an integer", lambda: replicas.share(torch.ones(2).shape)),
        (RuntimeError, "once for each step", replicas.commit),
        (TypeError, "must be a torch.nn.Module", lambda: replicas.ddp(print)),
        (ValueError, "averaged already", lambda: replicas.ddp(ddp.module)),
        (ValueError, "cannot take process_group", lambda: replicas.ddp(Net(), process_group=None)),
        (ValueError, "fully_shard has been applied", lambda: replicas.hsdp(Net())),
        (ValueError, "has format 2", lambda: replicas.load_state_dict({"format": 2, "step": 1})),
        (TypeError, "batch_sampler must be", lambda: replicas.batches(DataLoader(range(4)))),
        (RuntimeError, r"replicas.batches\(loader\)", lambda: list(loader)),
        (ValueError, "length must be at least 1", lambda: Sampler([], 2)),
        (ValueError, "length must be at least 5", lambda: Sampler(4, 5, drop_last=True)),
        (ValueError, "need a replica of 2", lambda: replicas.mesh("cpu", (1, 2), ("a", "b"))),
        (ValueError, "different names", lambda: replicas.mesh("cpu", (1, 1), ("a", "a"))),
        (TypeError, "sequence of strings", lambda: replicas.mesh("cpu", (1,), "a")),
        (ValueError, "replicate_dim must be", lambda: replicas.mesh("cpu", (1,), ("a",), 1)),
    ]:
        with pytest.raises(error, match=complaint):
            call()
    assert train(replicas, ddp, 2) == [(0, 1, True), (1, 1, True)]
    with pytest.raises(RuntimeError, match="before the first step"):
        replicas.ddp(Net())
    with pytest.raises(RuntimeError, match="before the first step"):
        replicas.load_state_dict(replicas.state_dict())


@forked
def test_a_loop_that_never_commits_does_not_spin():
    replicas = Replicas(solo())
    with pytest.raises(RuntimeError, match=r"step 0 ended without replicas.commit\(\)"):
        list(replicas.steps(3))
    assert [step for step in replicas.steps(2) if replicas.commit()] == [0, 1]


@forked
def test_an_exception_in_the_loop_drops_the_attempt():
    replicas = Replicas(solo(), {"norm": (norm := nn.BatchNorm1d(2))})

    def fail():
        for _ in replicas.steps():
            norm(torch.eye(2))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert (replicas.step, norm.num_batches_tracked) == (0, 0)


def test_a_failure_that_repeats_itself_ends_the_run(cluster):
    def main(world):
        replicas = Replicas(world)

        def disagree():
            for _ in replicas.steps(1):
                dist.all_reduce(torch.ones(1 + world.rank), group=world.group, async_op=True)
                assert not replicas.commit()

        with pytest.raises(mw.BrokenWorldError) as caught:
            disagree()
        return caught.value.cause

    assert cluster.run_world(main, 2) == ["mismatch"] * 2


def test_a_replica_with_another_batch_size_is_the_only_one_to_stop(cluster):
    def main(world):
        replicas, size = Replicas(world), 9 if world.rank == 2 else 8

        def run():
            return [(replicas.share(size).stop, replicas.commit()) for _ in replicas.steps(1)]

        if size == 8:
            return run()
        with pytest.raises(ValueError, match=r"a batch of 9 in step 0, but the first one of 8"):
            run()
        return None

    assert cluster.run_world(main, 3)[:2] == [[(3, False), (4, True)], [(6, False), (8, True)]]


def test_training_itself_uses_only_the_public_api():
    files = list((ROOT / "multiworld" / "training").glob("*.py"))
    assert files
    private = r"(?:multiworld|mw|world|replica|dist|torch)\._(?!torch_private)[a-z]\w*"
    assert [name for path in files for name in re.findall(private, path.read_text())] == []
