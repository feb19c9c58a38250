"""Members that differ from the others leave, and the others go on with all their shards."""

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import multiworld as mw
from multiworld.training import Shards

from harness import Flags
from training.runs import Net, raises_if, snapshot, training_state
from training.shards.sharded import assert_fault_free, shard_layers, train


def fsdp(optimizer=None, **options):
    def build(mesh):
        state = shard_layers(Net(**options), mesh)
        return state | {"optimizer": optimizer(state["model"].parameters())} if optimizer else state

    return build


def zero(bias=None, **options):
    def build(mesh):
        group, net = mesh.get_group(), Net(**options)
        if bias:
            net.last.bias.data = net.last.bias.data.view(bias)
        model = DistributedDataParallel(net, process_group=group)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, group, lr=0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 3 / (3 + step))
        return {"model": model, "optimizer": optimizer, "lr": scheduler}

    return build


def counter(mesh):
    return {"count": 0}


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (fsdp(), fsdp(torch.optim.SGD), r"state\['optimizer'\] is SGD here, but AdamW there"),
        (fsdp(), fsdp(torch.optim.AdamW), r"lr in group 0 of .* is 0.001 here, but 0.01 there"),
        (fsdp(), fsdp(width=9), r"first.weight is .* \[9, 6\] here, but .* \[8, 6\] there"),
        (zero(), zero(spare=True), r"spare.weight is .* here, but missing there"),
        (zero(), zero(width=9), r"first.weight is .* \[9, 6\] here, but .* \[8, 6\] there"),
        (zero(), zero(bias=(1, 3)), r"last.bias is .* \[1, 3\] here, but .* \[3\] there"),
    ],
    ids=["optimizer", "rate", "width", "DDP layer", "DDP width", "DDP dimensions"],
)
def test_a_founder_that_differs_ends_alone(cluster, store, right, wrong, message):
    def main(rank):
        world = mw.create_world("test", rank, 3, store, arbiter="store")
        shards = Shards(world, right if rank else wrong)
        with raises_if(rank == 0, message):
            assert train(shards, 2) == [(0, 2), (1, 2)]
            return snapshot(shards.state)

    assert_fault_free(cluster.run_ranks(main, 3)[1:], 2)


def test_founders_may_differ_in_what_is_not_trained(cluster):
    def build(mesh):
        rank = mesh.get_local_rank()
        state = training_state(Net()) | {"own": torch.zeros(rank)} | ({} if rank else {"log": []})
        state["optimizer"].param_groups[0]["foreach"] = bool(rank)
        return state

    def main(world):
        assert not list(Shards(world, build).steps(0))
        return world.size

    assert cluster.run_world(main, 2) == [2, 2]


def test_a_newcomer_that_makes_ddp_raise_on_all_ranks_ends_alone(cluster, gate):
    """The other newcomer has the right model, and stays."""

    def main(index):
        world = gate.join(None if index else 1)
        shards = Shards(world, zero(spare=index == 1))
        with raises_if(index == 1, r"spare.weight is .* here, but missing there"):
            assert train(shards, 4, gate.admit(world, 2))[-1] == (3, 2)
            return snapshot(shards.state)

    assert_fault_free(cluster.run_ranks(main, 3)[::2], 4)


def test_a_newcomer_leaves_if_build_then_fails_on_a_member_with_shards(cluster, gate):
    def main(index):
        def build(mesh):
            if mesh.size() > 1 and not index:
                raise KeyError("too many")
            return fsdp()(mesh)

        shards = Shards(world := gate.join(None if index else 1), build)
        with raises_if(index, "build failed on another member with KeyError: 'too many'"):
            assert train(shards, 4, gate.admit(world)) == [(step, 1) for step in range(4)]
            return snapshot(shards.state)

    assert_fault_free(cluster.run_ranks(main, 2)[:1], 4)


def test_an_error_of_ddp_that_all_founders_have_is_raised(cluster, store):
    def build(mesh):
        model = Net()
        return {"model": DistributedDataParallel(model, [0, 1], process_group=mesh.get_group())}

    def main(rank):
        world = mw.create_world("test", rank, 2, store, arbiter="store")
        with pytest.raises(ValueError, match="device_ids"):
            train(Shards(world, build), 1)

    cluster.run_ranks(main, 2)


@pytest.mark.parametrize("mistake", ["another batch", "an exception"])
def test_newcomers_that_all_err_in_their_first_step_cost_no_shards(cluster, gate, mistake):
    has_begun = Flags(2)

    def main(index):
        with gate.join(None if index else 1) as world:
            shards, at = Shards(world, counter), gate.admit(world, 2)
            with raises_if(index, "a batch of 4 in step 3, but the others of 8|^a bug$"):
                for step in shards.steps(4):
                    with shards.attempt():
                        at("start", step)
                        shards.state["count"] += 1
                        shards.share(4 if index else 8)
                        if index and mistake == "an exception":
                            has_begun.barrier(index - 1)
                            raise ValueError("a bug")
                epochs = {each.serial[0] for each in shards._progress.mirrors.holdings()}
                return shards.state["count"], shards.size, epochs == {world.epoch}

    assert cluster.run_ranks(main, 3) == [(4, 1, True), None, None]


def test_more_ranks_than_copies_may_pass_another_batch(cluster, store):
    def main(rank):
        shards = Shards(mw.create_world("test", rank, 4, store, arbiter="store"), counter)
        with raises_if(rank > 1, "a batch of 7 in step 1, but the others of 8"):
            for step in shards.steps(2):
                with shards.attempt():
                    shards.state["count"] += 1
                    shards.share(7 if rank > 1 and step else 8)
            return shards.state["count"], shards.size

    assert cluster.run_ranks(main, 4) == [(2, 2), (2, 2), None, None]
