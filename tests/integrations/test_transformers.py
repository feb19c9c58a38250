"""`ElasticTrainer` through kills and joins, against the stock `Trainer` without them."""

import contextlib
import copy
import io
import math
import os
import time

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import IterableDataset
from transformers import (
    EarlyStoppingCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
)
from transformers.integrations import INTEGRATION_TO_CALLBACK

import multiworld as mw
from multiworld.integrations.transformers import ElasticTrainer
from multiworld.training import Checkpoints

from harness import Flags, die, free_port, results
from integrations.trainer_runs import (
    Faults,
    build,
    collate,
    describe_world,
    language_model,
    like,
    outcome,
    sentences,
    stock_outcome,
    survivors,
    world,
)
from training.runs import in_subprocess, raises_if

# One stock process pads all samples of a global batch alike, and so counts more operations.
FLOS = "total_flos"


def with_adapters():
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(language_model(), config)


def trained(trainer, **options):
    trainer.train(**options)
    return outcome(trainer)


def small_t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 17, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1}
    config = T5Config(**sizes, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config)


def on_gloo(cluster, main, size=3):
    """Returns what `main()` returns in rank 0 of a stock job."""
    port = free_port()

    def stock(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(size))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
        return main()

    return cluster.run_ranks(stock, size)[0]


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_train_begin(self, args, state, control, **_):
        self.seen.append(("begin", state.global_step, state.is_world_process_zero))

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        self.seen.append(("epoch", state.epoch))


@pytest.mark.parametrize("over_devices", [True, False], ids=["global tokens", "device tokens"])
def test_a_lora_run_ends_like_the_stock_run_on_gloo(cluster, tmp_path, over_devices):
    settings = {
        "gradient_accumulation_steps": 2,
        "average_tokens_across_devices": over_devices,
        "include_num_input_tokens_seen": "non_padding",
        "disable_tqdm": False,
    }
    data = sentences(30)  # An epoch's last step has one round instead of two.

    def stock():
        return stock_outcome(tmp_path, settings, model=with_adapters(), train_dataset=data)

    def main():
        events, bars, writes = Events(), io.StringIO(), []
        parts = {"model": with_adapters(), "train_dataset": data, "callbacks": [faults, events]}
        trainer = build(ElasticTrainer, tmp_path / "run", settings, **parts)
        with contextlib.redirect_stderr(bars):
            trainer.train()
        save = trainer.model.save_pretrained
        trainer.model.save_pretrained = lambda *a, **k: writes.append(save(*a, **k))
        trainer.save_model()
        return outcome(trainer), events.seen, "6/6" in bars.getvalue(), len(writes)

    def load():
        model = PeftModel.from_pretrained(language_model(), tmp_path / "run")
        return torch.cat([each.flatten() for each in model.parameters()]).tolist()

    expected, faults = on_gloo(cluster, stock), Faults(kill_in=1, join_after=3)
    replicas = faults.run(cluster, main)
    assert [each[0] for each in replicas] == [like(expected)] * 3
    rest = [2, 3, ("epoch", 1), 4, 5, 6, ("epoch", 2)]
    second, first = sorted((each[1:] for each in replicas[:2]), key=lambda each: each[2])
    assert first == ([("begin", 0, False), 1, ("begin", 1, True), *rest], True, 1)
    assert second == ([("begin", 0, False), 1, *rest], False, 0)
    assert replicas[2][1:] == ([("begin", 4, False), 5, 6, ("epoch", 2)], False, 0)
    weights = [value for key, value in expected.items() if isinstance(key, int)]
    assert in_subprocess(load) == pytest.approx(weights, abs=2e-5)


class WithPenalty(Trainer):
    """`Trainer` multiplies its own part of this loss by the number of devices, but not the rest."""

    def compute_loss(self, model, inputs, **options):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        return loss + outputs.logits.square().mean()


def test_a_loss_that_ignores_the_count_of_tokens_is_scaled_as_on_gloo(cluster, tmp_path):
    class Elastic(ElasticTrainer, WithPenalty):
        pass

    def main(kind, *callbacks):
        settings = {"max_steps": 3, "gradient_accumulation_steps": 2, "logging_steps": 1}
        parts = {"model": small_t5(), "train_dataset": sentences(24), "callbacks": list(callbacks)}
        return trained(build(kind, tmp_path, settings, **parts))

    expected, faults = on_gloo(cluster, lambda: main(WithPenalty), size=2), Faults(kill_in=1)
    assert faults.run(cluster, lambda: main(Elastic, faults), size=2) == [like(expected)]


def test_all_skip_the_update_if_one_replicas_gradient_overflows(cluster, tmp_path):
    def main(kind, *callbacks):
        def overflow(gradient):
            is_due = trainer.state.global_step == 1 and trainer.is_world_process_zero()
            return gradient * math.inf if is_due else gradient

        settings = {"max_steps": 4, "max_grad_norm": 0, "optim": "adamw_torch"}
        trainer = build(kind, tmp_path, settings, callbacks=[*callbacks])
        # On a CPU, accelerate makes no scaler itself.
        scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        trainer.model.transformer.ln_f.bias.register_hook(overflow)
        result = trained(trainer)
        counts = {"scale": scaler.get_scale(), "updates": trainer.lr_scheduler.last_epoch}
        assert counts == {"scale": 2, "updates": 3}
        return result

    expected, faults = in_subprocess(main, Trainer), Faults(kill_in=3, join_after=2)
    outcomes = faults.run(cluster, lambda: main(ElasticTrainer, faults))
    assert outcomes == [like(expected, FLOS, "grad_norm")] * 3


def test_step_timeout_does_not_count_starting_evaluating_or_saving(cluster, tmp_path):
    def delay(*_, **__):
        if world().rank == 0:
            time.sleep(1.5 * timeout)

    class Slow(TrainerCallback):
        on_train_begin = delay

        def on_save(self, args, state, control, **_):
            if state.global_step == 1:
                delay()

    def main(_):
        def metrics(_):
            if trainer.state.global_step == 0:
                delay()
            return {}

        own = mw.join_world("training", store, initial_size=2, heartbeat_timeout=timeout - 0.5)
        settings = {"max_steps": 2, "eval_on_start": True, "save_strategy": "steps"}
        parts = {"eval_dataset": sentences(4), "compute_metrics": metrics, "callbacks": [Slow()]}
        parts |= {"world": own, "step_timeout": timeout}
        trainer = build(ElasticTrainer, tmp_path, settings | {"save_steps": 1}, **parts)
        trainer.train()
        return trainer.state.global_step, own.epoch

    store, timeout = cluster.start_store(), 4
    assert cluster.run_ranks(main, 2) == [(2, 0)] * 2


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for index in range(24):
            yield sentences(24, seed=self.epoch)[index]


class MeanOverSamples(Trainer):
    """Overrides the step, with a loss that knows nothing of `num_items_in_batch`."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        logits = model(input_ids=inputs["input_ids"][:, :2]).logits
        loss = torch.nn.functional.cross_entropy(logits[:, 0], inputs["labels"][:, 1])
        self.accelerator.backward(loss)
        return loss.detach()


class ElasticMeanOverSamples(ElasticTrainer):
    training_step = MeanOverSamples.training_step


@pytest.mark.parametrize(
    ("kinds", "settings", "dataset"),
    [
        ((Trainer, ElasticTrainer), {"dataloader_num_workers": 1}, sentences(25)),
        ((Trainer, ElasticTrainer), {"dataloader_drop_last": True}, sentences(29)),
        ((MeanOverSamples, ElasticMeanOverSamples), {}, sentences(27)),
        ((Trainer, ElasticTrainer), {"max_steps": 10, "gradient_accumulation_steps": 2}, Stream()),
    ],
    ids=["a last batch of one", "drop_last", "a subclass's mean", "a stream"],
)
def test_uneven_shares_give_the_mean_over_the_global_batch(
    cluster, tmp_path, kinds, settings, dataset
):
    def main():
        parts = {"train_dataset": dataset, "callbacks": [faults]}
        return trained(build(kinds[1], tmp_path, settings, **parts))

    faults = Faults(kill_in=2, join_after=6)
    expected = in_subprocess(
        lambda: stock_outcome(tmp_path, settings, kinds[0], train_dataset=dataset)
    )
    assert faults.run(cluster, main) == [like(expected, FLOS)] * 3


def test_dropout_and_mixed_precision_do_not_depend_on_faults(cluster, tmp_path):
    def run(faults):
        def main():
            dtypes, model = set(), language_model(dropout=0.3)
            model.lm_head.register_forward_hook(lambda *hook: dtypes.add(str(hook[2].dtype)))
            parts = {"model": model, "callbacks": [faults]}
            result = trained(
                build(ElasticTrainer, tmp_path, {"bf16": True, "max_steps": 3}, **parts)
            )
            assert dtypes == {"torch.bfloat16"}
            return result

        return faults.run(cluster, main, size=2)

    assert run(Faults(kill_in=0, join_after=1)) == [like(run(Faults())[0])] * 2


EVALUATION = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "eval_on_start": True,
    "save_strategy": "steps",
    "save_steps": 2,
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "num_train_epochs": 4,
    "include_for_metrics": ["inputs", "loss"],
}


def evaluated(kind, folder, callbacks=(), on_batch=lambda trainer: None):
    """The score is best at step 4, so the run stops at step 10."""

    def metrics(outputs):
        counted = outputs.label_ids != -100
        assert np.array_equal(outputs.inputs[counted], outputs.label_ids[counted])
        assert len(outputs.losses) == 13
        score = -abs(trainer.state.global_step - 4)
        return {"score": score, "mean": outputs.predictions[counted].mean()}

    def preprocess(logits, labels):
        on_batch(trainer)
        return logits.logsumexp(-1)

    trainer = build(
        kind,
        folder,
        EVALUATION,
        eval_dataset=sentences(13, seed=1),
        compute_metrics=metrics,
        preprocess_logits_for_metrics=preprocess,
        callbacks=[EarlyStoppingCallback(3), *callbacks],
    )
    trainer.train()
    predictions = trainer.predict(sentences(13, seed=2)).predictions
    return outcome(trainer) | {"predictions": predictions.flatten().tolist()}, trainer


def test_evaluation_early_stopping_and_the_best_model_survive_deaths(cluster, tmp_path):
    faults = Faults(join_after=6)  # The newcomer must know that the score has missed once.

    class DiesWhileSaving(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 4 and state.is_world_process_zero:
                model.save_pretrained = lambda *_, **__: die()

    def main():
        steps = []

        def on_batch(trainer):
            steps.append(trainer.state.global_step)
            if steps[-1] == 8 and trainer.is_world_process_zero() and world().size == 3:
                die()

        callbacks = faults, DiesWhileSaving()
        result, trainer = evaluated(ElasticTrainer, tmp_path / "run", callbacks, on_batch)
        assert trainer.state.global_step == 10
        assert trainer.state.best_model_checkpoint == str(tmp_path / "run/checkpoint-4")
        return result, steps.count(8)

    expected = in_subprocess(lambda: evaluated(Trainer, tmp_path / "stock")[0])
    outcomes, batches = zip(*faults.run(cluster, main), strict=True)
    assert list(outcomes) == [like(expected, FLOS)] * 2
    assert sum(batches) == 7
    assert min(batches) >= 2
    assert os.listdir(tmp_path / "run") == ["checkpoint-4"]
    files = (sorted(os.listdir(tmp_path / run / "checkpoint-4")) for run in ("run", "stock"))
    assert next(files) == next(files)


def test_it_mixes_with_a_trainer_that_generates_and_trains_twice(cluster, tmp_path):
    class Elastic(ElasticTrainer, Seq2SeqTrainer):
        pass

    def main(kind, batch_size):
        seen = []

        def metrics(outputs, compute_result):
            seen.append(outputs.predictions.sum().item())
            return {"digest": sum(index * each for index, each in enumerate(seen))}

        args = Seq2SeqTrainingArguments(
            str(tmp_path),
            use_cpu=True,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            save_strategy="no",
            per_device_train_batch_size=batch_size,
            per_device_eval_batch_size=7,
            predict_with_generate=True,
            generation_max_length=3,
            batch_eval_metrics=True,
        )
        parts = {"train_dataset": [sentences(4)[0]] * 8, "eval_dataset": Stream()}
        model = small_t5()
        # T5 ignores `num_items_in_batch`, so `Trainer` would scale its loss by the devices.
        model.accepts_loss_kwargs = False
        trainer = kind(model, args, data_collator=collate, compute_metrics=metrics, **parts)
        digests = [trainer.evaluate()["eval_digest"]]
        for _ in range(2):
            trainer.train()
            digests.append(trainer.evaluate()["eval_digest"])
        return outcome(trainer) | {"digests": digests, "batches": len(seen)}

    expected = in_subprocess(main, Seq2SeqTrainer, 4)
    assert Faults().run(cluster, lambda: main(Elastic, 2), size=2) == [like(expected)] * 2


def test_a_logger_that_sets_itself_up_once_goes_on_after_its_replica_has_died(
    cluster, tmp_path, monkeypatch
):
    class Logger(TrainerCallback):
        is_set_up = False

        def on_train_begin(self, args, state, control, **_):
            if not self.is_set_up and state.is_world_process_zero:
                self.file = (tmp_path / "steps").open("a", buffering=1)
            self.is_set_up = True

        def on_log(self, args, state, control, logs, **_):
            if state.is_world_process_zero and "loss" in logs:
                print(state.global_step, file=self.file)

    def main():
        settings = {"report_to": "wandb", "logging_steps": 1, "max_steps": 4}
        build(ElasticTrainer, tmp_path, settings, callbacks=[faults]).train()

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "wandb", Logger)
    faults = Faults(kill_in=2)
    faults.run(cluster, main, size=2)
    assert (tmp_path / "steps").read_text().split() == ["1", "2", "3", "4"]


def test_tensorboard_goes_on_after_its_replica_has_died(cluster, tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")

    def logged_steps(path):
        records = path.read_bytes()  # Each is a length, a checksum, an event and a checksum.
        while records:
            end = 12 + int.from_bytes(records[:8], "little")
            event, records = events.Event.FromString(records[12:end]), records[end + 4 :]
            yield from (event.step for each in event.summary.value if each.tag == "train/loss")

    def main():
        settings = {"report_to": "tensorboard", "logging_steps": 1, "max_steps": 4}
        build(ElasticTrainer, tmp_path, settings, callbacks=[faults]).train()

    faults = Faults(kill_in=2)
    faults.run(cluster, main, size=2)
    steps = sorted(step for each in tmp_path.rglob("*tfevents*") for step in logged_steps(each))
    assert steps in ([3, 4], [1, 3, 4], [1, 2, 3, 4])  # The writer's thread may lag when it dies.


@pytest.mark.parametrize("own_format", [True, False], ids=["Trainer's", "Checkpoints"])
def test_a_run_resumes_in_the_middle_of_an_epoch_after_all_have_died(cluster, tmp_path, own_format):
    class Ends(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            while state.global_step == 7 and not list(tmp_path.glob(saved)):
                time.sleep(0.01)
            if state.global_step == 7:
                barrier.barrier(world().rank)
                die()

    def main(*callbacks):
        if own_format:
            settings = {"save_strategy": "steps", "save_steps": 6}
            trainer = build(ElasticTrainer, tmp_path, settings, callbacks=list(callbacks))
        else:
            checkpoints = Checkpoints(tmp_path, every=6)
            trainer = build(
                ElasticTrainer, tmp_path, callbacks=list(callbacks), checkpoints=checkpoints
            )
        trainer.add_callback(events := Events())
        result = trained(trainer, resume_from_checkpoint=own_format and not callbacks)
        return result, events.seen[1:]

    saved, barrier = "checkpoint-6" if own_format else "step-00000006", Flags(3)
    expected = like(in_subprocess(stock_outcome, tmp_path), FLOS, "train_loss")
    assert Faults().run(cluster, lambda: main(Ends())) == []
    assert Faults().run(cluster, main) == [(expected, [7, 8, 9, 10, ("epoch", 2)])] * 3


def test_a_sample_that_kills_costs_one_replica_and_its_step(cluster, tmp_path):
    data, store = sentences(18), cluster.start_store()
    settings = {"train_sampling_strategy": "sequential", "num_train_epochs": 1}

    def killing(samples):
        if any(each["input_ids"] is data[7]["input_ids"] for each in samples):
            die()
        return collate(samples)

    def main(_):
        own = mw.join_world("own", store, initial_size=3)
        parts = {"train_dataset": data, "data_collator": killing, "world": own, "skip_after": 1}
        trainer = build(ElasticTrainer, tmp_path, settings, **parts, step_timeout=50)
        trainer.train()
        counts = {int(each["step"]) for each in trainer.optimizer.state.values()}
        return trainer.state.global_step, counts, own.size

    assert survivors(cluster.start_ranks(main, 3)) == [(3, {2}, 2)] * 2


def test_a_callback_that_stops_one_replica_ends_the_run(cluster, tmp_path):
    class Stops(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 2 and world().rank == 1

    def main():
        trainer = build(ElasticTrainer, tmp_path, callbacks=[Stops()])
        trainer.train()
        if trainer.is_world_process_zero():
            trainer.save_model()
        return trainer.state.global_step, trainer.model.lm_head.weight.tolist()

    first, *others = Faults().run(cluster, main)
    assert first[0] == 2
    assert others == [first] * 2
    assert (tmp_path / "model.safetensors").exists()


def test_a_replica_that_comes_as_the_run_ends_only_takes_the_result(cluster, tmp_path):
    faults, settings = Faults(join_after=1), {"max_steps": 2, "eval_strategy": "epoch"}

    def main():
        parts = {"eval_dataset": sentences(5), "callbacks": [faults]}
        trainer = build(ElasticTrainer, tmp_path, settings, **parts)
        trainer.train()
        trainer.evaluate()
        return outcome(trainer)

    first, *others = faults.run(cluster, main, size=2)
    assert others == [like(first)] * 2


def test_what_rank_0_does_alone_is_not_mixed_into_a_later_evaluation(cluster, tmp_path):
    def main():
        trainer = build(ElasticTrainer, tmp_path, {"max_steps": 1})
        trainer.train()
        is_first, weight = trainer.is_world_process_zero(), trainer.model.lm_head.weight.data
        first, second = sentences(6, seed=1), sentences(6, seed=2)
        if is_first:
            trainer.save_model()
            trainer.evaluate(second)
            trainer.evaluate(first)
        weight *= 2
        losses = [trainer.evaluate(each)["eval_loss"] for each in (first, second)]
        stock = Trainer(trainer.model, trainer.args, data_collator=collate)
        assert losses == [pytest.approx(stock.evaluate(e)["eval_loss"]) for e in (first, second)]

    Faults().run(cluster, main, size=2)


def test_a_newcomer_with_an_earlier_end_leaves_alone(cluster, tmp_path):
    def main():
        is_new = faults.is_newcomer_wanted()
        settings = {"max_steps": 2 if is_new else 4}
        trainer = build(ElasticTrainer, tmp_path, settings, callbacks=[faults])
        with raises_if(is_new, "max_steps or num_train_epochs, is 2 here, but 4 there"):
            return trainer.train().global_step

    faults = Faults(join_after=1)
    assert faults.run(cluster, main, size=1) == [4, None]


def test_what_cannot_work_is_refused_by_name(cluster, tmp_path):
    class EndsEpoch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    def main():
        describe_world(store, size=1)
        for name, settings in [
            ("fsdp", {"fsdp": True}),
            ("auto_find_batch_size", {"auto_find_batch_size": True}),
            ("split_batches", {"accelerator_config": {"split_batches": True}}),
            ("batch_rebalance", {"train_sampling_strategy": "batch_rebalance"}),
            ("optim='adalomo'", {"optim": "adalomo"}),
            ("optim='galore_adamw_layerwise'", {"optim": "galore_adamw_layerwise"}),
            ("save_on_each_node", {"save_on_each_node": True}),
            ("enable_jit_checkpoint", {"enable_jit_checkpoint": True}),
        ]:
            with pytest.raises(ValueError, match=f"does not support {name}: "):
                build(ElasticTrainer, tmp_path, settings)
        args = build(ElasticTrainer, tmp_path).args
        args.deepspeed = {"zero_optimization": {"stage": 2}}
        with pytest.raises(ValueError, match="does not support deepspeed: "):
            ElasticTrainer(language_model(), args)
        args.deepspeed, args._n_gpu = None, 2
        with pytest.raises(ValueError, match="does not support DataParallel: "):
            ElasticTrainer(language_model(), args)
        args._n_gpu, args.distributed_state = 0, copy.copy(args.distributed_state)
        args.distributed_state.num_processes = 2
        with pytest.raises(ValueError, match="does not support torchrun"):
            ElasticTrainer(language_model(), args)
        with pytest.raises(ValueError, match="does not support DataParallel: "):
            build(ElasticTrainer, tmp_path, model=torch.nn.DataParallel(language_model()))
        for name, attributes in [
            ("a device_map", {"hf_device_map": {"transformer": "cpu", "lm_head": "disk"}}),
            ("a device_map", {"hf_device_map": {"": "meta"}}),
            ("tensor parallelism", {"_tp_size": 2}),
        ]:
            vars(model := language_model()).update(attributes)
            with pytest.raises(ValueError, match=f"does not support {name}"):
                build(ElasticTrainer, tmp_path, model=model)
        with pytest.raises(ValueError, match="does not support hyperparameter_search"):
            build(ElasticTrainer, tmp_path).train(trial={})
        with pytest.raises(ValueError, match="does not support should_epoch_stop"):
            build(ElasticTrainer, tmp_path, callbacks=[EndsEpoch()]).train()
        return mw.worlds()

    store = cluster.start_store()
    assert results([cluster.start(main)]) == [[]]
