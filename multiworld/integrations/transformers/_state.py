"""The part of a `Trainer`'s own state that a newcomer needs."""

import json
from collections.abc import Mapping
from typing import Any

from transformers.trainer_callback import ExportableState

# The fields of `TrainerState` that change during a run.
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
# The attributes of `Trainer` from which it computes what it logs. Not every version has all.
_COUNTERS = (
    *("current_flos", "_total_loss_scalar", "_globalstep_last_logged"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)
_LOSS = "_tr_loss"


class LoopState:
    """An entry of the replicas' state."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.has_begun = False  # Whether the run is past the evaluation of `eval_on_start`.

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        # A run that has only reached its `max_steps` may be resumed with more.
        has_stopped = trainer.control.should_training_stop and state.global_step < state.max_steps
        return {
            # A user's logs may hold anything, and must not keep a newcomer out.
            "progress": json.dumps({name: getattr(state, name) for name in _PROGRESS}, default=str),
            "counters": {name: getattr(trainer, name, 0) for name in _COUNTERS},
            "loss": getattr(trainer, _LOSS),
            "callbacks": {
                name: each.state().get("attributes", {}) for name, each in self._callbacks().items()
            },
            "has_begun": self.has_begun,
            "has_stopped": has_stopped,
        }

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        trainer, callbacks = self._trainer, self._callbacks()
        if callbacks.keys() != values["callbacks"].keys():
            raise ValueError(
                f"the callbacks with a state are {list(callbacks)} here, but"
                f" {list(values['callbacks'])} in the run"
            )
        progress = json.loads(values["progress"])
        for name in _PROGRESS:
            setattr(trainer.state, name, progress[name])
        for name in _COUNTERS:
            setattr(trainer, name, values["counters"][name])
        getattr(trainer, _LOSS).copy_(values["loss"])
        for key, callback in callbacks.items():
            for name, value in values["callbacks"][key].items():
                setattr(callback, name, value)
        self.has_begun = values["has_begun"]
        trainer.control.should_training_stop = values["has_stopped"]

    def _callbacks(self) -> dict[str, Any]:
        """Sorts them, since `Trainer` reorders those that it restores from a checkpoint."""
        found = filter(
            lambda each: isinstance(each, ExportableState), self._trainer.callback_handler.callbacks
        )
        ordered = sorted(found, key=lambda each: type(each).__name__)
        return {f"{index} {type(each).__name__}": each for index, each in enumerate(ordered)}
