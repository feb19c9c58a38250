"""DiLoCo with replicas whose settings, data or rounding differ."""

import math

import pytest
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import multiworld as mw
from multiworld.training import Replicas

from training.diloco import PLAIN, Method, Reference, weights
from training.runs import raises_if, train
from training.unattended import logged


def _other_rate(replicas, model):
    replicas._state.extras["<outer optimizer>"].param_groups[0]["lr"] /= 2


@pytest.mark.parametrize(
    ("method", "steps", "mistake", "message"),
    [
        (Method(every=5), 10, None, r"diloco\(\) is \(every=5.* here, but \(every=4"),
        (PLAIN, 6, None, "ends a round at step 6, but the others at step 8"),
        (PLAIN, 8, None, "at step 8 this replica averages other parameters"),
        (PLAIN, 10, _other_rate, "at step 8 the outer optimizer's learning rate differs"),
        (PLAIN, 10, lambda _, model: model.last.bias.data.fill_(math.nan), "are not finite"),
    ],
    ids=["every", "an earlier end", "an end at a round", "outer rate", "NaN"],
)
def test_a_replica_that_differs_leaves_alone(cluster, method, steps, mistake, message):
    def main(world):
        if world.rank != 0:
            replicas, model = PLAIN.start(world)
            train(replicas, model, 10)
            return weights(model)
        replicas, model = method.start(world)

        def at(*here):
            if mistake and here == ("start", 5):
                mistake(replicas, model)

        with pytest.raises(ValueError, match=message):
            train(replicas, model, steps, at)
        return None

    reference = Reference(PLAIN, 3, 10, deaths={0: 5})
    if method != PLAIN:
        reference = Reference(PLAIN, 2, 10)
    reference.check(cluster.run_world(main, 3)[1:])


@pytest.mark.parametrize("rates", [(0.3, 0.4), (0.4, 0.3)], ids=str)
def test_a_difference_in_one_shard_is_found_whatever_the_other_holds(cluster, store, rates):
    def main(rank):
        _, replicas, model = PLAIN.start_sharded(store, rank, 2)
        group = replicas._state.extras["<outer optimizer>"].param_groups[0]

        def at(*_):
            group["lr"] = rates[(replicas.rank, rank % 2) == (1, 1)]

        try:
            train(replicas, model, 4, at)
        except (ValueError, mw.BrokenWorldError) as error:
            return str(error)
        return None

    errors = list(filter(None, cluster.run_ranks(main, 4)))
    assert len(errors) == 2
    assert any("learning rate differs" in each for each in errors)


@pytest.mark.parametrize(("starts", "raises"), [([0, 0, 1], [0, 0, 1]), ([0, 1], [1, 1])], ids=str)
def test_replicas_that_read_other_data_raise(cluster, starts, raises):
    class Numbers(IterableDataset):
        def __init__(self, start):
            self._start = start

        def __iter__(self):
            return iter(range(self._start, self._start + 24))

    def main(world):
        replicas, loader = Replicas(world), DataLoader(Numbers(starts[world.rank]), batch_size=4)
        replicas.diloco(nn.Linear(1, 1), every=4)
        with raises_if(raises[world.rank], "shared out other batches than the others"):
            for _ in replicas.batches(loader, 1):
                replicas.commit()
        return replicas.step

    assert cluster.run_world(main, len(starts)) == [4 if each else 6 for each in raises]


def test_a_replica_that_rounds_differently_still_ends_with_the_same_bits(cluster):
    def main(world):
        replicas, model = PLAIN.start(world)
        if world.rank == 0:
            outer = replicas._state.extras["<outer optimizer>"]
            outer.register_step_post_hook(lambda *_: model.last.bias.data.add_(1e-13))
        with logged() as warnings:
            train(replicas, model, 6)
        assert ["copies theirs" in each for each in warnings] == [True] * (world.rank == 0)
        return weights(model)

    Reference(PLAIN, 3, 6).check(cluster.run_world(main, 3))
