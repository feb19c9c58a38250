"""Misuse of the API raises an error that names the mistake."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import multiworld as mw
from multiworld.training import Replicas, Sampler

from clients.settings import forked
from harness import ROOT, Flags, until
from training.runs import Net, batch, ddp_replicas, raises_if, solo_world, train


@forked
def test_a_destroyed_world_is_refused():
    (world := solo_world()).destroy()
    for call in (lambda: Replicas(world), lambda: Replicas(solo_world(), replica=world)):
        with pytest.raises(ValueError, match="'solo' has been destroyed"):
            call()


@forked
def test_bad_arguments_leave_the_run_unharmed():
    world = solo_world()
    replicas, ddp = ddp_replicas(world)
    loader = DataLoader(range(4), batch_sampler=Sampler(4, 2))
    low_rank = PowerSGDState(world.group)
    for error, message, call in [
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
        (ValueError, "PowerSGDState differs", lambda: ddp.register_comm_hook(low_rank, print)),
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
        with pytest.raises(error, match=message):
            call()
    assert train(replicas, ddp, 2) == [(0, 1, True), (1, 1, True)]
    with pytest.raises(RuntimeError, match="before the first step"):
        replicas.ddp(Net())
    with pytest.raises(RuntimeError, match="before the first step"):
        replicas.load_state_dict(replicas.state_dict())


@forked
def test_a_loop_that_never_commits_does_not_spin():
    replicas = Replicas(solo_world())
    with pytest.raises(RuntimeError, match=r"step 0 ended without replicas.commit\(\)"):
        list(replicas.steps(3))
    assert [step for step in replicas.steps(2) if replicas.commit()] == [0, 1]


@forked
def test_an_exception_in_the_loop_drops_the_attempt():
    replicas = Replicas(solo_world(), {"norm": (norm := nn.BatchNorm1d(2))})

    def fail():
        for _ in replicas.steps():
            norm(torch.eye(2))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert (replicas.step, norm.num_batches_tracked) == (0, 0)


@forked
def test_fsdp2_is_not_left_to_train_without_our_average():
    replicas = Replicas(solo_world())
    mesh = replicas.mesh("cpu", (1, 1), ("replicate", "shard"))
    replicas.state["model"] = fully_shard(Net(), mesh=mesh)
    with pytest.raises(RuntimeError, match=r"call replicas.hsdp\(model\)"):
        next(replicas.steps())

    early, late = (fully_shard(Net(), mesh=mesh["shard"]) for _ in range(2))
    early.set_all_reduce_hook(print)
    with pytest.raises(ValueError, match="hook, which is taken"):
        replicas.hsdp(early)
    replicas.hsdp(late).set_all_reduce_hook(print)
    with pytest.raises(RuntimeError, match=r"set_all_reduce_hook .* has replaced"):
        next(replicas.steps())


@forked
def test_buffers_that_cannot_be_written_survive_a_dropped_attempt():
    model, world = nn.Module(), solo_world()
    model.register_buffer("expanded", torch.ones(1).expand(3))
    with torch.inference_mode():
        model.register_buffer("cache", torch.ones(3), persistent=False)
    replicas, answers = Replicas(world, {"model": model}), []
    for _ in replicas.steps(1):
        if not answers:
            world.abort()
        answers.append(replicas.commit())
    assert answers == [False, True]


@forked
def test_batches_of_two_sizes_for_one_backward_are_refused():
    replicas, ddp = ddp_replicas(solo_world())
    next(steps := replicas.steps(1))
    sum(ddp(batch(0)[replicas.share(size)]).mean() for size in (4, 6)).backward()
    with pytest.raises(ValueError, match=r"batches of \[4, 6\] samples"):
        replicas.commit()
    steps.close()
    assert train(replicas, ddp, 1) == [(0, 1, True)]


def test_a_replica_whose_commit_raises_does_not_block_the_others(cluster):
    dropped = Flags()

    def main(world):
        replicas, ddp = ddp_replicas(world)
        next(steps := replicas.steps())
        if world.rank == 0:
            replicas.share(1)
        ddp(batch(0)[replicas.share(4)]).mean().backward()
        if world.rank == 0:
            with pytest.raises(ValueError, match="for one backward"):
                replicas.commit()
            until(lambda: world.error)
            world.destroy()
            dropped.wait()
        else:
            replicas.commit()
            dropped.set()
        steps.close()

    cluster.run_world(main, 2)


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
        with raises_if(size == 9, "a batch of 9 in step 0, but the first one of 8"):
            return [(replicas.share(size).stop, replicas.commit()) for _ in replicas.steps(1)]

    assert cluster.run_world(main, 3)[:2] == [[(3, False), (4, True)], [(6, False), (8, True)]]


def test_training_uses_no_private_name_of_torch():
    files = list((ROOT / "multiworld" / "training").glob("*.py"))
    assert files
    private = r"\b(?:dist|torch)\._[a-z]\w*"
    assert [name for path in files for name in re.findall(private, path.read_text())] == []
