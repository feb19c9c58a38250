"""Describes all that decides which gradients are averaged with which, and what they update.

A newcomer compares its description with its donor's. The entries are text, and name a parameter by
its place in the state, since two parameters of one shape are otherwise indistinguishable.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from multiworld._c10d.private.training import plain_name, stored_parameters

NameOf = Callable[[torch.Tensor], str]
Entries = Iterator[tuple[str, str]]


def named_parameters(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The parameters of a state. One that is tied or listed twice appears under each name."""
    named: dict[str, torch.Tensor] = {}
    for key, value in sorted(values.items()):
        if isinstance(value, nn.Module):
            for name, parameter in stored_parameters(value).items():
                named[f"state[{key!r}].{plain_name(name)}"] = parameter
        elif isinstance(value, nn.Parameter) or _is_trained_leaf(value):
            named[f"state[{key!r}]"] = value
    return named


def _is_trained_leaf(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def describe(
    values: Mapping[str, Any], averagers: list[Callable[[NameOf], Entries]]
) -> dict[str, str]:
    """`averagers` describe the models that were given to `ddp()` and `hsdp()`."""
    named = named_parameters(values)
    first_names = {id(parameter): name for name, parameter in reversed(named.items())}

    def name_of(parameter: torch.Tensor) -> str:
        return first_names.get(id(parameter), "a tensor outside the state's modules")

    entries = {}
    for name, parameter in named.items():
        entries[f"{name}.requires_grad"] = str(parameter.requires_grad)
        entries[name] = "separate" if name_of(parameter) == name else name_of(parameter)
    for key, value in values.items():
        if isinstance(value, nn.Module):
            entries.update(_layers(value, f"state[{key!r}]"))
        elif isinstance(value, torch.optim.Optimizer):
            for g, group in enumerate(value.param_groups):
                for p, parameter in enumerate(group["params"]):
                    entries[f"parameter {p} in group {g} of state[{key!r}]"] = name_of(parameter)
    for each in averagers:
        entries.update(each(name_of))
    return entries


def _layers(root: nn.Module, path: str) -> Entries:
    """Torch's own layers and their arguments. Other modules may hold what rightly differs."""
    for name, module in root.named_modules():
        kind = next(each for each in type(module).__mro__ if _is_torch_layer(each))
        if kind is not nn.Module:
            constants = [each for each in getattr(kind, "__constants__", ()) if each != "inplace"]
            arguments = ", ".join(
                f"{each}={value!r}"
                for each in sorted(constants)
                if isinstance(value := vars(module).get(each), int | float | str | tuple)
            )
            yield f"layer {path}.{plain_name(name)}".rstrip("."), f"{kind.__name__}({arguments})"


def _is_torch_layer(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.modules.")
