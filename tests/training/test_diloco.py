"""DiLoCo without faults: its results, its traffic and its arguments."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import multiworld as mw
from multiworld.training import Replicas, Sampler
from multiworld.training._diloco.quantization import BLOCK, dequantize, quantize

from clients.settings import forked
from harness import Flags, free_address, until
from training.diloco import (
    LOCAL_SGD,
    OVERLAPPING,
    PLAIN,
    STREAMING,
    Method,
    Reference,
    weights,
)
from training.runs import Net, apply, batch, fault_free, loss_of, solo_world, train, training_state
from training.streams import Sharded
from training.unattended import logged


@pytest.mark.parametrize(
    ("method", "steps", "tolerance"),
    [
        (PLAIN, 8, 1e-9),
        (LOCAL_SGD, 10, 1e-9),
        (Method(every=5, fragments=3), 14, 1e-9),
        (STREAMING, 13, 1e-9),
        (OVERLAPPING, 20, 1e-9),
        (Method(fragments=2, delay=2, bits=8), 11, 3e-3),
    ],
    ids=repr,
)
def test_a_run_equals_the_papers_algorithm(cluster, method, steps, tolerance):
    def main(world):
        replicas, model = method.start(world, Net(seed=world.rank))
        assert train(replicas, model, steps) == [(step, 3, True) for step in range(steps)]
        return weights(model)

    Reference(method, 3, steps).check(cluster.run_world(main, 3), tolerance)


@pytest.mark.parametrize("dimensions", ["shard", ("replicate", "shard")], ids=str)
def test_fsdp2_replicas_with_uneven_shares_and_evaluations(cluster, store, dimensions):
    def main(rank):
        _, replicas, model = STREAMING.start_sharded(store, rank, 2, dimensions)
        for step in replicas.steps(10):
            replicas.state["optimizer"].zero_grad()
            loss_of(model(batch(step)[replicas.share(11)])).backward()
            assert replicas.commit()
            apply(replicas.state)
            with torch.no_grad():
                model(batch(0))  # The root's parameters now stay gathered.
        model.reshard()
        return weights(model)

    Reference(STREAMING, 2, 10, shards=2).check(cluster.run_ranks(main, 4))


@forked
def test_local_sgd_on_one_replica_is_plain_training():
    expected = fault_free(7)
    replicas, model = Method(every=3, has_outer=False).start(solo_world())
    train(replicas, model, 7)
    assert weights(model) == pytest.approx(expected[: len(weights(model))], abs=1e-12)


@pytest.mark.parametrize("method", [PLAIN, STREAMING], ids=repr)
def test_every_loop_ends_with_equal_models(cluster, method):
    def main(world):
        replicas, model = method.start(world)
        train(replicas, model, 4)
        first = weights(model)
        assert train(replicas, model, 4) == []
        assert weights(model) == first
        train(replicas, model, None, is_over=lambda step: step == 10)
        train(replicas, model, replicas.step)  # Ends a loop that was left by `break`.
        return weights(model)

    Reference(method, 2, 10, loop_ends=(4,)).check(cluster.run_world(main, 2))


def test_ending_a_loop_just_after_a_round_adds_no_outer_step(cluster):
    def main(world):
        replicas, model = Method(bits=8).start(world)
        train(replicas, model, None, is_over=lambda step: step == 4)
        before = weights(model)
        train(replicas, model, 4)
        return weights(model) == before

    assert cluster.run_world(main, 2) == [True, True]


@pytest.mark.parametrize(("method", "last"), [(PLAIN, 7), (Method(delay=3), 9)], ids=repr)
def test_between_rounds_no_step_waits_for_another_replica(cluster, method, last):
    arrived, held = Flags(), 4 + method.delay

    def main(world):
        (replicas, model), calls = method.start(world), {}

        def at(point, step):
            calls[step] = world.stats()["operations"]
            if (world.rank, point, step) == (0, "commit", last):
                arrived.set()
            if (world.rank, point, step) == (1, "start", held):
                arrived.wait()

        train(replicas, model, 12, at)
        assert calls[0] == calls[3]
        return weights(model)

    Reference(method, 2, 12).check(cluster.run_world(main, 2))


def test_a_delayed_round_moves_its_data_during_the_steps(cluster):
    def main(world):
        replicas, model = Method(delay=3).start(world, Net(width=4096))
        size, received = 8 * len(weights(model)), []

        def at(*here):
            if here == ("start", 0):
                received.append(world.stats()["bytes_received"])
            if here == ("start", 4):
                until(lambda: world.stats()["bytes_received"] - received[0] >= size)

        train(replicas, model, 8, at)

    cluster.run_world(main, 2)


def test_eight_bits_send_under_three_tenths_of_the_bytes(cluster):
    def main(world):
        sent = []
        for bits in None, 8:
            replicas = Replicas(world)
            model = replicas.diloco(nn.Linear(200, 100), every=1, bits=bits)
            for step in replicas.steps(3):
                if step == 0:
                    before = world.stats()["bytes_sent"]
                model.weight.data += torch.randn(100, 200)
                replicas.commit()
            sent.append(world.stats()["bytes_sent"] - before)
        return sent[1] / sent[0]

    assert all(0.25 < ratio < 0.3 for ratio in cluster.run_world(main, 4))


@forked
def test_quantization_errs_by_at_most_half_a_level_of_each_block():
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.tensor([0, 1e-30, 1e-6, 1, 1e30])[:, None]
    values = torch.randn(3, 5, BLOCK, generator=generator) * magnitudes
    errors = (dequantize(quantize(values)) - values).abs()
    assert (errors <= values.abs().amax(-1, keepdim=True) / 253.9).all()


@pytest.mark.parametrize("bits", [None, 8])
def test_parameters_of_any_dtype_and_layout_and_tied_ones(cluster, bits):
    def main(world):
        dtypes = torch.bfloat16, torch.float16, torch.float32, torch.complex64
        tensors = [torch.zeros(2, 3, dtype=each).t() for each in dtypes]
        model = nn.ParameterList([*tensors, torch.zeros(()), torch.zeros(0)])
        model.append(model[2])
        replicas = Replicas(world)
        replicas.diloco(model, every=2, fragments=2, bits=bits)
        for _ in replicas.steps(5):
            assert replicas.commit()
            for each in model.parameters():
                each.data += 1 + 2 * world.rank
        return [x for each in model for x in each.flatten().tolist()]

    first, second = cluster.run_world(main, 2)
    assert first == second == pytest.approx([10] * 31, abs=0.1 if bits else 0)


def test_frozen_parameters_are_not_sent_and_stay_and_unfrozen_ones_are_averaged(cluster):
    def main(world):
        model = Net(width=4096)
        model.first.requires_grad_(False)
        model.second.requires_grad_(False)
        (replicas, _), seen = Method(every=2, delay=1).start(world, model), {}

        def at(point, step):
            if point == "start":
                seen[step] = world.stats()["bytes_sent"], model.last.weight.clone()
                model.first.requires_grad_(step >= 4)
                model.last.requires_grad_(step < 5)

        with logged() as warnings:
            train(replicas, model, 11, at)
        assert not warnings
        assert seen[3][0] - seen[0][0] < 4096
        assert seen[7][1].equal(model.last.weight)
        assert not model.first.weight.equal(Net(width=4096).first.weight)
        return weights(model)

    first, second = cluster.run_world(main, 2)
    assert first == second


def test_a_skip_is_local_and_buffers_are_local_until_the_end(cluster):
    def main(world):
        model = nn.Sequential(nn.BatchNorm1d(6, affine=False).double(), Net())
        model.register_buffer("constant", torch.ones(1).expand(3))
        replicas, _ = PLAIN.start(world, model)
        scaler = replicas.state["scaler"] = torch.amp.GradScaler("cpu")
        optimizer, commits = replicas.state["optimizer"], []
        for step in replicas.steps(6):
            optimizer.zero_grad()
            scaler.scale(loss_of(model(batch(step)[replicas.share(11)]))).backward()
            scaler.unscale_(optimizer)
            commits.append(replicas.commit(ok=(world.rank, step) != (1, 2)))
            if commits[-1]:
                scaler.step(optimizer)
                scaler.update(2.0 ** (world.rank + 1))
            count = model[0].num_batches_tracked.item()
        assert commits == [(world.rank, step) != (1, 2) for step in range(6)]
        assert (count, scaler.get_scale()) == (6 - world.rank, 2.0 ** (world.rank + 1))
        assert (replicas.stats()["skips"], replicas.stats()["heals"]) == (world.rank, 0)
        return {key: value.tolist() for key, value in model.state_dict().items()}

    first, second = cluster.run_world(main, 2)
    assert first == second
    assert first["0.num_batches_tracked"] == 6


def test_one_shard_skips_a_step_for_its_replica_alone(cluster, store):
    def main(rank):
        _, replicas, model = PLAIN.start_sharded(store, rank, 2)
        commit = replicas.commit
        replicas.commit = lambda: commit((replicas.rank, rank % 2, replicas.step) != (1, 0, 2))
        skips = [step for step, _, committed in train(replicas, model, 5) if not committed]
        assert skips == [2] * replicas.rank
        return weights(model)

    Reference(PLAIN, 2, 5, skips=[(1, 2)], shards=2).check(cluster.run_ranks(main, 4))


@pytest.mark.parametrize("is_stream", [False, True])
def test_batches_give_each_sample_once_without_communicating(cluster, is_stream):
    def main(world):
        replicas, seen, calls = Replicas(world), [], []
        replicas.diloco(nn.Linear(1, 1), every=3)
        dataset = TensorDataset(torch.arange(25), torch.arange(25))
        loader = DataLoader(dataset, batch_sampler=Sampler(dataset, 6))
        if is_stream:
            loader = DataLoader(Sharded([10, 15]), batch_size=6)
            with pytest.raises(ValueError, match="partitions must be 1 after diloco"):
                replicas.batches(loader, partitions=2)
        for samples, _ in replicas.batches(loader, 2):
            assert replicas.commit()
            seen += samples.tolist()
            calls.append(world.stats()["operations"])
        assert calls[0] == calls[2] < calls[3]
        assert replicas.step == 10
        return seen

    seen = sorted(sample for each in cluster.run_world(main, 2) for sample in each)
    assert len(seen) == 50
    assert seen == sorted(2 * list(set(seen)))


def test_the_slowest_replica_is_named_after_a_round(cluster):
    address = free_address()

    def main(rank):
        replicas, model = PLAIN.start(mw.create_world("dp", rank, 2, address, label=f"r{rank}"))
        end_work = replicas._stats.end_work
        replicas._stats.end_work = lambda waited: end_work(waited) + 3600 * rank
        train(replicas, model, 5)
        return replicas.stats()

    for stats in cluster.run_ranks(main, 2):
        assert (stats["steps"], stats["drops"], stats["slowest"]) == (5, 0, "r1")


@forked
def test_a_fake_world_runs_one_replica_and_nothing_keeps_its_memory():
    gc.disable()
    world = mw.create_world("dry", 1, 4, None, transport="fake")
    replicas, model = Method(fragments=2, delay=2, bits=8).start(world)
    assert train(replicas, model, 9) == [(step, 4, True) for step in range(9)]
    progress = weakref.ref(replicas._progress)
    del replicas
    assert progress() is None


@forked
def test_bad_arguments_are_refused_and_change_nothing():
    replicas, model = Replicas(solo_world()), Net()
    for options, kind, message in [
        ({"every": 0}, ValueError, "every must be"),
        ({"every": 1.5}, TypeError, "every must be"),
        ({"fragments": 0}, ValueError, "fragments must be"),
        ({"fragments": 9}, ValueError, "fragments must be at most every, 8"),
        ({"fragments": 7}, ValueError, "number of parameter tensors, 6"),
        ({"delay": -1}, ValueError, "delay must be"),
        ({"delay": 8}, ValueError, "delay must be less than every, 8"),
        ({"bits": 4}, ValueError, "bits must be 8 or None"),
        ({"bits": "8"}, TypeError, "bits must be"),
        ({"outer": torch.optim.SGD}, TypeError, "outer must be a torch.optim.Optimizer"),
        ({"outer": torch.optim.SGD(Net().parameters())}, ValueError, "the model's own parameters"),
    ]:
        with pytest.raises(kind, match=message):
            replicas.diloco(model, **{"every": 8} | options)
    assert replicas.diloco(model, every=8) is model
    for wrap in replicas.ddp, lambda other: replicas.diloco(other, every=8):
        with pytest.raises(ValueError, match="the only model of a run"):
            wrap(Net())

    replicas = Replicas(mw.create_world("other", 0, 1, dist.HashStore()))
    replicas.batches(DataLoader(Sharded([4, 4]), batch_size=2))
    with pytest.raises(RuntimeError, match=r"call diloco\(\) before batches\(\)"):
        replicas.diloco(model, every=8)
    replicas.ddp(Net())
    with pytest.raises(ValueError, match="cannot be used beside them"):
        replicas.diloco(model, every=8)


@forked
def test_skip_after_and_the_inner_optimizer_as_outer_are_refused():
    with solo_world() as world, pytest.raises(ValueError, match="skip_after cannot be used"):
        PLAIN.start(world, skip_after=2)

    replicas = Replicas(solo_world(), training_state(model := Net()))
    replicas.diloco(model, every=2, outer=replicas.state["optimizer"])
    with pytest.raises(RuntimeError, match="only a round may step it"):
        train(replicas, model, 1)
    assert weights(model) == weights(Net())


@forked
def test_an_outer_optimizer_can_serve_another_run_while_the_first_still_exists():
    model, runs = Net(), []
    outer = torch.optim.SGD(model.parameters(), 0.7)
    for _ in range(2):
        with solo_world() as world:
            runs.append(replicas := Replicas(world, training_state(model)))
            train(replicas, replicas.diloco(model, every=2, outer=outer), 2)
    assert [each.step for each in runs] == [2, 2]


@forked
def test_a_trained_parameter_outside_the_model_is_refused():
    replicas, model = PLAIN.start(solo_world())
    scale = replicas.state["scale"] = nn.Parameter(torch.ones(()))
    replicas.state["optimizer"].add_param_group({"params": [scale]})
    with pytest.raises(ValueError, match=r"state\['scale'\] has a gradient in step 0"):
        train(replicas, lambda x: scale * model(x), 1)
