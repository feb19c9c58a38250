"""With a `Sampler`, every sample is committed exactly once per epoch."""

import collections
import random

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from multiworld.training import Replicas, Sampler

from clients.settings import random as noise
from harness import die, results, until
from training.runs import (
    CommitLog,
    apply,
    assert_fault_free,
    ddp_replicas,
    join,
    loss_of,
    raises_if,
    snapshot,
)

SAMPLES = noise(0, 23, 6).double()


def test_an_epoch_has_every_sample_once_and_an_order_of_its_own():
    rng = random.Random(0)
    for _ in range(50):
        samples, size = rng.randint(12, 60), rng.randint(1, 70)
        sampler = Sampler(range(samples), size, seed=rng.randrange(99))
        steps = len(sampler)
        first, second = (
            [i for step in range(e * steps, (e + 1) * steps) for i in sampler.global_batch(step)]
            for e in (0, 1)
        )
        assert sorted(first) == sorted(second) == list(range(samples))
        assert first != second
        assert sampler.global_batch(0) == first[:size]
    plain = Sampler(7, 3, shuffle=False, drop_last=True)
    assert [plain.global_batch(step) for step in range(3)] == [[0, 1, 2], [3, 4, 5], [0, 1, 2]]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent workers"],
)
def test_one_replica_is_killed_and_restarted(cluster, store, tmp_path, options):
    log, epochs = CommitLog(tmp_path), 3
    sampler = Sampler(SAMPLES, 7, seed=3)  # The last batch has fewer samples than replicas.

    def main(initial_size, fatal_step=None):
        replicas, ddp = ddp_replicas(world := join(store, initial_size))
        dataset = TensorDataset(torch.arange(len(SAMPLES)), SAMPLES)
        loader = DataLoader(dataset, batch_sampler=sampler, **options)
        for numbers, x in replicas.batches(loader, epochs):
            step = replicas.step
            replicas.state["optimizer"].zero_grad()
            loss = loss_of(ddp(x))
            if step == fatal_step:
                die()
            if step == 4:
                until(lambda: world.waiting or world.size == 3 or world.error)
            loss.backward()
            if replicas.commit():
                apply(replicas.state)
                log.write(step, *numbers.tolist())
        assert (replicas.step, replicas.size) == (epochs * len(sampler), 3)
        return snapshot(replicas.state)

    victim, *members = (cluster.start(main, 3, step) for step in (2, None, None))
    until(lambda: any(step == 2 for step, *_ in log.read()))
    assert victim.status() == -9
    snapshots = results([*members, cluster.start(main, 3)])
    assert_fault_free(snapshots, 12, batches=lambda step: SAMPLES[sampler.global_batch(step)])
    seen = collections.Counter((step // 4, n) for step, *numbers in log.read() for n in numbers)
    assert seen == {(epoch, n): 1 for epoch in range(epochs) for n in range(len(SAMPLES))}


def test_an_empty_share_keeps_the_form_of_a_batch(cluster):
    def main(world):
        dataset = [{"x": torch.ones(2), "name": "only", "pair": (1, 2.0)}]
        replicas = Replicas(world)
        for each in replicas.batches(DataLoader(dataset, batch_sampler=Sampler(dataset, 4)), 1):
            assert replicas.commit()
            return each["x"].shape, each["name"], [len(field) for field in each["pair"]]
        return None

    assert cluster.run_world(main, 2) == [((1, 2), ["only"], [1, 1]), ((0, 2), [], [0, 0])]


def test_an_empty_share_keeps_what_a_collator_says_of_the_whole_batch(cluster):
    def collate(samples):
        return torch.tensor(samples), 7, {"mask": None, "task": "sum", "scale": torch.tensor(2)}

    def main(world):
        replicas = Replicas(world)
        loader = DataLoader([5], batch_sampler=Sampler(1, 4), collate_fn=collate)
        ((x, length, notes),) = (each for each in replicas.batches(loader, 1) if replicas.commit())
        assert (length, notes) == collate([])[1:]
        return x.tolist()

    assert cluster.run_world(main, 2) == [[5], []]


def test_a_run_has_one_sampler_and_survives_its_loaders_error(cluster):
    def main(world):
        replicas, dataset = Replicas(world), [0, 1]
        loader = DataLoader(dataset, batch_sampler=Sampler(3, 1, shuffle=False))
        with pytest.raises(IndexError) as caught:
            [replicas.commit() for _ in replicas.batches(loader, 1)]
        dataset.append(2)
        assert [int(each) for each in replicas.batches(loader, 1) if replicas.commit()] == [2]
        del caught  # Its traceback has kept the first loop's generator alive until now.
        with pytest.raises(ValueError, match=r"steps are those of Sampler\(3, 1"):
            replicas.batches(DataLoader(dataset, batch_sampler=Sampler(3, 2)))

    cluster.run_world(main, 1)


def test_a_replica_with_another_order_is_refused(cluster):
    def main(world):
        replicas = Replicas(world)
        loader = DataLoader(range(8), batch_sampler=Sampler(8, 4, seed=world.rank // 2))
        with raises_if(world.rank == 2, r"the sampler is .*seed=1.* here, but .*seed=0"):
            return [len(each) for each in replicas.batches(loader, 1) if replicas.commit()]

    assert cluster.run_world(main, 3)[:2] == [[2, 2]] * 2
