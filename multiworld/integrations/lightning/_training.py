"""Runs the steps of a `Job` inside Lightning's training loop.

Lightning's loop cannot go back, so the first `training_step` of a step does all of its work: it
runs this replica's micro-batches of every round of accumulation, until the step commits. For each
round, the loop then gets the recorded results, and calls its hooks and its optimizer as usual.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.utils import data

from multiworld.integrations._job import Job, Share
from multiworld.integrations._micro_batches import Layout, MicroBatch, default_order, is_stream
from multiworld.integrations.lightning import _loaders, _private
from multiworld.integrations.lightning._attributes import Attributes
from multiworld.integrations.lightning._batch_hooks import BatchHooks, has_hook
from multiworld.integrations.lightning._records import Record, Recorder, to_device, to_host
from multiworld.integrations.lightning._refusals import refusal
from multiworld.integrations.lightning._state import Point, TrainerState
from multiworld.training._comparison import measure_gradients


class _Results(NamedTuple):
    records: list[Record]  # Of all micro-batches, in order.
    outputs: dict[int, Any]  # Of this replica's micro-batches, by number.


def scaled(trainer: Trainer, loss: torch.Tensor) -> torch.Tensor:
    """Does what the precision plugin's `pre_backward` does, without calling hooks."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return loss if scaler is None else scaler.scale(loss)


class Training:
    """One call of `fit`.

    Args:
        run_batch: Runs a forward and a backward through the given DDP, and returns the output.
        to_module: Applies Lightning's hooks for a batch's transfer.
    """

    def __init__(
        self,
        trainer: Trainer,
        job: Job,
        recorder: Recorder,
        run_batch: Callable[[nn.Module, Any, int], Any],
        to_module: Callable[[Any], Any],
        ddp_options: Mapping[str, Any],
    ) -> None:
        self._trainer, self._job, self._recorder = trainer, job, recorder
        self._run_batch, self._to_module = run_batch, to_module
        self.state = TrainerState(trainer, recorder)
        self.hooks = BatchHooks(trainer.lightning_module)
        self._ddp = job.join(self.state.entries()).ddp(trainer.lightning_module, **ddp_options)
        accumulation = trainer.accumulate_grad_batches
        self._layout = Layout(job.initial_size, accumulation, _loaders.global_seed())
        self.results: _Results | None = None  # None if the step has been skipped.
        self._round = -1  # The round of the batch that the loop has fetched, or -1 once it has run.
        self._shown: MicroBatch | None = None  # That batch.
        self._gradients: list[tuple[nn.Parameter, torch.Tensor | None]] = []
        self._has_run = False
        self._is_accumulating = False  # Whether more rounds of this step follow.

    def start(self, loader: "data.DataLoader[Any]", settings: Mapping[str, object]) -> None:
        """Returns once this replica has the run's state. `settings` must be those of the run."""
        trainer, layout = self._trainer, self._layout
        rounds, order = trainer.num_training_batches, None
        if not is_stream(loader):
            whole = _loaders.stock_order(trainer, loader) or default_order(loader, layout.seed)
            order = lambda epoch: whole(epoch)[: int(rounds) * layout.devices]  # noqa: E731
        elif rounds < math.inf:
            loader = _loaders.shortened_stream(loader, int(rounds), layout)
        ends = "max_steps", "max_epochs", "min_steps", "min_epochs"
        self._job.start(
            loader,
            accumulation=layout.accumulation,
            seed=layout.seed,
            step=trainer.global_step,
            order=order,
            settings={name: getattr(trainer, name) for name in ends} | dict(settings),
        )
        self.state.catch_up(Point.START)
        _private.restart_fetching(trainer)
        if not trainer.fit_loop.done and self._job.replicas.step == trainer.global_step:
            self._check_epoch()

    def _check_epoch(self) -> None:
        trainer = self._trainer
        place = self._job.place(trainer.global_step)
        if place.steps_before and trainer.current_epoch == place.epoch + 1:
            _private.repeat_epoch(trainer)  # Lightning counts an epoch that `max_steps` cut short.
        elif not 0 <= place.epoch - trainer.current_epoch <= 1:
            raise ValueError(
                f"the checkpoint is of epoch {trainer.current_epoch}, but its step"
                f" {trainer.global_step} lies in epoch {place.epoch} here: resume with the same"
                " data, batch size, accumulation and initial number of replicas"
            )

    def batches(self, guard: Callable[[], Any]) -> Iterator[Any]:
        """Yields the rest of an epoch: for each round, one of this replica's micro-batches.

        The calls of the job run inside `guard()`.
        """
        trainer, job, layout = self._trainer, self._job, self._layout
        while True:
            self.state.point = Point.FETCH
            with guard():
                if not job.prepare():
                    trainer.should_stop = True
                    return
                self.state.catch_up(Point.FETCH)
                step = trainer.global_step
                place, share = job.place(step), job.peek()
            if place.epoch > trainer.current_epoch:  # The checkpoint was of an epoch's end.
                return
            if place.epoch < trainer.current_epoch:
                raise refusal("an epoch that a hook ends early", "each sample must be trained on")
            first = place.steps_before * layout.accumulation
            rounds = share.rounds
            if job.replicas.step != step:  # The step was skipped, so `share` is a later step's.
                rounds = int(min(layout.accumulation, trainer.num_training_batches - first))
            for number in range(rounds):
                is_last = place.is_last and number == rounds - 1
                _private.set_next_batch(trainer, first + number, is_last)
                own = [each for each in share.batches if each.number // layout.devices == number]
                self._round, self._shown = number, (own or share.batches)[0]
                self.hooks.watch()
                yield self._shown.inputs
                self.hooks.check()

    def step(self, batch: Any, index: int) -> Any:
        """Returns the output of `training_step` for the batch that the loop has fetched."""
        number, self._round, devices = self._round, -1, self._layout.devices
        if number < 0:
            raise refusal("an optimizer that calls its closure twice", "a step has one gradient")
        self.hooks.check()
        if number == 0:
            self._run(batch, index)
        if self.results is None:
            return torch.zeros((), device=self._trainer.strategy.root_device)
        records = self.results.records[number * devices : (number + 1) * devices]
        self._is_accumulating = (number + 1) * devices < len(self.results.records)
        self._recorder.replay(records)
        self.hooks.watch()
        assert self._shown
        output = self.results.outputs.get(self._shown.number)
        loss = sum(each["loss"] * each["fraction"] for each in records)
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def backward(self, loss: torch.Tensor) -> torch.Tensor:
        """Calls the hooks around a backward, and puts back the step's gradients between them.

        They were set aside because Lightning's `zero_grad` follows the first `training_step`.
        """
        if self.results is None:
            return loss
        trainer, module = self._trainer, self._trainer.lightning_module
        plugin = trainer.precision_plugin
        before = scaled(trainer, loss).clone() if has_hook(trainer, "on_before_backward") else None
        loss = plugin.pre_backward(loss, module)
        if before is not None and not torch.allclose(before, loss, 0, 0, equal_nan=True):
            reason = "the backward has run already. Do it in training_step"
            raise refusal("a change of the loss in on_before_backward", reason)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        self._gradients = []
        is_watched = self._is_accumulating and has_hook(trainer, "on_after_backward")
        watched = list(module.named_parameters()) if is_watched else []
        measured = repr(measure_gradients(watched))  # As text, a NaN equals itself.
        loss = plugin.post_backward(loss, module)
        if measured != repr(measure_gradients(watched)):
            reason = "it sees the sum of all rounds. Do it in on_before_optimizer_step"
            raise refusal("a change of accumulating gradients in on_after_backward", reason)
        return loss

    def _run(self, batch: Any, first_index: int) -> None:
        module, step = self._trainer.lightning_module, self._trainer.global_step
        self.state.point = Point.STEP
        self.state.catch_up(Point.STEP)
        module.zero_grad()
        attributes = None  # A copy in every step would be slow.
        if not self._has_run:
            attributes = Attributes(module, "training_step", has_buffers=False)
        self.results = self._job.run(step, lambda share: self._attempt(share, batch, first_index))
        self._has_run = True
        if attributes and (changed := attributes.changed()):
            self.hooks.note_changes(changed)
            rank_zero_warn(
                f"training_step changes {', '.join(changed)}. After a death or a join,"
                " such a value differs between the replicas and from a run without faults. If"
                " training depends on it, derive it from self.global_step, or change it in a hook"
                " and save it in on_save_checkpoint."
            )
        if self._job.replicas.step == step:  # Another replica has ended the run before this step.
            self._trainer.should_stop = True
            raise StopIteration  # Lightning then ends the epoch, without its optimizer's step.
        self._gradients = [(p, p.grad) for p in module.parameters() if p.grad is not None]
        for parameter, _ in self._gradients:
            parameter.grad = None

    def _attempt(self, share: Share, shown: Any, first_index: int) -> _Results:
        records, outputs = {}, {}
        for each in share.backward_passes(self._ddp):
            batch = shown if each is self._shown else self._to_module(each.inputs)
            index = first_index + each.number // self._layout.devices
            output, record = self._recorder.record(batch, self._run_batch, self._ddp, batch, index)
            outputs[each.number] = output
            if each.fraction:
                loss = output["loss"] if isinstance(output, Mapping) else output
                records[each.number] = record | {"loss": loss, "fraction": each.fraction}
        parts = self._job.exchange(to_host(records))
        gathered = {number: record for part in parts for number, record in part.items()}
        ordered = [gathered[number] for number in sorted(gathered)]
        return _Results(to_device(ordered, self._trainer.strategy.root_device), outputs)
