"""`ElasticTrainer`.

`Trainer` keeps its loop, but the loop's micro-batches are placeholders. For the last one of a step,
this class runs the real ones, and repeats them until the step commits. `Trainer` then clips, steps,
logs, evaluates and saves as usual. `Trainer` would count its epochs from the step at which this
replica joined, so a callback ends each epoch where the data's epoch ends, and corrects
`state.epoch`.

Beside public methods and callbacks, it uses `_save_checkpoint`, `_finalize_training`,
`_maybe_log_save_evaluate`, `_track_num_input_tokens`, `_gen_kwargs`, and the counters behind the
logged loss.
"""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.integration_utils import get_reporting_integration_callbacks
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

import multiworld as mw
from multiworld.integrations._job import KEYWORDS, Job, Share
from multiworld.integrations.transformers._evaluation import overriding, predict_together, replaying
from multiworld.integrations.transformers._refusals import (
    check_arguments,
    check_model,
    check_trainer,
)
from multiworld.integrations.transformers._state import LoopState


class _Placeholder(dict[str, torch.Tensor]):
    """Stands for a micro-batch in the loop of `Trainer`. It holds no tokens."""

    is_last = False


class _Totals(NamedTuple):
    """The sums over all micro-batches of a step."""

    loss: float
    flos: float
    tokens: float


class ElasticTrainer(Trainer):
    """A `Trainer` that is one of several replicas, which may fail and join at any time.

    It takes the arguments of `Trainer` and the keywords of `multiworld.training.Replicas`. The
    global batch is the one that a plain `Trainer` would have on n devices, where n is the world's
    initial size.

    Subclass it as you would `Trainer`. To combine it with another subclass, put it first, as in
    `class Mine(ElasticTrainer, Seq2SeqTrainer)`.

    - A newcomer gets the `attributes` of each `ExportableState` callback. Other callbacks are not
      copied, so one that affects training must depend only on the step number.
    - When a replica becomes rank 0, those other callbacks get `on_train_begin` again, to open their
      progress bars and files, and the loggers of `report_to` are made anew.
    - Call `save_model`, `save_state` and `save_metrics` on every replica. One of them writes.
    - A resumed run continues the data from its step, whatever `ignore_data_skip` says.
    - Replicas share the work of `evaluate` and `predict` if they pass the same data and options,
      and hold the same weights. So some replicas may call them without the others. Only the
      loop's own evaluations share a stream, or samples that are random whatever the seed.
    - In `evaluate` and `predict`, every replica holds all outputs in host memory, even with
      `batch_eval_metrics`. Shrink logits in `preprocess_logits_for_metrics`.
    - `on_substep_end` is called as often as by a plain `Trainer`, but before the step's
      micro-batches.
    - `args.world_size` and `accelerator` describe this process alone, except that inside
      `training_step`, `accelerator.num_processes` is n, because losses are scaled by it.
    - `step_timeout` does not count `on_train_begin`, evaluation or saving, or the callbacks that
      run during them.

    Args:
        world: The world of the replicas. By default, `train` joins that of `multiworld run`.

    Raises:
        ValueError: With the name of what cannot work: DeepSpeed, FSDP, tensor parallelism,
            `DataParallel`, torchrun, a `device_map` over several devices, `auto_find_batch_size`,
            `split_batches`, `batch_rebalance`, `save_on_each_node`, `enable_jit_checkpoint`,
            `hyperparameter_search`, LOMO, the layerwise optimizers, and `should_epoch_stop`.
    """

    _track_num_input_tokens: Callable[[Any], None]
    _gen_kwargs: dict[str, Any]  # Only a `Seq2SeqTrainer` has it.
    _is_epoch_empty: bool
    current_flos: float  # type: ignore[assignment]
    optimizer: Any

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *arguments: Any,
        world: mw.World | None = None,
        **keywords: Any,
    ) -> None:
        options = {name: keywords.pop(name) for name in KEYWORDS if name in keywords}
        self._job = Job(world, **options)
        self._is_saving = False
        self._is_scheduled = False  # Whether the loop itself is logging, evaluating or saving.
        self._starting = contextlib.ExitStack()  # Holds `busy()` until the first epoch begins.
        args = args or TrainingArguments()
        check_arguments(args)
        check_model(model)
        super().__init__(model, args, *arguments, **keywords)
        check_trainer(self)
        # `args` reads from `distributed_state` whether to log and save. It is copied so that
        # `_set_rank` does not change accelerate's singleton.
        args.distributed_state = copy.copy(args.distributed_state)

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        if trial is not None:
            raise ValueError("ElasticTrainer does not support hyperparameter_search")
        self._set_rank(0)
        self._loop = LoopState(self)
        first, last = _Opening(self), _Closing(self)
        self.callback_handler.callbacks[:] = [first, *self.callback_handler.callbacks, last]
        self._real_training_step = self.training_step  # It may be a subclass's.
        try:
            with overriding(self, training_step=self._placeholder_step):
                return super().train(resume_from_checkpoint, trial, *arguments, **keywords)
        except BaseException:
            self._job.abandon()
            raise
        finally:
            self._starting.close()
            self.remove_callback(first)
            self.remove_callback(last)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Joins the world, whose initial size decides the number of steps, and wraps the model."""
        model = self.accelerator.prepare_model(self.model, evaluation_mode=True)
        replicas = self._job.join({"model": self.model, "trainer": self._loop})
        options = self.accelerator.ddp_handler.to_kwargs()
        options.pop("static_graph", None)  # The number of backward passes per step varies.
        self.model_wrapped = replicas.ddp(model, **options)
        self._loader = dataloader
        if has_length(dataloader):
            rounding = math.floor if args.dataloader_drop_last else math.ceil
            rounds: Any = range(rounding(len(dataloader) / self._job.initial_size))
            indices: Any = range(self.num_examples(self._loader))
            dataloader = data.DataLoader(indices, batch_sampler=rounds)
        values = super().set_initial_training_values(args, dataloader)
        epochs, _, examples, samples, batch_size, self._rounds_per_epoch, max_steps = values
        self._last_step = max_steps
        return epochs, sys.maxsize, examples, samples, batch_size, sys.maxsize, max_steps

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return int(super().get_total_train_batch_size(args)) * self._job.initial_size

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        """Regroups and heals, and returns the placeholders of a step."""
        state, control = self.state, self.control
        self._loop.has_begun = True
        is_over = control.should_training_stop or state.global_step >= state.max_steps
        if is_over or not self._job.prepare():
            control.should_training_stop = True
            return [], None
        self._follow_rank()
        if self._is_epoch_empty and hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(self._job.place(state.global_step).epoch)
        self._is_epoch_empty = False
        names = getattr(self.model, "main_input_name", "input_ids"), "attention_mask"
        batches: list[Any] = [
            _Placeholder.fromkeys(names, torch.empty(0)) for _ in range(num_batches)
        ]
        batches[-1].is_last = True
        return batches, None

    def floating_point_ops(self, inputs: Any) -> int:
        return 0 if isinstance(inputs, _Placeholder) else int(super().floating_point_ops(inputs))

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        others = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not self._job.has_started:
            return super().evaluation_loop(dataloader, *others)
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        options = prediction_loss_only, ignore_keys, metric_key_prefix
        batches = predict_together(self, self._job, dataloader, *options)
        self._follow_rank()
        with self._job.replicas.busy(), replaying(self, batches) as loader:
            output = super().evaluation_loop(loader, *others)
        self.callback_handler.eval_dataloader = dataloader
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        save = super().save_model
        self._save_once(f"model in {output_dir}", lambda: save(output_dir, _internal_call))

    def save_state(self) -> None:
        self._save_once("state", super().save_state)

    def save_metrics(self, split: str, metrics: Any, combined: bool = True) -> None:
        save = super().save_metrics
        self._save_once(f"{split} metrics", lambda: save(split, metrics, combined))

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        save = super()._save_checkpoint
        self.store_flos()
        self._save_once("checkpoint", lambda: save(*arguments, **keywords))

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        is_long = self.control.should_evaluate or self.control.should_save
        busy = self._job.replicas.busy() if is_long else contextlib.nullcontext()
        with busy, overriding(self, _is_scheduled=True):
            super()._maybe_log_save_evaluate(*arguments, **keywords)

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        self._job.finish()  # Before the best model replaces that of the last step.
        self._follow_rank()
        return super()._finalize_training(*arguments, **keywords)  # type: ignore[no-untyped-call]

    def _start(self) -> None:
        args, state = self.args, self._job.replicas.state
        state.update(optimizer=self.optimizer, scheduler=self.lr_scheduler)
        if self.accelerator.scaler is not None:
            state["scaler"] = self.accelerator.scaler
        accumulation, step = args.gradient_accumulation_steps, self.state.global_step
        end = {"the last step, from max_steps or num_train_epochs,": self._last_step}
        self._job.start(
            self._loader, accumulation=accumulation, seed=args.seed, step=step, settings=end
        )
        self._starting.enter_context(self._job.replicas.busy())
        self._set_rank(self._job.rank)

    def _placeholder_step(self, model: Any, inputs: _Placeholder, _: object) -> torch.Tensor:
        loss = 0.0
        if inputs.is_last:
            totals = self._job.run(
                self.state.global_step, lambda share: self._attempt(model, share)
            )
            self._follow_rank()
            if totals is None:
                self._skip_update()
            else:
                loss = totals.loss
                self.current_flos += totals.flos
                self.state.num_input_tokens_seen += int(totals.tokens)
        return torch.tensor(loss, device=self.args.device)

    def _attempt(self, model: Any, share: Share) -> _Totals:
        counts, losses, flos = self._count_items(share), [], 0
        self.current_gradient_accumulation_steps = share.rounds
        # `compute_loss` multiplies the loss by `num_processes`. The state is copied so that
        # accelerate's singleton does not change.
        processes = copy.copy(self.accelerator.state)
        processes.num_processes = devices = self._job.initial_size
        with overriding(self.state, num_input_tokens_seen=0):
            for batch in share.backward_passes(model):
                count = counts[batch.device]
                if count is not None and batch.fraction and self.args.average_tokens_across_devices:
                    # A sum over the global count needs the same weight in every micro-batch, so
                    # this undoes the weight of one that has more or fewer samples than the others.
                    count = count * (batch.fraction * devices)
                with overriding(self.accelerator, state=processes):
                    loss = self._real_training_step(model, batch.inputs, count)
                if batch.fraction:
                    losses.append(loss * batch.fraction)
                    flos += self.floating_point_ops(batch.inputs)
                    self._track_num_input_tokens(batch.inputs)
            tokens = self.state.num_input_tokens_seen
        return _Totals(*self._job.sum([float(sum(losses)), flos, tokens]))

    def _count_items(self, share: Share) -> list[torch.Tensor | None]:
        """Returns each device's `num_items_in_batch`, over all its rounds or over all devices."""
        counts, device = [0.0] * self._job.initial_size, self.args.device
        for batch in share.batches:
            _, count = super().get_batch_samples(iter([batch.inputs]), 1, device)
            if count is None:
                return [None] * len(counts)
            counts[batch.device] += float(count) if batch.fraction else 0
        counts = self._job.sum(counts)
        if self.args.average_tokens_across_devices:
            counts = [sum(counts)] * len(counts)
        return list(torch.tensor(counts, device=device).unbind())

    def _skip_update(self) -> None:
        """Has a scaler skip its update by giving it an overflow, since it needs some gradient."""
        if (scaler := self.accelerator.scaler) is not None:
            parameter = next(p for group in self.optimizer.param_groups for p in group["params"])
            parameter.grad = scaler.scale(torch.full_like(parameter, math.inf))

    def _save_once(self, name: str, save: Callable[[], None]) -> None:
        def as_first() -> str | None:
            roles = {"process_index": 0, "local_process_index": 0}
            with (
                overriding(self, _is_saving=True),
                overriding(self.args.distributed_state, **roles),
            ):
                save()
            return self.state.best_model_checkpoint  # type: ignore[no-any-return, unused-ignore]

        if self._is_saving or not self._job.has_started:
            save()
        else:
            self.state.best_model_checkpoint = self._job.once(f"save the {name}", as_first)
            self._follow_rank()

    def _set_rank(self, rank: int) -> None:
        processes: Any = self.args.distributed_state
        processes.process_index = processes.local_process_index = rank
        self.state.is_world_process_zero = self.state.is_local_process_zero = rank == 0

    def _follow_rank(self) -> None:
        """Lets callbacks open their progress bars and files, if this replica has become rank 0."""
        was_first, handler = self.state.is_world_process_zero, self.callback_handler
        self._set_rank(self._job.rank)
        if was_first or self._job.rank or not self.is_in_train:
            return
        # Loggers such as that of W&B set themselves up only once, so they are replaced.
        loggers = get_reporting_integration_callbacks(self.args.report_to)
        handler.callbacks[:] = [type(c)() if type(c) in loggers else c for c in handler.callbacks]
        # The callbacks that hold state of the run are left out, since they might reset it.
        stateless = [c for c in handler.callbacks if not isinstance(c, ExportableState | _Opening)]
        with self._job.replicas.busy(), overriding(handler, callbacks=stateless):
            handler.call_event("on_train_begin", self.args, self.state, self.control)


class _Opening(TrainerCallback):
    """The first callback, so that all others see the run's own step and epoch."""

    def __init__(self, trainer: ElasticTrainer) -> None:
        self._trainer, self._evaluates_first = trainer, trainer.args.eval_on_start

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer._start()
        args.eval_on_start &= not self._trainer._loop.has_begun

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer._starting.close()
        args.eval_on_start = self._evaluates_first
        self._trainer._is_epoch_empty = self._may_end_epoch = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job, rounds = self._trainer._job, self._trainer._rounds_per_epoch
        if state.global_step > job.replicas.step:  # Another replica ended the run before it.
            state.global_step, control.should_training_stop = job.replicas.step, True
        place = job.place(state.global_step - 1)
        done = (place.steps_before + 1) * args.gradient_accumulation_steps
        state.epoch = place.epoch + min(done / rounds, 1)
        control.should_epoch_stop = self._may_end_epoch = place.is_last

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not (self._may_end_epoch or control.should_training_stop):
            raise ValueError(
                "ElasticTrainer does not support should_epoch_stop: a step determines its samples"
            )


class _Closing(TrainerCallback):
    """The last callback. A replica that came after the last step has no epoch to conclude."""

    def __init__(self, trainer: ElasticTrainer) -> None:
        self._trainer = trainer

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer._is_epoch_empty:
            control.should_log = control.should_evaluate = control.should_save = False
