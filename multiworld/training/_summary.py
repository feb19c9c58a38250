"""What a saved state records beside its values, so that only the same program loads it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LRScheduler

from multiworld._codec.manifest import MismatchError
from multiworld.training._configuration import named_parameters
from multiworld.training._state import State


def _outline(state: State) -> dict[str, str]:
    """Describes what must not change when a run resumes, besides the tensors' properties."""
    outline = {
        f"state[{name!r}]": type(value).__name__
        if isinstance(value, torch.optim.Optimizer | LRScheduler)
        else "present"
        for name, value in state.all_entries().items()
    }
    return outline | {key: text for key, text in state.settings.items() if key == "the sampler"}


def summarize(state: State) -> dict[str, Any]:
    parameters = named_parameters(state.all_entries())
    frozen = [name for name, each in parameters.items() if not each.requires_grad]
    return {"outline": _outline(state), "frozen": frozen}


def require_outline(state: State, summary: Mapping[str, Any]) -> None:
    outline = _outline(state)
    for key in outline | summary["outline"]:
        here, there = (each.get(key, "missing") for each in (outline, summary["outline"]))
        if here != there:
            raise MismatchError(f"{key} is {here} here, but {there} there")


def restore(
    state: State, values: Mapping[str, Any], summary: Mapping[str, Any], on_mismatch: str
) -> None:
    """Loads the values. `on_mismatch` begins the message of the ValueError if they do not fit."""
    try:
        state.load_values(values)
    except dist.DistError:
        raise
    except Exception as error:
        raise ValueError(f"{on_mismatch}: {error}") from error
    frozen = set(summary["frozen"])
    for name, parameter in named_parameters(state.all_entries()).items():
        parameter.requires_grad_(name not in frozen)
