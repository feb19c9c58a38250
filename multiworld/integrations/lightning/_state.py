"""What a newcomer copies of the trainer, beside the model, the optimizer and the schedulers."""

import copy
import enum
import uuid
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from torch import nn

from multiworld.integrations.lightning import _private
from multiworld.integrations.lightning._records import Recorder

_FORMAT = 1


class Point(enum.IntEnum):
    """The places in Lightning's loop at which a replica heals others."""

    START = 0  # Before the first epoch's hooks.
    FETCH = 1  # Before a step's first batch and its hooks.
    STEP = 2  # After that batch's `on_train_batch_start`, because the step is being repeated.
    END = 3  # After `on_train_end`.


class TrainerState:
    """The trainer's own state, which a newcomer copies from a live replica, its donor.

    The newcomer runs some of Lightning's hooks before it reaches the donor's `Point`. The donor's
    state includes their effects already, so it is loaded anew at each point on the way.
    """

    def __init__(self, trainer: Trainer, recorder: Recorder) -> None:
        self._trainer, self._recorder = trainer, recorder
        self.point = Point.START
        self._received: dict[str, Any] | None = None
        # The key differs in every process, so that a donor's state is not loaded into this
        # replica's tensors, which may have other shapes and devices.
        self._key = uuid.uuid4().hex

    @property
    def is_catching_up(self) -> bool:
        return self._received is not None

    def entries(self) -> dict[str, Any]:
        """Returns the `state` for `Replicas`."""
        trainer = self._trainer
        entries = {"model": trainer.lightning_module, "optimizer": trainer.optimizers[0]}
        for index, config in enumerate(trainer.lr_scheduler_configs):
            entries[f"scheduler {index}"] = config.scheduler
        for callback in _private.callbacks_of(trainer):  # `WeightAveraging` has its own model.
            for name, value in vars(callback).items():
                if isinstance(value, nn.Module) and value is not trainer.lightning_module:
                    entries[f"{name} of {callback.state_key}"] = value
        return entries | {"trainer": self}

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = self._received or {
            "format": _FORMAT,
            "point": int(self.point),
            "lightning": _private.dump(trainer),
            "records": self._recorder.state_dict(),
            "metrics": dict(trainer.callback_metrics),
            "rates": [group.get("lr") for group in trainer.optimizers[0].param_groups],
            "should_stop": trainer.should_stop,
        }
        return {self._key: state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        (state,) = state_dict.values()
        if state["format"] != _FORMAT:
            raise ValueError(
                f"the trainer's state has format {state['format']!r}, but this release of"
                f" multiworld reads format {_FORMAT}"
            )
        self._received = state

    def catch_up(self, point: Point) -> None:
        """Loads the donor's state, if this replica has one and has just come to `point`."""
        if self._received is None:
            return
        trainer, state = self._trainer, copy.deepcopy(self._received)
        _private.restore(trainer, state["lightning"])
        self._recorder.load_state_dict(state["records"])
        trainer.callback_metrics.update(state["metrics"])
        trainer.should_stop = state["should_stop"]
        for group, rate in zip(trainer.optimizers[0].param_groups, state["rates"], strict=True):
            group["lr"] = rate
        for callback in _private.callbacks_of(trainer):
            if isinstance(callback, Timer):  # It adds its own time to the donor's.
                callback.on_train_start(trainer, trainer.lightning_module)
        if point == Point.START != state["point"]:
            _private.forget_restart(trainer)
        if state["point"] == point or (state["point"] == Point.END and not trainer.fit_loop.done):
            self._received = None  # In the second case, a finished run has been given more steps.
