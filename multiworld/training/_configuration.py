"""Describes the configuration that decides which gradients are averaged, and what they update.

A newcomer compares its description with its donor's, so the text of the entries is part of the
protocol. They name parameters by their path in the state, since shapes do not tell them apart.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from multiworld._c10d.private.training.ddp import unwrapped_name
from multiworld._c10d.private.training.fsdp import stored_parameters

NameOf = Callable[[torch.Tensor], str]
Entries = Iterator[tuple[str, str]]
Describer = Callable[[NameOf], Entries]


def named_parameters(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Returns a state's parameters. One that is tied or listed twice appears under each name."""
    named: dict[str, torch.Tensor] = {}
    for key, value in sorted(values.items()):
        if isinstance(value, nn.Module):
            for name, parameter in stored_parameters(value).items():
                named[f"state[{key!r}].{unwrapped_name(name)}"] = parameter
        elif isinstance(value, nn.Parameter) or (
            isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
        ):
            named[f"state[{key!r}]"] = value
    return named


def optimized_parameters(key: str, value: object) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the parameters of `state[key]` with their names, if that value is an optimizer."""
    if isinstance(value, torch.optim.Optimizer):
        for g, group in enumerate(value.param_groups):
            for p, parameter in enumerate(group["params"]):
                yield f"parameter {p} in group {g} of state[{key!r}]", parameter


def describe(values: Mapping[str, Any], describers: list[Describer]) -> dict[str, str]:
    """Describes a state. `describers` add the entries of the DDP and HSDP wrappers."""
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
        entries.update((name, name_of(each)) for name, each in optimized_parameters(key, value))
    for each in describers:
        entries.update(each(name_of))
    return entries


def _layers(root: nn.Module, path: str) -> Entries:
    """Describes the layers of `torch.nn` only: other modules' attributes may validly differ."""
    for name, module in root.named_modules():
        kind = next(each for each in type(module).__mro__ if _is_torch_layer(each))
        if kind is not nn.Module:
            constants = [each for each in getattr(kind, "__constants__", ()) if each != "inplace"]
            arguments = ", ".join(
                f"{each}={value!r}"
                for each in sorted(constants)
                if isinstance(value := vars(module).get(each), int | float | str | tuple)
            )
            yield (
                f"layer {path}.{unwrapped_name(name)}".rstrip("."),
                f"{kind.__name__}({arguments})",
            )


def _is_torch_layer(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.modules.")
