"""A tiny language model for `Trainer` and `ElasticTrainer`, and faults to put into their runs."""

import os
from unittest.mock import ANY

import pytest
import torch
import torch._dynamo  # DDP imports it, which is faster here than in every forked rank.
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import multiworld as mw
from multiworld.integrations.transformers import ElasticTrainer

from clients.frameworks import preload_deepspeed
from harness import Flags, die, results_unless_killed, until

preload_deepspeed()

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
VOCABULARY = 17
TIMINGS = "runtime", "per_second", "preparation_time"


def sentences(count, seed=0):
    """Their lengths differ, so a mean over micro-batches is not the mean over tokens."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(VOCABULARY, (n,), generator=generator)} for n in lengths]


def collate(samples):
    labels = pad_sequence([each["input_ids"] for each in samples], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels.ne(-100), "labels": labels}


def language_model(dropout=0.0):
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes, **rates)
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model


def arguments(folder, **changes):
    settings = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-3,  # Or else Adam would amplify the rounding of tiny gradients.
        "lr_scheduler_type": "cosine",
        "max_grad_norm": 0.3,
        "logging_steps": 2,
        "save_strategy": "no",
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
    }
    return TrainingArguments(str(folder), **settings | changes)


def build(kind, folder, settings=(), **keywords):
    """Returns a trainer. A stock one outside torch's default group gets the global batch."""
    os.environ.update(OFFLINE)
    settings = dict(settings)
    if not issubclass(kind, ElasticTrainer) and "WORLD_SIZE" not in os.environ:
        settings["per_device_train_batch_size"] = 6
    defaults = {"model": language_model(), "train_dataset": sentences(29), "data_collator": collate}
    return kind(args=arguments(folder, **settings), **defaults | keywords)


def outcome(trainer):
    """Returns the weights and the logs, except for timings."""
    logs = {
        f"{index} {key}": value
        for index, entry in enumerate(trainer.state.log_history)
        for key, value in entry.items()
        if not key.endswith(TIMINGS)
    }
    weights = torch.cat([each.detach().flatten() for each in trainer.model.parameters()])
    return logs | dict(enumerate(weights.tolist()))


def like(expected, *ignored, tolerance=2e-5):
    """Matches an outcome, except in the logs whose names end in one of `ignored`."""
    return {
        key: ANY if str(key).endswith(ignored) else pytest.approx(value, tolerance, tolerance)
        for key, value in expected.items()
    }


def stock_outcome(folder, settings=(), kind=Trainer, **keywords):
    trainer = build(kind, folder / "stock", settings, **keywords)
    trainer.train()
    return outcome(trainer)


def describe_world(store, size=3):
    """Sets what `multiworld run` would."""
    os.environ.update(MULTIWORLD_STORE=store, MULTIWORLD_INITIAL_SIZE=str(size))


def world():
    return mw.get_world("training")


class Faults(TrainerCallback):
    """Kills the first replica during one step, and holds the run for a newcomer after another."""

    def __init__(self, kill_in=None, join_after=None):
        self._kill_in, self._join_after = kill_in, join_after
        self._flags = Flags(3)  # A replica has died, a newcomer is wanted, and it has come.

    def on_step_begin(self, args, state, control, model, **_):
        is_due = state.global_step == self._kill_in and not self._flags.is_set(0)
        if is_due and state.is_world_process_zero:
            self._flags.set(0)
            trained = next(each for each in model.parameters() if each.requires_grad)
            trained.register_hook(lambda _: die())

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self._join_after:
            self._flags.set(1)
            until(lambda: world().waiting or self._flags.is_set(2))
            self._flags.set(2)

    def is_newcomer_wanted(self):
        return self._flags.is_set(1)

    def wait_until_wanted(self):
        self._flags.wait(1)

    def run(self, cluster, main, size=3):
        """Returns what `main()` returns in the replicas that live, and in the newcomer last."""
        store = cluster.start_store()

        def replica(_):
            describe_world(store, size)
            return main()

        members = cluster.start_ranks(replica, size)
        if self._join_after is not None:
            self.wait_until_wanted()
            members.append(cluster.start(replica, size))
        return survivors(members)


def survivors(members):
    return results_unless_killed(members, hang_timeout=180)
