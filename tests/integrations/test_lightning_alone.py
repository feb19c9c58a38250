"""What `ElasticStrategy` refuses, the loaders that it takes, and the names that it depends on."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
from torch.utils import data

from training.runs import in_subprocess, solo_world

pytest.importorskip("lightning")

import lightning
import torchmetrics
from lightning.pytorch import callbacks, loggers, plugins

from multiworld.integrations.lightning import ElasticStrategy, _private

from integrations.lightning_runs import Module, collate, loader, sentences, trainer_with


def module_with(**attributes):
    return type("Changed", (Module,), attributes)()


class OwnIteration(data.DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class OwnScaling(plugins.Precision):
    def pre_backward(self, tensor, module):
        return super().pre_backward(tensor * 2, module)


def step_twice(self, epoch, index, optimizer, closure):
    closure()
    optimizer.step(closure)


def running_accuracy(self, batch):
    loss, logits, targets = self(batch)
    self.accuracy.update(logits, targets)
    return loss * self.accuracy.compute()


# By the name in the error: options of the trainer, attributes of the module, and the data.
REFUSED = {
    "manual optimization": {"module": {"automatic_optimization": False}},
    "sync_batchnorm": {"sync_batchnorm": True},
    "reload_dataloaders_every_n_epochs": {"reload_dataloaders_every_n_epochs": 1},
    "a time as val_check_interval": {"val_check_interval": {"minutes": 1}},
    "dataloader_iter": {"module": {"training_step": lambda self, dataloader_iter: None}},
    "LBFGS": {
        "module": {"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters())}
    },
    "GradientAccumulationScheduler": {"callbacks": callbacks.GradientAccumulationScheduler({1: 2})},
    "StochasticWeightAveraging": {"callbacks": callbacks.StochasticWeightAveraging(0.1)},
    "LearningRateFinder": {"callbacks": callbacks.LearningRateFinder()},
    "a list as training data": {"data": [loader(4), loader(4)]},
    "OwnIteration as training data": {"data": OwnIteration(sentences(4), collate_fn=collate)},
    "without a loss": {"module": {"training_step": lambda self, batch: None}},
    "a collective": {"module": {"training_step": lambda self, batch: self.all_gather(batch)}},
    r"self.accuracy.compute\(\) inside a step": {"module": {"training_step": running_accuracy}},
    "calls its closure twice": {"module": {"optimizer_step": step_twice}},
    "a hook ends early": {"module": {"on_train_batch_start": lambda *_: -1}},
    "its own pre_backward": {"plugins": OwnScaling(), "precision": None},
    "a change of the loss": {"module": {"on_before_backward": lambda self, loss: loss.mul_(2)}},
    "a change of accumulating gradients": {
        "module": {"on_after_backward": lambda self: self.zero_grad()},
        "accumulate_grad_batches": 2,
    },
}


def test_what_cannot_work_is_refused_by_name_before_a_weight_has_changed():
    def main():
        for name, case in REFUSED.items():
            options = dict(case)
            module, batches = (
                module_with(**options.pop("module", {})),
                options.pop("data", loader(4)),
            )
            before = copy.deepcopy(module.double().state_dict())
            trainer = trainer_with(ElasticStrategy(solo_world()), max_epochs=2, **options)
            with pytest.raises(ValueError, match=f"ElasticStrategy does not support .*{name}"):
                trainer.fit(module, batches)
            torch.testing.assert_close(module.state_dict(), before)
        trainer = trainer_with(ElasticStrategy(solo_world()))
        assert len(trainer.predict(Module(), loader(4))) == 2
        with pytest.raises(ValueError, match="a DistributedSampler in predict"):
            trainer.predict(Module(), loader(4, sampler=data.DistributedSampler(range(4), 2, 0)))
        dist.init_process_group("multiworld", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(ValueError, match="torchmetrics with a default process group"):
            trainer_with(ElasticStrategy(solo_world())).test(Module(), loader(4))
        module, mesh = Module(), init_device_mesh("cpu", (1,))
        del module.accuracy, module.scores, module.correlation
        module.cut = torch.nn.Parameter(distribute_tensor(torch.ones(2), mesh, [Replicate()]))
        with pytest.raises(ValueError, match="tensor parallelism"):
            trainer_with(ElasticStrategy(solo_world()), max_epochs=1).fit(module, loader(4))

    in_subprocess(main)


def log_sum(module, **options):
    module.log("samples", 2.0, reduce_fx="sum", sync_dist=True, batch_size=2, **options)


def update_metric(module):
    module.accuracy.update(torch.tensor([1]), torch.tensor([1]))


def test_a_hook_around_a_training_batch_cannot_take_a_total_of_its_one_micro_batch():
    def fit(hook, action, validation=None):
        module = module_with(**{hook: lambda self, *_: action(self)})
        strategy = ElasticStrategy(world := solo_world())
        trainer = trainer_with(strategy, max_epochs=2, val_check_interval=1)
        trainer.fit(module, loader(4), validation)
        world.destroy()
        return trainer.global_step

    def main():
        for hook, action, name in [
            ("on_train_batch_end", log_sum, "sync_dist"),
            ("on_train_batch_start", lambda m: log_sum(m, on_step=False, on_epoch=True), "sync_"),
            ("on_before_backward", lambda m: m.all_gather(torch.ones(1)), "in on_before_backward"),
            ("on_train_batch_start", update_metric, "an update of self.accuracy"),
            ("on_train_batch_end", update_metric, "an update of self.accuracy"),
        ]:
            with pytest.raises(ValueError, match=f"does not support .*{name}"):
                fit(hook, action)
        assert fit("on_train_batch_end", lambda m: m.log("rate", 0.1), loader(2)) == 4
        assert fit("on_validation_batch_end", update_metric, loader(2)) == 4
        assert fit("on_train_epoch_end", update_metric, loader(2)) == 4

    in_subprocess(main)


def test_an_untested_release_and_a_counter_in_training_step_get_warnings(monkeypatch):
    def count(point, module):
        module.calls += 1

    def warnings_of(world, module):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer_with(ElasticStrategy(world), max_epochs=1).fit(module, loader(4))
        return " ".join(str(each.message) for each in caught)

    def main():
        text = warnings_of(world := solo_world(), Module())
        assert "is tested with" not in text
        assert "training_step changes" not in text
        monkeypatch.setattr(lightning, "__version__", "2.60.0")
        module = Module(count)
        module.calls = 0
        text = warnings_of(world, module)
        assert "tested with lightning 2.6, not with 2.60.0" in text
        assert text.count("training_step changes self.calls.") == 1
        assert module.calls == 2

    in_subprocess(main)


def test_bad_arguments_are_named(monkeypatch):
    with pytest.raises(ValueError, match="multiworld run"):
        ElasticStrategy()
    monkeypatch.setenv("MULTIWORLD_STORE", "127.0.0.1:1")
    with pytest.raises(TypeError, match="process_group_backend"):
        ElasticStrategy(process_group_backend="gloo")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="torchrun"):
        ElasticStrategy()


def test_a_checkpoint_of_other_batches_and_a_state_that_cannot_be_sent_are_refused(tmp_path):
    class Opaque(callbacks.Callback):
        def state_dict(self):
            return {"file": tmp_path}

    def main():
        world = solo_world()
        trainer = trainer_with(ElasticStrategy(world), max_epochs=3)
        trainer.fit(Module(), loader(2))
        trainer.save_checkpoint(path := tmp_path / "saved.ckpt")
        trainer = trainer_with(ElasticStrategy(world), max_epochs=4)
        with pytest.raises(ValueError, match="of epoch 3, but its step 3 lies in epoch 0"):
            trainer.fit(Module(), loader(20), ckpt_path=path)
        trainer = trainer_with(ElasticStrategy(solo_world()), max_epochs=1, callbacks=Opaque())
        with pytest.raises(TypeError, match=r"Opaque'\]\['file'\] is a PosixPath"):
            trainer.fit(Module(), loader(2))

    in_subprocess(main)


def test_the_loaders_settings_and_the_hooks_of_a_batch_apply():
    def trained_on(batches, **options):
        def before(self, batch, _):
            return batch | {"indices": batch["indices"] + 100}

        def after(self, batch, _):
            return batch | {"indices": batch["indices"] * 2}

        def configure_optimizers(self):
            estimates.append(self.trainer.estimated_stepping_batches)
            return Module.configure_optimizers(self)

        estimates = []
        hooks = {"on_before_batch_transfer": before, "on_after_batch_transfer": after}
        module = module_with(configure_optimizers=configure_optimizers, **hooks)
        options |= {"max_epochs": 1, "accumulate_grad_batches": 2}
        trainer = trainer_with(ElasticStrategy(world), **options)
        trainer.fit(module, batches)
        assert estimates == [trainer.global_step]
        return [index // 2 - 100 for _, index in module.seen]

    def main():
        nonlocal world
        world, unshuffled = solo_world(), {"use_distributed_sampler": False}
        assert trained_on(loader(7, drop_last=True), **unshuffled) == list(range(6))
        assert trained_on(loader(20), limit_train_batches=0.3, **unshuffled) == list(range(6))
        assert trained_on(loader(9, sampler=[5, 3, 8], num_workers=1)) == [5, 3, 8]
        own = data.DataLoader(sentences(9), batch_sampler=[[4], [0, 1, 2], [7]], collate_fn=collate)
        assert trained_on(own) == [4, 0, 1, 2, 7]

    world = None
    in_subprocess(main)


@pytest.mark.parametrize(
    "make",
    [
        torchmetrics.MeanSquaredError,
        torchmetrics.PearsonCorrCoef,
        torchmetrics.SpearmanCorrCoef,
        torchmetrics.ExplainedVariance,
    ],
)
def test_the_states_of_batches_add_up_to_that_of_all(make):
    pairs = torch.rand(4, 2, 5, generator=torch.Generator().manual_seed(0))
    whole, added = make(), make()
    for pair in pairs:
        whole.update(*pair)
        (part := make()).update(*pair)
        _private.add_state(added, *_private.state_of(part))
        assert math.isclose(added.compute(), whole.compute(), rel_tol=1e-4)


def test_canary_for_the_attributes_that_are_assigned_or_copied_by_name(tmp_path):
    def main():
        saver = callbacks.ModelCheckpoint(tmp_path)
        logger = loggers.CSVLogger(tmp_path, version=3)
        options = {"callbacks": saver, "enable_checkpointing": True, "logger": logger}
        trainer = trainer_with(ElasticStrategy(solo_world()), max_epochs=1, **options)
        fetchers = []
        module = Module(lambda *_: fetchers.append(type(trainer.fit_loop._data_fetcher)()))
        trainer.fit(module, loader(2))
        flags = _private.dump(trainer)["flags"]
        assert {"_last_global_step_saved", "dirpath"} <= flags[saver.state_key].keys()
        assert {"_restarting", "_restart_stage", "_batches_that_stepped"} <= flags["epoch"].keys()
        assert {"prefetch_batches", "fetched", "length"} <= vars(fetchers[0]).keys()
        assert {"_update_count", "_computed", "_forward_cache"} <= vars(
            torchmetrics.SumMetric()
        ).keys()
        assert vars(trainer.logger)["_version"] == 3
        assert "loss_epoch" in trainer.logger.experiment.metrics_keys

    in_subprocess(main)
