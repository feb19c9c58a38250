"""Runs every Python sample of the manual as it stands, and checks what it says it does."""

import contextlib
import http.client
import io
import itertools
import logging
import os
import re
import signal
import sys
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # Optimizers import it. Once here is faster than in every forked rank.
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import multiworld as mw
from multiworld._extension import C
from multiworld.training import Replicas

from docs.manual import PAGES, Sample, blocks
from harness import Flags, die, free_port, results, until

# Runs before each sample.
COVERED = {("concepts.md", Sample("concepts.md", "import torch\n").text)}


def runs(page, *markers):
    """Passes a test the samples that contain these markers as `samples`, the first as `sample`."""
    found = [Sample(page, marker) for marker in markers]
    COVERED.update((page, sample.text) for sample in found)
    return pytest.mark.parametrize("samples", [found], ids=[page], indirect=True)


@pytest.fixture
def samples(request):
    port = free_port()
    for sample in request.param:
        sample.use_port(port)
    return request.param


@pytest.fixture
def sample(samples):
    return samples[0]


def test_every_sample_is_run():
    assert {(page, code) for page in PAGES for code in blocks(page, "python")} == COVERED


def as_if_launched(port, rank, size):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": rank, "WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})


@runs("README.md", "workers")
@pytest.mark.parametrize("victim", [0, 2])
def test_the_workers_outlive_any_one(cluster, tmp_path, sample, victim):
    logs = [tmp_path / str(rank) for rank in range(3)]

    def main(rank):
        sys.argv[1:] = [str(rank)]
        with logs[rank].open("w", buffering=1) as log, contextlib.redirect_stdout(log):
            sample.run()

    def all_printed(line):
        return all(log.exists() and line in log.read_text() for log in logs)

    assert len([line for line in sample.text.splitlines() if line]) <= 10
    workers = cluster.start_ranks(main, 3)
    until(lambda: all_printed("3 workers\n"))
    workers[victim].kill()
    del logs[victim]
    until(lambda: all_printed("2 workers\n"))


@runs("tutorial.md", "world.waiting")
def test_the_tutorial_prints_what_it_says(cluster, tmp_path, sample):
    formed, killed, rejoined, frozen, _ = blocks("tutorial.md", "text")

    def main(label):
        sys.argv[1:] = [label]
        sys.stdout = (tmp_path / label).open("w", buffering=1)
        with pytest.raises(mw.EvictedError):
            sample.run()

    def await_output(log, text):
        until(lambda: log.exists() and log.read_text().count("\n") >= text.count("\n"))
        assert log.read_text() == text, log.name

    def expect(**outputs):
        for label, text in outputs.items():
            await_output(tmp_path / label, text)

    cluster.start_store(sample.address)
    _, bob, cat = (cluster.start(main, label) for label in ("ann", "bob", "cat"))
    expect(ann=formed, bob=formed, cat=formed)
    cat.kill()
    expect(ann=formed + killed, bob=formed + killed)
    (tmp_path / "cat").unlink()
    cluster.start(main, "cat")
    expect(ann=formed + killed + rejoined, bob=formed + killed + rejoined, cat=rejoined)
    bob.signal(signal.SIGSTOP)
    expect(ann=formed + killed + rejoined + frozen, cat=rejoined + frozen)
    bob.signal(signal.SIGCONT)
    bob.result()


@runs("tutorial.md", "Replicas(")
def test_the_tutorials_losses_survive_a_death(cluster, tmp_path, sample):
    store, log = cluster.start_store(), tmp_path / "log"
    assert sample.text.count("time.sleep(0.1)") == 1

    def main(index):
        os.environ.update(MULTIWORLD_STORE=store, MULTIWORLD_INITIAL_SIZE="3")
        sys.stdout = log.open("a", buffering=1)
        sample.text = sample.text.replace("time.sleep(0.1)", "pause(step)")
        return sample.run(pause=lambda step: (index, step) == (2, 150) and die())["replicas"].size

    assert results(cluster.start_ranks(main, 3)[:2]) == [2, 2]
    assert log.read_text() == blocks("tutorial.md", "text")[-1]


@runs("concepts.md", "new_group")
def test_the_drop_in(cluster, sample):
    def main(rank):
        as_if_launched(sample.port, rank, 3)
        world = sample.run().get("world")
        dist.barrier()
        return world and (world.rank, world.size)

    assert cluster.run_ranks(main, 3) == [(0, 2), None, (1, 2)]


@runs("concepts.md", "create_world")
def test_creating_a_world(cluster, sample):
    def main(rank):
        return sample.run(rank=rank, size=2, tensor=torch.ones(1))["tensor"].item(), mw.worlds()

    assert cluster.run_ranks(main, 2) == [(2, [])] * 2


def test_only_the_world_knows_its_rank_without_a_default_group(cluster):
    def main(world):
        with pytest.raises(ValueError, match="Default process group has not been initialized"):
            dist.get_rank(world.group)
        return world.rank, dist.get_world_size(world.group)

    assert cluster.run_world(main, 1) == [(0, 1)]


@runs("configuration.md", "pg_options")
def test_options_and_what_a_subgroup_inherits(cluster, sample):
    def main(rank):
        as_if_launched(sample.port, rank, 2)
        sample.run()
        plain = dist.new_group(timeout=timedelta(seconds=70))
        with_options = dist.new_group(pg_options=mw.Options(min_size=2))
        dist.barrier(plain)
        settings = [mw.world_of(each)._settings for each in (None, plain, with_options)]
        return [(each.transport, each.heartbeat_timeout, each.timeout) for each in settings]

    assert cluster.run_ranks(main, 2) == [[("tcp", 2, 1800), ("tcp", 2, 70), ("auto", 5, 1800)]] * 2


@runs("monitoring.md", "logging")
def test_logs(cluster, capfd, sample):
    def main():
        logging.root.handlers.clear()  # Pytest's handlers would make basicConfig do nothing.
        sample.run()
        mw.create_world("w", 0, 1, dist.HashStore()).abort("a drill")
        C.stop_callbacks()

    cluster.start(main).result()
    assert " multiworld INFO world 'w' broke in epoch 0" in capfd.readouterr().err


@runs("troubleshooting.md", "stats()")
def test_the_last_operations(cluster, sample):
    def main(world):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            sample.run(world=world, tensor=torch.ones(1 + world.rank))
        return output.getvalue().splitlines()

    for rank, (error, last) in enumerate(cluster.run_world(main, 2)):
        assert "but rank 1 called" in error
        assert re.fullmatch(rf"all_reduce\(float32\[{1 + rank}\].*: failed", last)


@runs("monitoring.md", "Collector")
def test_serving_metrics(cluster, sample):
    def main(world):
        sample.run()
        with contextlib.closing(http.client.HTTPConnection(sample.address)) as client:
            client.request("GET", "/metrics")
            return client.getresponse().read().decode()

    assert 'multiworld_size{world="test"} 1.0' in cluster.run_world(main, 1)[0]


@runs("membership.md", "join_world")
def test_the_loop_that_shrinks_and_grows(cluster, sample):
    seen = Flags(5)

    def main(_):
        sample.run(work=lambda world: seen.set(world.size))

    cluster.start_store(sample.address)
    members = cluster.start_ranks(main, 3)
    seen.wait(3)
    members[0].kill()
    seen.wait(2)
    cluster.start_ranks(main, 2)
    seen.wait(4)


@runs("asyncio.md", "Channel")
def test_asyncio(cluster, sample):
    def main(rank):
        names = sample.run(rank=rank, tensor=torch.ones(1), tokens=torch.arange(rank + 1))
        return names["tensor"].item(), names["reply"]["tokens"].tolist()

    assert cluster.run_ranks(main, 2) == [(2, [0, 1]), (2, [0])]


@runs("migration.md", "WorldManager")
def test_pymultiworld(cluster, sample):
    def main(rank):
        return sample.run(rank=rank, tensor=torch.ones(1))["tensor"].item()

    assert cluster.run_ranks(main, 2) == [2, 2]


@runs("serving.md", "import serve", "import Client")
def test_a_pipeline(cluster, samples):
    worker, client = samples
    cluster.start_store(worker.address)

    def work(stage):
        worker.run(stage=stage, fn=lambda request: {"tokens": 10 * request["tokens"] + stage})

    def call():
        return client.run(tokens=torch.tensor(7))["answer"]["tokens"].item()

    workers = cluster.start_ranks(work, 3)
    assert cluster.start(call).result() == 7012
    for each in workers:
        each.signal(signal.SIGTERM)
        each.result()


@runs("generation.md", "import serve", "import BlockingClient")
def test_a_session_of_streams(cluster, samples):
    worker, client = samples
    cluster.start_store(worker.address)
    cluster.start(lambda: worker.run(next_token=sum))
    replies = cluster.start(lambda: client.run(prompts=[[1], [2]])["replies"]).result()
    assert replies == [[1, 2, 4], [10, 20, 40]]


@runs("gpu.md", "synchronize")
def test_the_gpu_sample_with_the_cpu_for_its_device(cluster, sample):
    def main(rank):
        sample.text = sample.text.replace('"cuda:2"', '"cpu"')
        names = sample.run(rank=rank, size=2, store=sample.address, tensor=torch.ones(1))
        return names["tensor"].item()

    assert cluster.run_ranks(main, 2) == [2, 2]


@runs("testing.md", '"dry"', "run_ranks")
def test_the_tools_for_tests(cluster, samples):
    def main():
        model = nn.Linear(4, 2048)
        tools = {"fully_shard": fully_shard, "pytest": pytest}
        batch = torch.ones(4)
        samples[0].run(model=model, batch=batch, train_step=lambda _: model(batch), **tools)
        samples[1].run()
        return model.weight.grad.to_local().shape

    assert cluster.start(main).result() == (2, 4)


@runs("torch.md", "as_default", "fully_shard", "mw.checkpoint")
def test_torchs_clients(cluster, tmp_path, samples):
    def main(world):
        tools = {"distribute_tensor": distribute_tensor, "Shard": Shard, "fully_shard": fully_shard}
        names = {"world": world, "tensor": torch.arange(4), "model": nn.Linear(4, 4), **tools}
        for sample in samples:
            names = sample.run(**names | {"step": 3, "folder": tmp_path})
        saved = set(names["future"].result().state_dict_metadata)
        return names["weights"].to_local().item(), names["model"].weight.to_local().shape, saved

    keys = {"model.weight", "model.bias", "step"}
    assert cluster.run_world(main, 4) == [(rank, (2, 4), keys) for rank in range(4)]


def regression():
    """The objects that the training samples assume. The optimal weights are all 1."""
    torch.manual_seed(0)
    model, x = nn.Linear(2, 1, bias=False), torch.randn(512, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    dataset = TensorDataset(x, x.sum(1, keepdim=True))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 500),
        "loss_fn": nn.functional.mse_loss,
        "dataset": dataset,
        "global_batch": lambda step: dataset[step % 64 :: 64],
    }


def has_learnt(names):
    return torch.allclose(names["model"].weight, torch.ones(1, 2), atol=0.01)


@runs("training.md", "replicas.share")
def test_training_through_a_death(cluster, sample):
    def main(rank):
        names = regression()
        batch = names["global_batch"]
        names["global_batch"] = lambda step: die() if (rank, step) == (2, 9) else batch(step)
        names = sample.run(**names)
        return names["replicas"].step, names["replicas"].size, has_learnt(names)

    cluster.start_store(sample.address)
    assert results(cluster.start_ranks(main, 3)[:2]) == [(1000, 2, True)] * 2


@runs("diloco.md", "replicas.diloco")
def test_diloco(cluster, sample):
    def main(world):
        names = sample.run(**regression(), world=world)
        return has_learnt(names), names["model"].weight.tolist()

    first, second = cluster.run_world(main, 2)
    assert first == second
    assert first[0]


@runs("shards.md", "Shards(")
def test_shards_through_a_death(cluster, sample):
    def main(rank):
        names = regression()
        batch = names["global_batch"]
        names["global_batch"] = lambda step: die() if (rank, step) == (2, 15) else batch(step)
        shards = sample.run(**names, Model=lambda: nn.Linear(2, 1, bias=False))["shards"]
        weights = shards.state["model"].weight.full_tensor()
        return shards.step, shards.size, torch.allclose(weights, torch.ones(1, 2), atol=0.05)

    cluster.start_store(sample.address)
    assert results(cluster.start_ranks(main, 3)[:2]) == [(100, 2, True)] * 2


@runs("data.md", "Sampler(")
def test_loading_data(cluster, sample):
    def main(world):
        names, replicas = regression(), Replicas(world)
        ddp = replicas.ddp(names["model"])
        names = sample.run(**names, replicas=replicas, ddp=ddp, DataLoader=DataLoader)
        return replicas.step, len(names["x"]), has_learnt(names)

    assert cluster.run_world(main, 2) == [(20, 128, True)] * 2


@runs("data.md", "StatefulDataLoader(")
def test_reading_a_stream(cluster, sample):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(regression()["dataset"])

    def main(world):
        names, replicas = regression(), Replicas(world)
        ddp = replicas.ddp(names["model"])
        names = sample.run(**names, replicas=replicas, ddp=ddp, stream=Stream())
        return replicas.step, len(names["x"]), has_learnt(names)

    assert cluster.run_world(main, 2) == [(20, 128, True)] * 2


@runs("unattended.md", "dcp.save")
def test_resuming_from_a_checkpoint(cluster, tmp_path, sample):
    def run(latest):
        os.chdir(tmp_path)
        names, steps = regression(), []
        state = {key: names[key] for key in ("model", "optimizer", "scheduler")}
        replicas = Replicas(mw.create_world("dp", 0, 1, dist.HashStore()), state)

        def forward_and_backward(step):
            steps.append(step)
            x, y = names["global_batch"](step)
            names["optimizer"].zero_grad()
            names["loss_fn"](names["model"](x), y).backward()

        own = {"replicas": replicas, "latest": latest, "forward_and_backward": forward_and_backward}
        sample.run(**names, **own)
        return steps[0], names["model"].weight.tolist(), names["scheduler"].last_epoch

    first, *outcome = cluster.start(run, None).result()
    assert (first, *cluster.start(run, "step-900").result()) == (0, 900, *outcome)


@runs("unattended.md", "step_timeout", "step-00000300")
def test_an_unattended_run_is_not_repeated_and_torch_loads_its_result(cluster, tmp_path, samples):
    def run():
        os.chdir(tmp_path)
        world, evaluations = mw.create_world("dp", 0, 1, dist.HashStore()), []
        names = samples[0].run(**regression(), world=world, evaluate=evaluations.append)
        return len(evaluations), has_learnt(names), has_learnt(samples[1].run(**regression()))

    assert [cluster.start(run).result() for _ in range(2)] == [(3, True, True), (0, True, True)]


@runs("training.md", "replicas.hsdp")
def test_hsdp(cluster, sample):
    store, ports = cluster.start_store(), [free_port() for _ in range(3)]

    def main(port, rank):
        as_if_launched(port, rank, 4)
        os.environ.update(MULTIWORLD_STORE=store, MULTIWORLD_INITIAL_SIZE="3")
        tools = {"parallelize_module": parallelize_module, "fully_shard": fully_shard}
        model, plan = nn.Sequential(nn.Linear(4, 8)), {"0": ColwiseParallel()}
        own = {"device_type": "cpu", "model": model, "plan": plan}
        names = sample.run(Replicas=Replicas, **tools, **own)
        for _ in names["replicas"].steps(1):
            model(torch.ones(6, 4)[names["replicas"].share(6)]).sum().backward()
            assert names["replicas"].commit()
        return names["mesh"].shape, model[0].weight.grad.to_local().tolist()

    members = [cluster.start(main, *place) for place in itertools.product(ports, range(4))]
    assert results(members, 180) == [((3, 2, 2), [[1.0] * 4] * 2)] * 12


@runs("weights.md", "Publisher(", "Subscriber(")
def test_weights_reach_a_worker(cluster, samples):
    store, has_begun, seen = cluster.start_store(), Flags(), []

    def main(rank):
        def train_step(model):
            nn.init.constant_(model.bias, len(seen))
            seen.append(None)
            if len(seen) == 2:
                has_begun.wait()

        def generate(model):
            seen.append(model.bias.item())
            has_begun.set()

        steps = {"steps": 3, "train_step": train_step, "generate": generate}
        samples[rank].run(store=store, model=nn.Linear(1, 1), **steps)
        return seen

    assert cluster.run_ranks(main, 2)[1] in ([0, 2], [0, 1, 2])
