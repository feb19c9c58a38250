"""Reads and loads one rank's share of a `ZeroRedundancyOptimizer`, without communicating.

The optimizer's own `state_dict` is of no use here, since it needs the whole state gathered on one
rank.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch


def is_zero(value: object) -> bool:
    # Importing that module takes long, and a program that has such an optimizer has done so.
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(value, module.ZeroRedundancyOptimizer)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Returns the optimizer's parameters, in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


class ZeroShare:
    """Its state dict numbers the parameters as the whole optimizer does, whoever owns them."""

    def __init__(self, zero: Any) -> None:
        if not hasattr(zero, "optim"):
            raise TypeError("a ZeroRedundancyOptimizer with overlap_with_ddp cannot be resharded")
        self.whole: torch.optim.Optimizer = zero
        self.local: torch.optim.Optimizer = zero.optim

    def owned(self) -> list[int]:
        """Returns the number in the whole optimizer of each parameter of the local one."""
        numbers = {id(each): number for number, each in enumerate(parameters_of(self.whole))}
        return [numbers[id(each)] for each in parameters_of(self.local)]

    def state_dict(self) -> dict[str, Any]:
        owned = self.owned()
        return {
            "state": {owned[i]: value for i, value in self.local.state_dict()["state"].items()},
            "param_groups": [_settings(group) for group in self.whole.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state, settings = state_dict["state"], state_dict["param_groups"]
        local = self.local.state_dict()
        local["state"] = {i: state[each] for i, each in enumerate(self.owned()) if each in state}
        for groups in local["param_groups"], self.whole.param_groups:
            for group, loaded in zip(groups, settings, strict=True):
                group.update(loaded)
        self.local.load_state_dict(local)
