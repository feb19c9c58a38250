"""`ElasticStrategy` through deaths and joins, against Lightning's own DDP without any."""

import collections
import contextlib
import csv
import functools
import io
import os
import re
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint  # Loaded once here, not in every forked rank.
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

from multiworld.training import Checkpoints

from harness import Cluster, Flags, die, results, until
from launcher.launchers import Launcher
from training.runs import CommitLog, in_subprocess

pytest.importorskip("lightning")

from lightning.pytorch import callbacks, loggers, plugins

from integrations.lightning_runs import (
    SIZE,
    Counter,
    Faults,
    Module,
    await_newcomer,
    close_to,
    collate,
    elastic,
    kill,
    loader,
    outcome,
    run_stock,
    sentences,
    survivors,
    trainer_with,
    world_of_run,
)


@pytest.fixture
def store(cluster):
    return cluster.start_store()


def start(cluster, store, program, count=SIZE, **options):
    return cluster.start_ranks(lambda _: program(elastic(store, **options)), count)


def each_sample_once(count, epochs):
    return [(epoch, index) for epoch in range(epochs) for index in range(count)]


class Plateau(Module):
    def configure_optimizers(self):
        (optimizer,), schedulers = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9)
        return [optimizer], [*schedulers, {"scheduler": plateau, "monitor": "val_loss"}]


def rows_of(folder):
    (path,) = folder.glob("lightning_logs/*/metrics.csv")
    rows = csv.DictReader(path.read_text().splitlines())
    return [{key: float(value) for key, value in row.items() if value} for row in rows]


def test_a_run_that_loses_all_its_first_replicas_ends_as_the_stock_one(cluster, store, tmp_path):
    faults = Faults(
        kill("training", 1, 0),
        ("training", 3, 0, await_newcomer),  # It enters in the middle of the second epoch.
        kill("evaluation", 6, 0),
        kill("training", 10, 0),
    )

    def program(strategy, folder="elastic", at=faults, seed=0, **options):
        sys.stdout = io.StringIO()
        best = callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
        stopping = callbacks.EarlyStopping("val_loss", min_delta=9, patience=3)
        trainer = trainer_with(
            strategy,
            max_epochs=9,
            accumulate_grad_batches=3,
            gradient_clip_val=0.4,
            callbacks=[best, stopping, Counter(), callbacks.TQDMProgressBar()],
            logger=loggers.CSVLogger(tmp_path / folder),
            log_every_n_steps=1,
            num_sanity_val_steps=2,
            enable_checkpointing=True,
            enable_progress_bar=True,
            **options,
        )
        trainer.fit(module := Plateau(at, seed), loader(45, shuffle=True), loader(18))
        saved = torch.load(best.last_model_path)
        for name, value in module.state_dict().items():
            assert torch.equal(saved["state_dict"][name], value)
        names = sorted(os.listdir(best.dirpath)), os.path.basename(best.best_model_path)
        return outcome(trainer), names, sorted(module.seen), sys.stdout.getvalue()

    members = start(cluster, store, program)
    faults.wait_for(1)
    members += start(cluster, store, lambda strategy: program(strategy, seed=1), 1)
    ((numbers, names, seen, output),) = survivors(members, killed=3)
    expected, expected_names, *_ = run_stock(
        cluster, lambda strategy, **options: program(strategy, "stock", lambda *_: None, **options)
    )
    assert expected["epoch"] == 4
    assert numbers == close_to(expected)
    assert names == expected_names
    assert seen == each_sample_once(45, 4)
    assert rows_of(tmp_path / "elastic") == list(map(close_to, rows_of(tmp_path / "stock")))
    assert re.search(r"Epoch 3: 100%.* 8/8", output)
    assert "Epoch 2" not in output


def test_a_newcomer_repeats_a_step_with_lora_a_scaler_and_averaged_weights(cluster, store):
    peft = pytest.importorskip("peft")
    faults = Faults(("training", 5, 1, lambda: (await_newcomer(), die())))

    def program(strategy, at=faults, **options):
        module = Module(at)
        module.net = peft.get_peft_model(module.net, peft.LoraConfig(r=2, target_modules=["1"]))
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=3)
        average = callbacks.WeightAveraging()
        trainer = trainer_with(
            strategy,
            max_epochs=2,
            accumulate_grad_batches=2,
            precision=None,
            plugins=plugins.MixedPrecision("16-mixed", "cpu", scaler),
            callbacks=[Counter(), average],
            **options,
        )
        trainer.fit(module, loader(45))
        return outcome(trainer) | {"scale": scaler.get_scale()}

    members = start(cluster, store, program)
    faults.wait_for(0)
    members += start(cluster, store, program, 1)
    expected = run_stock(cluster, lambda strategy, **more: program(strategy, lambda *_: 0, **more))
    assert expected["scale"] < 2**19  # Some steps have overflowed.
    assert survivors(members, killed=1) == [close_to(expected, 1e-3)] * SIZE


def weights_by_hand(steps, accumulation=1):
    """Trains on lists of rounds, each a list of micro-batches. A missing step is skipped."""
    module = Module().double()
    (optimizer,), (schedule,) = module.configure_optimizers()
    for rounds in steps:
        optimizer.zero_grad()
        for index, batches in rounds:
            for samples in batches:
                weight = len(samples) / sum(map(len, batches)) / accumulation
                (module(collate(samples))[0] * weight * (1 + index / 10)).backward()
        optimizer.step()
        schedule["scheduler"].step()
    return weights_of(module)


def weights_of(module):
    return torch.cat([each.flatten() for each in module.parameters()]).tolist()


def cut(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def shuffled_steps(count, epochs):
    """One round for each step, in the order of torch's `DistributedSampler`."""
    dataset = sentences(count)
    for epoch in range(epochs):
        order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
        for index, part in enumerate(cut([dataset[each] for each in order], 2 * SIZE)):
            yield [(index, [part[device::SIZE] for device in range(min(SIZE, len(part)))])]


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        steps = cut(sentences(31), 12)
        steps = steps[info.id :: info.num_workers] if info else steps
        return (each for step in steps for each in step)


@pytest.mark.parametrize(("limit", "count", "workers"), [(None, 31, 0), (3, 18, 2)])
def test_a_stream_is_trained_on_once_by_fewer_and_by_more_replicas(
    cluster, store, limit, count, workers
):
    faults = Faults(
        kill("training", 1, 2),
        ("training", 2, 0, lambda: until(lambda: world_of_run().waiting > 1)),
    )

    def program(strategy):
        options = {"accumulate_grad_batches": 2, "limit_train_batches": limit}
        trainer = trainer_with(strategy, max_epochs=3, **options)
        trainer.fit(
            module := Module(faults), loader(Stream(), num_workers=workers), loader(Stream())
        )
        assert module.evaluated == list(range(31)) * 3
        return weights_of(module), sorted(module.seen)

    members = start(cluster, store, program)
    faults.wait_for(1)
    members += start(cluster, store, program, 2)
    steps = cut(list(enumerate(cut(cut(sentences(31)[:count], 2), SIZE))), 2)
    expected = close_to(in_subprocess(weights_by_hand, steps * 3, 2), 1e-10)
    assert survivors(members, killed=1) == [(expected, each_sample_once(count, 3))] * 4


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("epoch=0-step=2", {"max_epochs": 2}),
        ("epoch=0-step=4", {"max_epochs": 2}),
        ("epoch=0-step=4-v1", {"max_steps": 8}),
        ("cut", {"max_steps": 8}),
    ],
)
def test_a_run_resumes_from_a_checkpoint_at_the_next_sample(cluster, store, checkpoints, name, end):
    faults = Faults(("training", 6, 0, await_newcomer))

    def program(strategy):
        trainer = trainer_with(strategy, **end)
        module = Module(faults, seed=1).double()  # Lightning loads before it converts.
        trainer.fit(module, loader(20), loader(4), ckpt_path=checkpoints / f"{name}.ckpt")
        return weights_of(module), trainer.global_step, trainer.current_epoch

    members = start(cluster, store, program)
    faults.wait_for(0)
    members += start(cluster, store, program, 1)
    expected = close_to(in_subprocess(lambda: weights_by_hand(shuffled_steps(20, 2))), 1e-10)
    assert results(members) == [(expected, 8, 2)] * 4


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """From the middle of an epoch, its last batch, its end, and a run that `max_steps` ended."""
    folder = tmp_path_factory.mktemp("checkpoints")

    def program(strategy):
        savers = [
            callbacks.ModelCheckpoint(folder, save_top_k=-1, **options)
            for options in ({"every_n_train_steps": 2}, {"every_n_epochs": 1})
        ]
        trainer = trainer_with(strategy, max_steps=5, callbacks=savers, enable_checkpointing=True)
        trainer.fit(Module(), loader(20), loader(4))
        trainer.save_checkpoint(folder / "cut.ckpt")

    with contextlib.closing(Cluster()) as cluster:
        results(start(cluster, cluster.start_store(), program))
    return folder


def test_a_drained_run_goes_on_from_its_checkpoints(cluster, tmp_path):
    faults = Faults(*[("training", 1, rank, drain) for rank in range(SIZE)])

    def program(strategy, epochs):
        trainer = trainer_with(strategy, max_epochs=epochs, callbacks=Counter())
        try:
            trainer.fit(module := Module(faults), loader(20))
        except SystemExit as error:
            return error.code, trainer.global_step
        assert sorted(module.seen) == each_sample_once(20, epochs)
        assert trainer.callbacks[0].counts["epochs"] == epochs
        return weights_of(module)

    def run(epochs):
        options = {"checkpoints": Checkpoints(tmp_path), "drain_on": signal.SIGTERM}
        store = cluster.start_store()
        return results(start(cluster, store, lambda each: program(each, epochs), **options))

    assert run(1) == [(0, 2)] * SIZE
    for epochs in 1, 2:
        expected = in_subprocess(weights_by_hand, shuffled_steps(20, epochs))
        assert run(epochs) == [close_to(expected, 1e-10)] * SIZE


def drain():
    signal.raise_signal(signal.SIGTERM)


def test_a_step_that_costs_a_replica_is_skipped(cluster, store):
    faults = Faults(kill("training", 1, 1))

    def program(strategy):
        trainer = trainer_with(strategy, max_epochs=1)
        trainer.fit(module := Module(faults), loader(20))
        return weights_of(module), len(module.seen), trainer.global_step

    members = start(cluster, store, program, skip_after=1)
    steps = list(shuffled_steps(20, 1))
    steps[1] = []
    expected = close_to(in_subprocess(weights_by_hand, steps), 1e-10)
    assert survivors(members, killed=1) == [(expected, 14, 4)] * 2


def test_an_error_in_one_replica_costs_the_others_nothing(cluster, store, tmp_path):
    faults, has_ended = Faults(("training", 1, 1, lambda: 1 / 0)), Flags()

    def program(strategy):
        saver = callbacks.OnExceptionCheckpoint(tmp_path)
        trainer = trainer_with(strategy, max_epochs=1, callbacks=saver, enable_checkpointing=True)
        try:
            trainer.fit(module := Module(faults), loader(20))
        except ZeroDivisionError:
            return has_ended.wait()  # The others must not need this process to end.
        has_ended.set()
        return weights_of(module)

    expected = close_to(in_subprocess(weights_by_hand, shuffled_steps(20, 1)), 1e-10)
    assert [each for each in results(start(cluster, store, program)) if each] == [expected] * 2


def test_the_final_model_is_written_once_and_tested_although_rank_0_dies(cluster, store, tmp_path):
    log, has_died = CommitLog(tmp_path), Flags()

    class Files(plugins.TorchCheckpointIO):
        def save_checkpoint(self, *args, **options):
            if not has_died.is_set():
                has_died.set()
                die()
            super().save_checkpoint(*args, **options)
            log.write(os.getpid())

    def program(strategy):
        calls = []
        options = {"enable_checkpointing": True, "default_root_dir": tmp_path, "plugins": Files()}
        trainer = trainer_with(strategy, max_epochs=1, limit_test_batches=9, **options)
        trainer.fit(Module(lambda point, _: calls.append(point)), loader(20))
        (metrics,) = trainer.test(dataloaders=loader(25), ckpt_path="best", verbose=False)
        return metrics, calls.count("evaluation")

    def alone():
        module = Module.load_from_checkpoint(tmp_path / "checkpoints/epoch=0-step=4.ckpt")
        environment = plugins.environments.LightningEnvironment()
        return trainer_with("auto", plugins=environment).test(module, loader(18), verbose=False)[0]

    metrics, calls = zip(*survivors(start(cluster, store, program), killed=1), strict=True)
    assert len(log.read()) == 1
    assert list(metrics) == [close_to(in_subprocess(alone), 1e-5)] * 2
    assert sorted(calls) == [4, 5]


def test_all_stop_when_one_does_and_a_second_fit_goes_on_from_there(cluster, store):
    def program(strategy):
        def at(point, module):
            if (point, module.global_step, module.global_rank) == ("training", 1, 1):
                trainer.should_stop = True

        trainer = trainer_with(strategy, max_epochs=2)
        sampler = DistributedSampler(sentences(20), trainer.world_size, trainer.global_rank)
        trainer.fit(module := Module(at), loader(20, sampler=sampler))
        assert trainer.global_step == 2
        trainer.fit(module, loader(20, sampler=sampler), loader(20, sampler=sampler))
        assert sorted(module.seen) == each_sample_once(20, 2)
        assert module.evaluated == list(range(20)) * 2
        return weights_of(module), strategy.broadcast(trainer.global_rank, src=2)

    first, *others = results(start(cluster, store, program))
    assert others == [first] * 2
    assert first[1] == 2


class Hooked(Module):
    """It evaluates two loaders, and keeps results in a hook, or in an attribute."""

    def __init__(self, at, counts):
        super().__init__(at)
        self.counts, self.total, self.pairs = counts, 0, []

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.at("evaluation", self)
        self.total += self.counts * len(batch["indices"])
        self.log("largest", batch["indices"].max().float(), reduce_fx="max")
        return {"indices": batch["indices"], "place": (dataloader_idx, batch_idx)}

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx):
        assert torch.equal(outputs["indices"], batch["indices"])
        assert outputs["place"] == (dataloader_idx, batch_idx)
        self.pairs.extend((dataloader_idx, each) for each in batch["indices"].tolist())


@pytest.mark.parametrize("counts", [False, True], ids=["shared", "in an attribute"])
def test_hooks_see_every_batch_of_a_validation_in_the_middle_of_a_step(cluster, store, counts):
    faults = Faults(kill("evaluation", 1, 1))

    def program(strategy):
        options = {"accumulate_grad_batches": 2, "val_check_interval": 3, "max_time": {"days": 1}}
        trainer = trainer_with(strategy, max_epochs=1, **options)
        with warnings.catch_warnings(record=True) as caught:
            validation = [loader(9, shuffle=True), loader(5)]
            trainer.fit(module := Hooked(faults, counts), loader(20), validation)
        is_warned = any("results in self.total" in str(each.message) for each in caught)
        assert is_warned == (counts and trainer.is_global_zero)
        assert sorted(module.pairs) == [(0, i) for i in range(9)] + [(1, i) for i in range(5)]
        assert module.total == 14 * counts
        assert trainer.callback_metrics["largest/dataloader_idx_0"] == 8
        assert trainer.callback_metrics["largest/dataloader_idx_1"] == 4
        return weights_of(module)

    steps = cut([each for (each,) in shuffled_steps(20, 1)], 2)
    expected = close_to(in_subprocess(weights_by_hand, steps, 2), 1e-10)
    assert survivors(start(cluster, store, program), killed=1) == [expected] * 2


class Clipping(Module):
    def __init__(self, at):
        super().__init__(at)
        self.calls = collections.Counter()

    def on_before_backward(self, loss):
        self.calls["before"] += 1

    def on_after_backward(self):
        self.calls["after"] += 1
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)


def test_the_hooks_around_a_backward_see_each_step_once(cluster, store):
    faults = Faults(kill("training", 1, 2))

    def program(strategy, at=faults, **options):
        trainer_with(strategy, max_epochs=1, **options).fit(module := Clipping(at), loader(18))
        return weights_of(module), module.calls

    weights, calls = run_stock(cluster, lambda each, **more: program(each, lambda *_: 0, **more))
    assert survivors(start(cluster, store, program), killed=1) == [(close_to(weights), calls)] * 2


def test_a_broadcast_in_setup_reaches_all_and_newcomers_that_differ_leave_alone(cluster, store):
    faults = Faults(("training", 0, 0, lambda: until(lambda: world_of_run().waiting == 3)))

    def program(strategy, token="own", epochs=2):
        class Shares(Module):
            def setup(self, stage):
                self.token = strategy.broadcast("run" if self.global_rank == 1 else token, src=1)

        trainer = trainer_with(strategy, max_epochs=epochs)
        try:
            trainer.fit(module := Shares(faults), loader(12))
        except ValueError as error:
            return str(error)
        return module.token, trainer.global_step

    members = start(cluster, store, program)
    faults.wait_for(0)
    for options in {"token": "run"}, {}, {"token": "run", "epochs": 1}:
        members += start(cluster, store, functools.partial(program, **options), 1)
    *finished, without_token, shorter = results(members)
    assert finished == [("run", 4)] * 4
    assert "a newcomer cannot receive a broadcast made before training" in without_token
    assert "max_epochs is 1 here, but 2 there" in shorter


class Part(IterableDataset):
    def __init__(self, rank):
        self._rank = rank

    def __iter__(self):
        return iter(sentences(18)[self._rank :: SIZE])


@pytest.mark.parametrize("has_trained", [False, True], ids=["before training", "after it"])
def test_all_refuse_evaluation_data_that_are_split_by_rank(cluster, store, has_trained):
    def program(strategy):
        trainer, module = trainer_with(strategy, max_steps=1), Module()
        if has_trained:
            trainer.fit(module, loader(6))
        with pytest.raises(ValueError, match="other evaluation data than the others"):
            trainer.validate(module, loader(Part(trainer.global_rank)))

    results(start(cluster, store, program))


def test_multiworld_run_replaces_a_killed_replica(cluster, tmp_path):
    words = "--replicas=3", Path(__file__).with_name("lightning_script.py"), tmp_path
    launcher = Launcher(cluster, tmp_path, "a", words, {}, forks=True)
    assert launcher.status() == 0, launcher.stderr
    assert len(launcher.started) == 4
    assert launcher.stdout.count("finished step 8") == SIZE
    (path,) = tmp_path.glob("lightning_logs/*/checkpoints/*")
    weights = torch.cat([each.flatten() for each in torch.load(path)["state_dict"].values()])
    expected = in_subprocess(weights_by_hand, shuffled_steps(20, 2))
    assert weights.tolist() == close_to(expected, 1e-10)
    assert [row["step"] for row in rows_of(tmp_path) if "loss_step" in row] == list(range(8))
    assert "Epoch 1/1" in launcher.stdout
