"""Every sample of a stream is committed once per epoch, in the step of a run without faults."""

import collections
import contextlib
import dataclasses
import json
import pickle
import random

import fsspec  # noqa: F401  For `dcp`. Once here is faster than in every forked rank.
import pytest
import torch
import torch.distributed as dist
import torchdata.stateful_dataloader  # noqa: F401  Likewise.
from torch.distributed import checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

import multiworld as mw
from multiworld.training import Checkpoints, Replicas, Sampler
from multiworld.training._partition import Source, default_partitions
from multiworld.training._position import Cursor

from clients.settings import forked
from harness import Flags, die, results, until
from training.runs import (
    CommitLog,
    Net,
    checkpoint,
    ddp_replicas,
    join,
    resume,
    snapshot,
    solo_world,
)
from training.streams import (
    SAMPLES,
    Numbers,
    Resumable,
    Sharded,
    assert_trained_on,
    committed,
    cut,
    loader_class,
    train_on,
)
from training.test_hsdp import start_replica  # noqa: F401

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(set_vital|torch.distributed is|worker processes)"
)

UNEVEN = 17, 9, 0, 14, 11
BY_WORKER = [
    b for pair in zip(*(cut(range(w, 44, 2), 8) for w in (0, 1)), strict=True) for b in pair
]


@pytest.fixture
def log(tmp_path):
    return CommitLog(tmp_path)


@pytest.fixture
def reads(tmp_path_factory):
    return CommitLog(tmp_path_factory.mktemp("reads"))


def run_alone(loader, epochs=1, **options):
    """Returns the numbers in each batch that a lone replica commits."""
    with solo_world() as world:
        replicas = Replicas(world)
        batches = replicas.batches(loader, epochs, **options)
        return [each[0].tolist() for each in batches if replicas.commit()]


@pytest.mark.parametrize(
    ("dataset", "batches", "stateful", "workers"),
    [
        pytest.param(Numbers(range(42)), cut(range(42), 8), False, 0, id="plain"),
        pytest.param(Resumable(range(44)), BY_WORKER, True, 2, id="stateful with workers"),
        pytest.param(Sharded(UNEVEN), Sharded(UNEVEN).batches(8), False, 0, id="shards"),
        pytest.param(Sharded(UNEVEN), Sharded(UNEVEN).batches(8), True, 1, id="shards in workers"),
        pytest.param(Sharded([21, 22]), Sharded([21, 22]).batches(8), True, 0, id="few shards"),
    ],
)
def test_a_replica_is_killed_and_another_joins(
    cluster, store, log, monkeypatch, dataset, batches, stateful, workers
):
    may_join = Flags()

    def main(initial_size, fatal_step=None):
        if not workers:
            monkeypatch.delattr(pickle, "loads")
        replicas, ddp = ddp_replicas(world := join(store, initial_size), Net(not initial_size))

        def at(step):
            if step == fatal_step:
                die()
            if step == 3:
                may_join.set()
                until(lambda: world.waiting)

        loader = loader_class(stateful)(dataset, batch_size=8, num_workers=workers)
        train_on(replicas, ddp, loader, 2, log, at)
        assert (replicas.step, replicas.size) == (2 * len(batches), 3)
        return snapshot(replicas.state)

    victim, *members = (cluster.start(main, 3, step) for step in (2, None, None))
    may_join.wait()
    assert victim.status() == -9
    assert_trained_on(batches * 2, log, results([*members, cluster.start(main, None)]))


@pytest.mark.parametrize("reduction", [1, 2])
def test_a_death_while_the_replicas_exchange_their_places(cluster, log, monkeypatch, reduction):
    dataset = Sharded(UNEVEN)

    def main(world):
        replicas, ddp = ddp_replicas(world)
        all_reduce, calls = dist.all_reduce, []

        def counted(*args, **kwargs):
            calls.append(replicas.step)
            if calls.count(2) == reduction:
                die()
            return all_reduce(*args, **kwargs)

        if world.rank == 0:
            monkeypatch.setattr(dist, "all_reduce", counted)
        train_on(replicas, ddp, DataLoader(dataset, batch_size=8), 1, log)
        return snapshot(replicas.state)

    assert_trained_on(dataset.batches(8), log, results(cluster.start_world(main, 3)[1:]))


def test_no_replica_reads_what_it_does_not_use(cluster, log, reads):
    dataset = Sharded(UNEVEN, reads)

    def main(world):
        replicas, used = Replicas(world), []
        for numbers, _ in replicas.batches(DataLoader(dataset, batch_size=8), 1):
            if replicas.step == 3 and world.epoch == 0:
                world.abort()  # The repeated step reads nothing again.
            if replicas.commit():
                used += numbers.tolist()
        return used

    members = cluster.start_world(main, 3)
    for member, used in zip(members, results(members), strict=True):
        read = [number for pid, number in reads.read() if pid == member.process.pid]
        assert sorted(read) == sorted([0, 1, 0, 1, *used])  # All compare the first two, twice.


@pytest.mark.parametrize("kind", ["whole", "sharded"])
def test_fewer_replicas_resume_from_a_checkpoint(cluster, tmp_path_factory, log, reads, kind):
    dataset = Resumable(range(240), reads) if kind == "whole" else Sharded([80] * 3, reads)
    batches = cut(range(240), 48) if kind == "whole" else dataset.batches(48)
    saved = tmp_path_factory.mktemp("saved")

    def main(world, is_resumed):
        replicas, ddp = ddp_replicas(world, Net(is_resumed))
        if is_resumed and world.rank == 1:  # The other one gets the position by healing.
            resume(replicas, saved, no_dist=True)

        def at(step):
            if step == 3 and not is_resumed:  # The batch has been read, but has not committed.
                if replicas.rank == 0:
                    dcp.save(checkpoint(replicas), checkpoint_id=saved, no_dist=True)
                until((saved / ".metadata").exists)
                die()

        train_on(replicas, ddp, loader_class(True)(dataset, batch_size=48), 1, log, at)
        return snapshot(replicas.state)

    first = cluster.start_world(lambda world: main(world, False), 3)
    assert [member.status() for member in first] == [-9] * 3
    before = log.read()
    for dataset.lost in 0, 3:  # An exact state, and then an inexact one.
        log, seen = CommitLog(tmp_path_factory.mktemp("log")), len(reads.read())
        for line in before:
            log.write(*line)
        assert_trained_on(batches, log, cluster.run_world(lambda world: main(world, True), 2))
        read_again = {number for _, number in reads.read()[seen:]} - {0, 1}
        assert bool(read_again & {n for each in batches[:2] for n in each}) == bool(dataset.lost)


@pytest.mark.parametrize("dataset", [Numbers(range(42)), Sharded(UNEVEN)], ids=["plain", "shards"])
def test_skipped_steps_and_a_second_run_on_the_same_checkpoints(cluster, tmp_path, log, dataset):
    batches = dataset.batches(8) if isinstance(dataset, Sharded) else cut(range(42), 8)
    skipped = 1, len(batches) - 1, 2 * len(batches) - 1  # The last step of each epoch too.

    def main(world, epochs):
        replicas = Replicas(world, checkpoints=Checkpoints(tmp_path / "saved"))
        for numbers, _ in replicas.batches(DataLoader(dataset, batch_size=8), epochs):
            step = replicas.step
            if replicas.commit(ok=step not in skipped or replicas.rank > 0):
                log.write(step, *numbers.tolist())
        return replicas.step, replicas.state_dict()

    first = cluster.run_world(lambda world: main(world, 1), 3)
    assert cluster.run_world(lambda world: main(world, 1), 1) == first[:1]
    second = cluster.run_world(lambda world: main(world, 2), 2)
    assert [step for step, _ in second] == [2 * len(batches)] * 2
    expected = [[] if step in skipped else sorted(each) for step, each in enumerate(batches * 2)]
    assert committed(log) == expected[:-1]


@forked
def test_a_repeated_step_does_not_see_what_collate_fn_did_to_its_samples():
    import numpy as np

    Pair = collections.namedtuple("Pair", "tensor tokens")
    Box = dataclasses.make_dataclass("Box", ["array"], frozen=True)

    class Nested(Numbers):
        def load(self, number):
            return {
                "pair": Pair(torch.tensor(number), [number]),
                "boxes": [Box(np.array([number]))],
            }

    def collate(samples):
        (sample,) = samples
        pair, box = sample.pop("pair"), sample["boxes"].pop()
        box.array[0] += 10
        return int(pair.tensor.add_(10)), pair.tokens.pop(), int(box.array[0])

    replicas, attempts = Replicas(world := solo_world()), []
    for batch in replicas.batches(DataLoader(Nested([1, 2]), collate_fn=collate), 1):
        if not attempts:
            world.abort()
        attempts.append((batch, replicas.commit()))
    assert attempts == [((11, 1, 11), False), ((11, 1, 11), True), ((12, 2, 12), True)]


@forked
def test_only_catching_up_is_exempt_from_the_step_timeout():
    replicas, is_busy, exempt = Replicas(solo_world()), [], []

    class Watched(Numbers):
        def load(self, number):
            exempt.extend([number] * len(is_busy))
            return super().load(number)

    @contextlib.contextmanager
    def busy():
        is_busy.append(True)
        yield
        is_busy.clear()

    replicas.busy = busy
    replicas.load_state_dict({"format": 1, "step": 2})
    for _ in replicas.batches(DataLoader(Watched(range(20)), batch_size=2), 2):
        assert replicas.commit()
    assert exempt == list(range(8))  # Up to the third batch, and the one that is read ahead.


@forked
def test_the_step_alone_determines_the_batch():
    """A checkpoint may have no position, and steps may pass without their batch being read."""
    for dataset in Numbers(range(8)), Sharded([3, 0, 1]):  # Three steps in each epoch.
        loader = DataLoader(dataset, batch_size=3)
        expected = run_alone(loader, 3)
        for step in range(len(expected) + 2):
            with solo_world() as world:
                replicas, got = Replicas(world), {}
                replicas.load_state_dict({"format": 1, "step": step})
                for numbers, _ in replicas.batches(loader, 3):
                    got[replicas.step] = numbers.tolist()
                    assert replicas.commit()
                    break
                for _ in replicas.steps(replicas.step + 2):
                    assert replicas.commit()
                for numbers, _ in replicas.batches(loader, 3):
                    got[replicas.step] = numbers.tolist()
                    assert replicas.commit()
            steps = [step, *range(step + 3, len(expected))] if step < len(expected) else []
            assert got == {each: expected[each] for each in steps}


@pytest.mark.slow
def test_tensor_parallel_ranks_get_the_same_samples(start_replica, log):  # noqa: F811
    dataset = Sharded([7, 9, 8, 6, 7])
    batches = dataset.batches(10)

    def main(world, shard, is_victim=False):
        replicas, model, shares = Replicas(world), torch.nn.Linear(1, 2, bias=False).double(), []
        mesh = replicas.mesh("cpu", (2, 2, 2), ("replicate", "shard", "tp"))
        parallelize_module(model, mesh["tp"], ColwiseParallel())
        replicas.hsdp(fully_shard(model, mesh=mesh["shard"]))
        for numbers, _ in replicas.batches(DataLoader(dataset, batch_size=10), 1):
            if (step := replicas.step) == 2 and is_victim:
                until(lambda: sum(line[0] == 1 for line in log.read()) == 4)
                die()
            model.zero_grad()
            model(numbers.double().view(-1, 1)).mean(0).sum().backward()
            if replicas.commit():
                # The gradient is the mean of the global batch, however uneven the shares are.
                gradient = model.weight.grad.to_local()
                assert gradient.allclose(torch.tensor(batches[step]).double().mean())
                shares.append(numbers.tolist())
                if shard % 2 == 0:
                    log.write(step, *numbers.tolist())
        return shares, gradient.numel()

    start_replica(lambda *args: main(*args, is_victim=True), 2, shards=4)
    shares, sizes = zip(*results(start_replica(main, 2, shards=4)), strict=True)
    assert shares[0] == shares[1] != shares[2] == shares[3]
    assert sum(sizes) == 2
    assert committed(log) == [sorted(each) for each in batches]


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream(cluster, log, monkeypatch, shuffled):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    def generate(files):
        for file in files:
            yield from ({"number": number} for number in range(60 * file, 60 * file + 60))

    dataset = datasets.IterableDataset.from_generator(generate, gen_kwargs={"files": [0, 1, 2, 3]})
    if shuffled:  # Its state omits the buffer, so loading that would lose samples.
        dataset = dataset.shuffle(seed=1, buffer_size=10, max_buffer_input_shards=1)

    def collate(samples):
        numbers = torch.tensor([each.pop("number") for each in samples])
        return numbers, SAMPLES[numbers]

    loader = loader_class(True)(dataset, batch_size=40, collate_fn=collate, num_workers=1)

    def main(world):
        replicas, ddp = ddp_replicas(world)
        is_victim = world.rank == 1
        train_on(replicas, ddp, loader, 2, log, lambda step: is_victim and step == 5 and die())
        return snapshot(replicas.state)

    batches = cluster.start(run_alone, loader, 2).result()
    assert collections.Counter(n for each in batches for n in each) == dict.fromkeys(range(240), 2)
    assert (batches[:6] != batches[6:]) == shuffled
    assert_trained_on(batches, log, results(cluster.start_world(main, 2)[:1]))


@forked
def test_partitions_give_every_sample_once_from_any_step():
    rng = random.Random(0)
    for _ in range(25):
        dataset = Sharded([rng.randint(0, 50) for _ in range(rng.randint(1, 8))])
        loader = loader_class(rng.random() < 0.7)(dataset, batch_size=rng.randint(1, 20))
        source, numbers = Source(loader, None), []
        for index in range(source.partitions):
            chunks, cursors = source.read(index, 0, Cursor()), [Cursor()]
            while not cursors[-1].has_ended:
                samples, cursor = next(chunks)
                numbers += [number for number, _ in samples]
                cursors.append(cursor)
            step = rng.randrange(len(cursors) - 1)
            known = Cursor.from_json(json.loads(json.dumps(cursors[step])))
            assert next(source.read(index, 0, known)).cursor.agrees_with(cursors[step + 1])
        assert sorted(numbers) == dataset.numbers
        for step in range(5):
            turns = [source.turns(index, step) for index in range(source.partitions)]
            assert (sum(turns), min(turns) > 0) == (source.batch_size, True)
    assert [default_partitions(n, 256) for n in (1, 7, 33, 37, 1024)] == [1, 7, 17, 19, 32]


@forked
def test_drop_last_and_a_chosen_number_of_partitions():
    whole = DataLoader(Numbers(range(7)), batch_size=3, drop_last=True)
    assert run_alone(whole) == [[0, 1, 2], [3, 4, 5]]
    split = DataLoader(Sharded([5, 3]), batch_size=4, drop_last=True)
    assert run_alone(split) == [[0, 1, 5, 6], [2, 3]]
    assert run_alone(split, partitions=1) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert run_alone(split, epochs=0) == []


@forked
def test_a_stateful_loader_over_a_map_style_dataset():
    dataset, stateful = TensorDataset(torch.arange(10)), loader_class(True)
    expected = [Sampler(10, 4, seed=5).global_batch(step) for step in range(6)]
    generator = torch.Generator().manual_seed(5)
    assert run_alone(stateful(dataset, 4, shuffle=True, generator=generator), 2) == expected
    assert run_alone(stateful(dataset, batch_sampler=Sampler(10, 4, seed=5)), 2) == expected
    assert run_alone(stateful(dataset, 4, drop_last=True)) == cut(range(8), 4)
    with pytest.raises(TypeError, match="WeightedRandomSampler cannot be shared out"):
        run_alone(
            stateful(dataset, 4, sampler=torch.utils.data.WeightedRandomSampler([1] * 10, 10))
        )


@forked
def test_one_replica_of_a_fake_world_reads_its_own_partitions():
    replicas = Replicas(mw.create_world("fake", 1, 2, None, transport="fake"))
    batches = replicas.batches(DataLoader(Sharded([4, 4]), batch_size=4), 1)
    assert [numbers.tolist() for numbers, _ in batches if replicas.commit()] == [[4, 5], [6, 7]]
