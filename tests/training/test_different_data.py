"""Replicas that would share out different batches, and streams that cannot be kept exact."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import multiworld as mw
from multiworld.training import Replicas, Sampler
from multiworld.training._digest import samples_digest

from clients.settings import forked
from harness import results
from training.runs import ddp_replicas, loss_of, raises_if, solo_world
from training.streams import Numbers, Sharded
from training.test_hsdp import start_replica  # noqa: F401


def stream(dataset, batch_size=6):
    return DataLoader(dataset, batch_size=batch_size)


def shifted(dataset, shard, by):
    dataset.shards[shard] = [number + by for number in dataset.shards[shard]]
    return dataset


def commit_all(replicas, loader, **options):
    return [batch for batch in replicas.batches(loader, 1, **options) if replicas.commit()]


class Reversed(Sampler):
    def global_batch(self, step):
        return super().global_batch(len(self) - 1 - step % len(self))


ANOTHER = "another batch than the others in step"
# The loader of a replica, by whether it is the odd one, and that replica's error.
DIFFERENCES = {
    "contents": (lambda odd: stream(Numbers([*range(14), 14 + odd, 15])), f"{ANOTHER} 2"),
    "length": (lambda odd: stream(Numbers(range(18 - 6 * odd))), f"{ANOTHER} 1"),
    "shards": (lambda odd: stream(shifted(Sharded([6] * 3), 0, odd)), f"{ANOTHER} 0"),
    "batch size": (lambda odd: stream(Numbers(range(18)), 6 + odd), r"batch_size=7.* here, but"),
    "sampler's order": (
        lambda odd: DataLoader(range(18), batch_sampler=(Reversed if odd else Sampler)(18, 6)),
        f"{ANOTHER} 0",
    ),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_the_replica_that_differs_leaves_and_the_others_finish(cluster, difference):
    loader, error = DIFFERENCES[difference]

    def main(world):
        replicas, is_odd = Replicas(world), world.rank == 0
        with raises_if(is_odd, error):
            commit_all(replicas, loader(is_odd))
        return len(mw.worlds()) and (replicas.step, replicas.size)

    assert cluster.run_world(main, 3) == [0, (3, 2), (3, 2)]


def test_of_two_readers_of_a_partition_the_first_is_believed(cluster):
    def main(world):
        replicas, is_odd, dataset = Replicas(world), world.rank == 2, Sharded([9, 9])
        dataset.shards[0][4] += 20 * is_odd
        with raises_if(is_odd, f"{ANOTHER} 1"):
            commit_all(replicas, stream(dataset))
        return replicas.step

    assert cluster.run_world(main, 3) == [3, 3, 1]


class Augmented(list):
    def __getitem__(self, index):
        return index, random.SystemRandom().random()


class Wrapper:
    """Is no `DataLoader`, like one that moves batches to a device."""

    def __init__(self, loader):
        self.loader, self.batch_sampler = loader, loader.batch_sampler

    def __iter__(self):
        return iter(self.loader)


def test_a_sampler_needs_only_the_same_indices(cluster):
    """The samples are random, and each replica has more of them than the sampler uses."""

    def main(world):
        dataset = Augmented(range(18 + world.rank))
        loader = Wrapper(DataLoader(dataset, batch_sampler=Sampler(18, 6)))
        return [n for indices, _ in commit_all(Replicas(world), loader) for n in indices.tolist()]

    first, second = cluster.run_world(main, 2)
    assert sorted(first + second) == list(range(18))


class Reshuffled(Sharded):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def own_numbers(self):
        return random.Random(self.epoch).sample(self.numbers, len(self.numbers))


def test_it_does_not_matter_which_epoch_the_program_has_set(cluster):
    """A newcomer to a loop that calls `set_epoch` first reads at a later epoch than the others."""

    def main(world):
        (dataset := Reshuffled([9, 9])).set_epoch(world.rank)
        return len(commit_all(Replicas(world), stream(dataset)))

    assert cluster.run_world(main, 2) == [3, 3]


def test_samplers_are_compared_in_a_later_loop_too(cluster):
    def main(world):
        replicas, is_odd = Replicas(world), world.rank == 0
        assert [replicas.commit() for _ in replicas.steps(1)] == [True]
        with raises_if(is_odd, f"{ANOTHER} 1"):
            commit_all(
                replicas, DataLoader(range(18), batch_sampler=Sampler(18, 6, seed=is_odd + 0))
            )
        return replicas.step

    assert cluster.run_world(main, 3) == [1, 3, 3]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_all_are_refused_if_each_has_split_the_stream_by_its_rank(cluster, is_sharded):
    def main(world):
        whole = Numbers(range(world.rank, 30, world.size))
        dataset = shifted(Sharded([6, 6]), 0, 20 * world.rank) if is_sharded else whole
        with pytest.raises(ValueError, match="do not split the data by rank"):
            commit_all(replicas := Replicas(world), stream(dataset))
        return replicas.step

    assert cluster.run_world(main, 2) == [0, 0]


@pytest.mark.parametrize("kind", ["sampler", "stream", "shards"])
def test_the_shards_of_one_replica_are_compared(start_replica, kind):  # noqa: F811
    def main(world, _):
        rank, replicas = dist.get_rank(), Replicas(world)
        replicas.mesh("cpu", (1, 2), ("replicate", "shard"))
        loader = {
            "sampler": DataLoader(range(18), batch_sampler=Sampler(18, 6, seed=rank)),
            "stream": stream(Numbers(range(rank, 30, 2))),
            "shards": stream(shifted(Sharded([6, 6]), 0, rank)),
        }[kind]
        # The first shard to raise may end the other one's collective.
        with pytest.raises((ValueError, mw.BrokenWorldError), match="shared out different batches"):
            commit_all(replicas, loader)
        return replicas.step

    assert results(start_replica(main, 1)) == [0, 0]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_newcomer_whose_earlier_samples_differ_is_refused(cluster, gate, is_sharded):
    def main(initial_size):
        (replicas, ddp), is_odd = ddp_replicas(world := gate.join(initial_size)), not initial_size
        whole = Numbers([int(is_odd), *range(1, 30)])
        loader = stream(shifted(Sharded([15, 15]), 1, is_odd) if is_sharded else whole)
        numbers = []
        with raises_if(is_odd, "gives other samples here than it gave to the first 3 steps"):
            for batch, x in replicas.batches(loader, 1):
                gate.admit(world)("start", replicas.step)
                loss_of(ddp(x)).backward()
                numbers += batch.tolist() if replicas.commit() else []
        return sorted(numbers)

    assert results([cluster.start(main, size) for size in (1, None)]) == [[*range(30)], []]


class Unseeded(Sharded):
    def load(self, number):
        return random.random()


class Unsplit(Numbers):
    def own_numbers(self):
        return self.numbers


class Opaque(Numbers):
    def load(self, number):
        return {"decoder": object()}


class ShardedInPlace(Sharded):
    def shard(self, num_shards, index):
        self.numbers = self.shards[index]
        return self


@forked
def test_what_cannot_be_kept_exact_is_refused():
    plain = Numbers(range(9))
    for error, message, loader, options in [
        (ValueError, "differs from one pass to the next", stream(Unseeded([4, 4])), {}),
        (ValueError, "reads the whole stream", DataLoader(Unsplit(range(9)), 3, num_workers=2), {}),
        (TypeError, "type object, which cannot be compared", stream(Opaque(range(9))), {}),
        (TypeError, "must return a new IterableDataset", stream(ShardedInPlace([4, 4])), {}),
        (ValueError, "no batch in epoch 0", stream(Numbers([])), {}),
        (ValueError, "no batch in epoch 0", stream(Sharded([0, 0])), {}),
        (ValueError, "needs a batch_size", stream(plain, None), {}),
        (ValueError, "in order", DataLoader(plain, in_order=False), {}),
        (ValueError, "number of shards, 1,", stream(plain), {"partitions": 2}),
        (ValueError, "partitions must be at least 1", stream(plain), {"partitions": 0}),
        (ValueError, "only a loader over an Iter", DataLoader(range(4)), {"partitions": 1}),
        (TypeError, "unless it is a DataLoader over", plain, {}),
    ]:
        with solo_world() as world, pytest.raises(error, match=message):
            commit_all(Replicas(world), loader, **options)


@forked
def test_a_checkpoint_of_another_stream_is_refused():
    with solo_world() as world:
        batches = (replicas := Replicas(world)).batches(stream(Numbers(range(30))))
        for _ in range(2):
            next(batches)
            assert replicas.commit()
        saved = replicas.state_dict()
    for message, state, loader in [
        (r"has read a stream \(batch_size=6", saved, stream(Numbers(range(30)), 5)),
        ("gives other samples here", saved, stream(Numbers(range(1, 30)))),
        ("past step 1", saved | {"step": 1}, stream(Numbers(range(30)))),
        ("position cannot be read", saved | {"format": (2, "[1, 2]")}, None),
        ("it has format 2", saved | {"format": (2, "[2]")}, None),
        ("has format 3", saved | {"format": (3, "")}, None),
    ]:
        with solo_world() as world, pytest.raises(ValueError, match=message):  # noqa: PT012
            (replicas := Replicas(world)).load_state_dict(state)
            commit_all(replicas, loader)


def test_samples_have_equal_digests_only_if_they_are_equal():
    import numpy as np

    def samples():
        grid = torch.arange(6).view(2, 3)
        return [
            *(None, "None", 1, 1.5, "1", b"1", [1], [[1]], [1, 2], [12], ["a", "b"], ["ab"], {1}),
            *({"a": 1}, {"a": 2}, {"b": 1}, grid, grid.view(3, 2), grid.int(), grid.flip(0)),
            *(grid.numpy(), grid.numpy().T, np.array(["a", 1], dtype=object), grid.to_sparse()),
            *(torch.zeros(0), torch.ones(2, dtype=torch.bfloat16), "\ud800"),
        ]

    first, second = ([samples_digest([each]) for each in samples()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)
    assert samples_digest([{"a": 1, "b": 2}]) == samples_digest([{"b": 2, "a": 1}])
