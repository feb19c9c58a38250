"""`ElasticStrategy`: the methods that Lightning calls."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils import data

import multiworld as mw
from multiworld.integrations._data_probe import digest_of
from multiworld.integrations._job import Job
from multiworld.integrations.lightning import _evaluation, _loaders, _private, _refusals, _reporting
from multiworld.integrations.lightning._records import Record, Recorder, to_device, to_host
from multiworld.integrations.lightning._state import Point
from multiworld.integrations.lightning._training import Training, scaled

_Value = TypeVar("_Value")

_BROADCASTS = (
    "a newcomer cannot receive a broadcast made before training, so keep such a value in"
    " on_save_checkpoint instead. The digest of those values"
)


class ElasticStrategy(ParallelStrategy):
    """A Lightning strategy for one of several replicas, which may fail and join at any time.

    It trains as Lightning's DDP would on n devices, where n is the world's initial size. Only
    `training_step` and its backward are repeated after a failure.

    Every replica gets the results of all batches: the calls of `self.log`, the updates of the
    module's torchmetrics, and the tensors and plain data that a step appends to the module's
    lists. So `sync_dist` changes nothing, and `all_gather` returns one row. If an evaluation step
    changes anything else, every replica evaluates all batches, with a warning. That covers what the
    module, the data module and the callbacks hold, and the variables that the step itself names.
    Every replica also runs all of `predict`, which refuses a `DistributedSampler`.

    A micro-batch is the batch that one of the n devices would get. The hooks around a training
    batch, such as `on_train_batch_end`, see one of this replica's micro-batches, together with the
    mean loss over all n devices. `on_before_backward` and `on_after_backward` run once the step has
    committed. The first sees that loss without a graph, and the second the whole step's gradients.

    A newcomer gets what a checkpoint holds, so the states of callbacks and of the data module must
    be tensors and plain data. Before training, as in `setup`, `broadcast` reaches the replicas that
    start the run together. A newcomer gets its own value back, and leaves with an error if that
    was not the run's. After a death in that phase, the same goes for the others. To share a value
    with all, put it in `on_save_checkpoint`: every replica starts from the state of one.

    Args:
        world: The world of the replicas. The default is the one that `multiworld run` describes.
        find_unused_parameters: As in torch's DDP.
        **options: The keywords of `multiworld.training.Replicas`, such as `step_timeout`.

    Raises:
        ValueError: From `Trainer.fit`, with the name of what cannot work.

            - At the start: manual optimization, LBFGS, `sync_batchnorm`, a sharded model,
              `dataloader_iter`, `reload_dataloaders_every_n_epochs`, a time as
              `val_check_interval`, training data other than one `DataLoader`, data that are split
              by rank, torchmetrics with a default process group, a precision plugin with its own
              `pre_backward`, and the callbacks for fine-tuning, pruning, stochastic weight
              averaging, scheduled accumulation, and finding a batch size or a learning rate.
            - When it first happens: a `training_step` that returns no loss or calls a collective,
              a metric's `compute` inside a step, a hook that ends an epoch early, a change of the
              loss in `on_before_backward` or of accumulating gradients in `on_after_backward`, and
              an update of the module's metrics in a hook around a training batch. `sync_dist` and
              collectives are refused in such a hook too, and in an `on_train_epoch_end` that reads
              an attribute which `training_step` changes.
    """

    def __init__(
        self, world: mw.World | None = None, *, find_unused_parameters: bool = False, **options: Any
    ) -> None:
        _private.warn_if_untested()
        # Lightning would otherwise detect Slurm or MPI, whose ranks are not those of the world.
        super().__init__(cluster_environment=LightningEnvironment())
        self._job = Job(world, **options)
        self._ddp_options = {"find_unused_parameters": find_unused_parameters}
        self._training: Training | None = None
        self._passes_index = True  # Whether `training_step` takes `batch_idx`.
        self._outputs: dict[int, Iterator[Any]] = {}  # Of the evaluation in progress, by loader.
        self._broadcasts: list[str] = []  # Digests of what the program received before training.
        self._busy = contextlib.ExitStack()
        self._is_in_job = False  # Whether the present hook runs inside a call of `self._job`.
        self._is_restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        # The rank is a guess until this process has joined. A restarted one avoids 0, so that it
        # does not overwrite the files of the live rank 0.
        self._rank = world.rank if world else self.local_rank or int(self._is_restarted)
        rank_zero_only.rank = self._rank  # type: ignore[attr-defined]

    @property
    def global_rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        """The initial number of replicas, which determines the global batch."""
        return self._job.planned_size

    @property
    def is_distributed(self) -> bool:
        """True only in the hooks that see a part of the data, so that `sync_dist` is refused.

        Elsewhere `self.log` ignores `sync_dist`, since every replica has the totals already.
        """
        hooks = self._training.hooks.partial_hooks if self._training else {}
        return bool(hooks) and _private.current_hook(self._module) in hooks

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    def model_to_device(self) -> None:
        self._module.to(self.root_device)

    def setup_environment(self) -> None:
        super().setup_environment()
        # The others wait for a new member, so a restarted process joins once it is ready to train.
        if not (self._is_restarted or self._job.has_started):
            world = self._job.connect()
            # A newcomer must not open the run's logs before it has the run's state.
            self._rank = world.rank or int(self._job.is_newcomer)
            rank_zero_only.rank = self._rank  # type: ignore[attr-defined]

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._recorder = Recorder(self._module)
        _refusals.check(trainer)
        if trainer.state.fn == "fit":
            self._training = None

    def on_exception(self, exception: BaseException) -> None:
        self._busy.close()
        self._job.abandon()

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self._trainer
        if trainer.predicting and _loaders.is_divided(dataloader):
            reason = "a dead replica's share would be missing. Give it all the data"
            raise _refusals.refusal("a DistributedSampler in predict", reason)
        if not _loaders.is_ordinary(dataloader) or trainer.predicting:
            return dataloader
        if trainer.training:
            order = _loaders.stock_order(trainer, dataloader)
            length = _loaders.rounds_per_epoch(dataloader, order, self.world_size)
            return _loaders.StandIn(dataloader, length, self._training_batches)
        dataloader = _loaders.undivided(dataloader)
        if not self._job.has_started:  # Afterwards, each evaluation compares its data.
            self._job.require_same_data(dataloader)
        batches = functools.partial(self._evaluation_batches, dataloader)
        return _loaders.StandIn(dataloader, _loaders.length_of(dataloader), batches)

    # Training

    def on_train_start(self) -> None:
        trainer = self._trainer
        if not isinstance(stand_in := trainer.train_dataloader, _loaders.StandIn):
            what = f"a {type(stand_in).__name__} as training data"
            raise _refusals.refusal(what, "pass one DataLoader, with torch's own `__iter__`")
        with self._in_job():
            parts = self._recorder, self._run_batch, self._to_module, self._ddp_options
            self._training = Training(trainer, self._job, *parts)
            self._training.start(stand_in.loader, {_BROADCASTS: digest_of(self._broadcasts)})

    def _training_batches(self) -> Iterator[Any]:
        return self._training.batches(self._in_job) if self._training else iter(())

    def training_step(self, batch: Any, *index: Any) -> Any:
        assert self._training
        self._passes_index = bool(index)
        with self._in_job():
            return self._training.step(batch, self._trainer.fit_loop.batch_idx)

    def _run_batch(self, ddp: nn.Module, batch: Any, index: int) -> Any:
        self.model = ddp
        try:
            output = super().training_step(batch, *[index] * self._passes_index)
        finally:
            self.model = self._module
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, torch.Tensor):
            raise _refusals.refusal("a training_step without a loss", f"it returned {output!r}")
        loss = scaled(self._trainer, loss / self._trainer.accumulate_grad_batches)
        self.precision_plugin.backward(loss, self._module, self.optimizers[0])
        return output

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        assert self._training
        return self._training.backward(closure_loss)

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        def loss_unless_skipped() -> Any:  # A scaler expects gradients if there is a loss.
            loss = closure()
            return loss if self._training and self._training.results else None

        return super().optimizer_step(optimizer, loss_unless_skipped, *args, **kwargs)

    def on_train_end(self) -> None:
        assert self._training
        self._training.hooks.stop_watching()
        self._training.hooks.check()
        with self._in_job():
            self._training.state.point = Point.END
            self._training.state.catch_up(Point.END)
            self._job.finish()

    # Evaluation

    def on_validation_start(self) -> None:
        self._outputs.clear()
        if self._training:
            self._training.hooks.check()
        if self._job.has_started:
            self._busy.enter_context(self._job.replicas.busy())

    def on_validation_end(self) -> None:
        self._busy.close()

    def on_test_start(self) -> None:
        self._outputs.clear()

    def validation_step(self, *args: Any) -> Any:
        return self._evaluation_step(super().validation_step, args)

    def test_step(self, *args: Any) -> Any:
        return self._evaluation_step(super().test_step, args)

    def _evaluation_batches(self, loader: "data.DataLoader[Any]") -> Iterator[Any]:
        is_shared = self._is_with_others and _private.evaluation_loaders(self._trainer)
        return _evaluation.batches(self._trainer, loader) if is_shared else iter(loader)

    def _evaluation_step(self, step: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        loaders = _private.evaluation_loaders(self._trainer) if self._is_with_others else []
        tail = args[-1:] if len(loaders) > 1 else ()  # Lightning then passes `dataloader_idx`.
        which = tail[0] if tail else 0
        if not loaders or not isinstance(loaders[which][0], _loaders.StandIn):
            return step(*args)

        def run(index: int, inputs: Any) -> tuple[Any, Record]:
            batch = self._to_module(inputs, which)
            head = (batch, index)[: len(args) - len(tail)]  # The step need not take `batch_idx`.
            return self._recorder.record(batch, step, *head, *tail)

        with self._in_job():
            if which not in self._outputs:
                stand_in, count = loaders[which]
                parts = self._trainer, self._job, self._recorder
                self._outputs[which] = _evaluation.outputs(*parts, stand_in.loader, count, run)
            return next(self._outputs[which])

    # Communication. Every replica holds the totals of all the data, as a single process would.

    def reduce(self, tensor: _Value, *args: Any, **kwargs: Any) -> _Value:
        if self.model is not self._module:
            reason = "the replicas run different numbers of batches. `self.log` needs none"
            raise _refusals.refusal("a collective in training_step", reason)
        if self._training:
            self._training.hooks.refuse_reduction(_private.current_hook(self._module))
        return tensor

    def all_gather(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.reduce(tensor)[None]

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        values = self._gather("broadcast", obj)
        value = values[src] if len(values) > 1 else values[0]
        # What Lightning broadcasts itself, such as a folder, reaches a newcomer with the state.
        is_lightnings = sys._getframe(1).f_globals.get("__name__", "").startswith("lightning.")
        if not (self._job.has_started or is_lightnings or self._trainer.sanity_checking):
            with contextlib.suppress(TypeError):
                self._broadcasts.append(digest_of(value))
        return value

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return (min if all else max)(self._gather("decision", bool(decision)))

    def barrier(self, name: str | None = None) -> None:
        # A newcomer may make its validation loader in a later epoch than the others.
        if not (name == "val_dataloader()" and self._training and self._trainer.state.fn == "fit"):
            self._gather("barrier", None)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        save = self.checkpoint_io.save_checkpoint
        self._once("save", lambda: save(checkpoint, filepath, storage_options=storage_options))

    def remove_checkpoint(self, filepath: Any) -> None:
        self._once("remove", lambda: self.checkpoint_io.remove_checkpoint(filepath))

    def _gather(self, name: str, value: _Value) -> list[_Value]:
        values = None
        if self._is_with_others:
            with self._in_job():
                values = self._job.gather(name, to_host(value))
        elif not (self._job.has_started or self._trainer.interrupted):
            values = self._job.gather_founders(to_host(value))
        return [to_device(each, self.root_device) for each in values] if values else [value]

    def _once(self, name: str, action: Callable[[], None]) -> None:
        if self._is_with_others:
            with self._in_job():
                self._job.once(name, action)
        elif self.is_global_zero:
            action()

    @property
    def _is_with_others(self) -> bool:
        """Whether the other replicas are at the same place in Lightning's code, between steps."""
        is_behind = self._training is not None and self._training.state.is_catching_up
        is_apart = self._is_in_job or self._trainer.interrupted or self._trainer.sanity_checking
        return self._job.has_started and not (is_behind or is_apart)

    @contextlib.contextmanager
    def _in_job(self) -> Iterator[None]:
        """Surrounds the calls of the job, after each of which this replica may have a new rank."""
        self._is_in_job = True
        try:
            yield
            previous, self._rank = self._rank, self._job.rank
            rank_zero_only.rank = self._rank  # type: ignore[attr-defined]
            if previous and not self._rank:
                _reporting.take_over(self._trainer)
        finally:
            self._is_in_job = False

    def _to_module(self, inputs: Any, loader_index: int = 0) -> Any:
        converted = self.precision_plugin.convert_input(inputs)
        batch = _private.before_transfer(self._module, converted, loader_index)
        return self.batch_to_device(batch, dataloader_idx=loader_index)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _trainer(self) -> Trainer:
        return self._module.trainer
