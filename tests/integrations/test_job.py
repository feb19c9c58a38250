"""What the integrations share, under a loop that stands for a framework's."""

import signal

import pytest
import torch
import torch._dynamo  # DDP imports it, which is faster here than in every forked rank.
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import multiworld as mw
from multiworld.integrations._job import Job

from harness import Flags, die, results_unless_killed, until
from training.runs import in_subprocess

SAMPLES = torch.randn(29, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
STEPS = 6  # Two epochs, whose last steps have three micro-batches instead of six.


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 2).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def loss_of(output):
    """It couples the samples, so any other cut into micro-batches changes the gradient."""
    return output.logsumexp(0).mean()


def expected_weights():
    model, optimizer = build()
    for step in SAMPLES.split(12) * 2:
        rounds = step.split(6)
        for samples in rounds:
            for batch in samples.split(2):
                (loss_of(model(batch)) * len(batch) / len(samples) / len(rounds)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight.flatten().tolist()


class Loop:
    def __init__(self, store, dataset=SAMPLES, **options):
        self.model, self.optimizer = build()
        self.job = Job(mw.join_world("job", store, initial_size=3), **options)
        replicas = self.job.join({"model": self.model, "optimizer": self.optimizer})
        self.ddp = replicas.ddp(self.model)
        self.job.start(DataLoader(dataset, batch_size=2), accumulation=2)
        self.step = replicas.step

    def train(self, until_step=STEPS, before_backward=lambda: None):
        def attempt(share):
            for batch in share.backward_passes(self.ddp):
                loss = loss_of(self.ddp(batch.inputs)) / share.rounds
                before_backward()
                loss.backward()
            return self.job.sum([sum(len(each.inputs) for each in share.batches if each.fraction)])

        while self.step < until_step and self.job.prepare():
            epoch, index = divmod(self.step, 3)
            assert self.job.place(self.step) == (epoch, index, index == 2)
            if (count := self.job.run(self.step, attempt)) is not None:
                assert count == [5 if index == 2 else 12]
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.step += 1

    def finish(self):
        self.train()
        self.job.finish()
        return self.model.weight.flatten().tolist()


@pytest.fixture(scope="module")
def weights():
    return pytest.approx(in_subprocess(expected_weights), abs=1e-10)


@pytest.fixture
def store(cluster):
    return cluster.start_store()


@pytest.mark.parametrize("dataset", [SAMPLES, Stream()], ids=["indexed", "stream"])
def test_the_gradient_is_that_of_the_initial_devices_with_fewer_or_more_replicas(
    cluster, store, weights, dataset
):
    has_shrunk, admitted = Flags(), Flags()

    def founder(_):
        loop = Loop(store, dataset)
        loop.train(1)
        loop.train(2, die if loop.job.rank == 0 else lambda: None)
        loop.train(3)
        has_shrunk.set()
        until(lambda: loop.job.world.waiting == 2 or admitted.is_set())
        admitted.set()
        return loop.finish()

    founders = cluster.start_ranks(founder, 3)
    has_shrunk.wait()
    newcomers = cluster.start_ranks(lambda _: Loop(store, dataset).finish(), 2)
    assert results_unless_killed(founders + newcomers) == [weights] * 4


def test_an_evaluation_is_divided_and_only_a_dead_replicas_part_is_repeated(
    cluster, store, weights
):
    are_evaluating, has_died = Flags(3), Flags()

    def founder(_):
        loop, seen = Loop(store), []
        loop.train(2)
        world = loop.job.world

        def evaluate(batch):
            if world.epoch == 0:
                are_evaluating.barrier(world.rank)
                if loop.job.rank == 0:
                    die()
                # The newcomer starts after the death, because a request that went to the dead
                # replica would have to be repeated, and could miss the regroup.
                until(lambda: world.error)
                has_died.set()
                until(lambda: world.waiting)
            seen.append(int(batch[0]))
            return {"twice": batch * 2, "nothing": (None, torch.empty(0))}

        outputs = loop.job.evaluate(DataLoader(range(61), batch_size=2), evaluate)
        assert torch.cat([each["twice"] for each in outputs]).tolist() == list(range(0, 122, 2))
        assert world.size == 3  # The newcomer is a member, and takes no part yet.
        assert loop.job.gather("ranks", loop.job.rank) == [0, 1]
        return loop.finish(), seen

    founders = cluster.start_ranks(founder, 3)
    has_died.wait()
    newcomer = cluster.start(lambda: Loop(store).finish())
    (first, its_batches), (second, others) = results_unless_killed(founders)
    assert [first, second, newcomer.result()] == [weights] * 3
    assert sorted(its_batches + others) == list(range(0, 61, 2))
    assert min(len(its_batches), len(others)) > 12


def test_the_next_replica_saves_if_the_first_dies_and_a_late_newcomer_leaves(cluster, store):
    is_saving = Flags()

    def founder(_):
        loop, calls = Loop(store), []
        loop.finish()
        rank = loop.job.rank

        def save():
            if rank == 0:
                die()
            # A newcomer asks only the first member, so a request to the one that dies may be lost.
            is_saving.set()
            until(lambda: loop.job.world.waiting)
            loop.job.world.abort("the regroup that follows admits the newcomer")
            calls.append(rank)
            return f"saved by {rank}"

        return loop.job.once("save", save), calls

    def late():
        with pytest.raises(SystemExit) as caught:
            Loop(store)
        return caught.value.code

    founders = cluster.start_ranks(founder, 3)
    is_saving.wait()
    assert cluster.start(late).result() == 0
    assert sorted(results_unless_killed(founders)) == [("saved by 1", []), ("saved by 1", [1])]


def test_a_newcomer_whose_request_died_with_the_first_replica_gives_up(cluster, store):
    """The others never hear of it. Under `multiworld run`, the launcher would end it at once."""
    flags = Flags(3)  # The first replica saves, it has the request, and the newcomer is stopped.

    def founder(_):
        loop = Loop(store)
        loop.finish()
        rank = loop.job.rank

        def save():
            if rank == 0:
                flags.set(0)
                until(lambda: loop.job.world.waiting)
                flags.set(1)
                flags.wait(2)
                die()

        loop.job.once("save", save)
        return loop.job.world.size

    def late():
        with pytest.raises(mw.JoinError, match="timed out"):
            mw.join_world("job", store, initial_size=3, join_timeout=5)

    founders = cluster.start_ranks(founder, 3)
    flags.wait(0)
    newcomer = cluster.start(late)
    flags.wait(1)
    newcomer.signal(signal.SIGSTOP)
    flags.set(2)
    assert results_unless_killed(founders) == [2, 2]
    newcomer.signal(signal.SIGCONT)
    newcomer.result()


def test_a_replica_may_do_a_task_alone_and_end_the_run_alone(cluster, store):
    def main(_):
        loop = Loop(store)
        loop.train(1)
        if loop.job.rank == 1:
            assert loop.job.evaluate(DataLoader(Stream(), batch_size=10), len) == [10, 10, 9]
        loop.train(3 if loop.job.rank == 2 else STEPS)
        loop.job.finish()
        return loop.step, loop.job.gather("steps", loop.step)

    assert cluster.run_ranks(main, 3) == [(3, [3, 3, 3])] * 3


def test_a_task_of_one_replica_does_not_shift_the_tasks_of_all(cluster, store):
    def main(_):
        job = Loop(store).job
        job.finish()
        if job.rank == 0:
            job.once("save", lambda: None)
        sums = [job.evaluate(DataLoader([n] * 6, 2), sum) for n in (1, 2)]
        return torch.tensor(sums).tolist(), job.gather("ranks", job.rank)

    assert cluster.run_ranks(main, 3) == [([[2] * 3, [4] * 3], [0, 1, 2])] * 3


def test_the_next_run_waits_for_a_replica_that_saves_alone(cluster):
    def main(world):
        for _ in range(2):
            job = Job(world)
            job.join({})
            job.start(DataLoader(SAMPLES))
            job.finish()
            if job.rank == 0:
                job.once("save", lambda: None)
        return job.gather("ranks", job.rank), world.epoch

    assert cluster.run_world(main, 2) == [([0, 1], 0)] * 2


@pytest.mark.parametrize(("devices", "size"), [(3, 2), (2, 3)], ids=["fewer", "more"])
def test_buffers_are_those_of_device_0_with_any_number_of_replicas(cluster, devices, size):
    batches = torch.cat([SAMPLES, -SAMPLES])[: 8 * devices].split(2)

    def main(world):
        model, job = nn.BatchNorm1d(6).double(), Job(world)
        ddp = job.join({"model": model}).ddp(model)
        job.initial_size = devices
        job.start(DataLoader(torch.cat(batches), batch_size=2), accumulation=2)

        def attempt(share):
            for batch in share.backward_passes(ddp):
                ddp(batch.inputs).sum().backward()
            return job.sum([sum(each.fraction for each in share.batches)])

        for step in range(2):
            assert job.run(step, attempt) == [pytest.approx(2)]
        job.finish()
        return model.num_batches_tracked.item(), model.running_mean.tolist()

    def of_device_0():
        model = nn.BatchNorm1d(6).double()
        for batch in batches[::devices]:
            model(batch)
        return model.running_mean.tolist()

    assert cluster.run_world(main, size) == [(4, pytest.approx(in_subprocess(of_device_0)))] * size


def test_a_drained_replica_exits_and_the_others_go_on(cluster, store, weights):
    def main(index):
        loop = Loop(store, drain_on=signal.SIGUSR1)
        if index:
            return loop.finish()
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(SystemExit) as caught:
            loop.train()
        return caught.value.code, loop.step

    assert cluster.run_ranks(main, 3) == [(0, 1), weights, weights]


def test_a_job_says_what_it_lacks(monkeypatch):
    with pytest.raises(ValueError, match="start the script with `multiworld run"):
        Job()
    monkeypatch.setenv("MULTIWORLD_STORE", "127.0.0.1:1")
    with pytest.raises(TypeError, match="unexpected keyword argument 'timeout'"):
        Job(timeout=3)
    with pytest.raises(TypeError, match=r"world must be a multiworld\.World"):
        Job("name")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="a replica must be one process"):
        Job()
