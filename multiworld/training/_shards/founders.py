"""Compares the states of the members that start a run, which have no snapshot to be checked by."""

import numbers

import torch
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler

from multiworld.training._configuration import Entries, named_parameters, optimized_parameters
from multiworld.training._shards.majority import describe_difference, most_common, spec_of
from multiworld.training._shards.messages import gather
from multiworld.training._shards.samples import name_of, require_replicated
from multiworld.training._shards.state import ShardedState
from multiworld.training._snapshot import flatten

# The settings of an optimizer that only choose its kernels, and so may differ with the hardware.
_KERNEL_SETTINGS = "foreach", "fused", "capturable"


def are_founders_alike(state: ShardedState) -> bool:
    """Returns False if a member that differs must leave first.

    Raises:
        ValueError: This process differs from most, or nobody's state can be resharded.
    """
    world, values = state.world, state.state_dicts()
    own = dict(_describe(state))
    for path, value in flatten(values, ()):
        if isinstance(value, DTensor):
            own[name_of(path)] = f"{spec_of(value)} placed as {value.placements}"
    descriptions, summaries = zip(*gather(world, [own, state.summary(values)]), strict=True)
    expected = most_common(descriptions)
    count = descriptions.count(expected)
    # Without a majority, the ranks may differ by design, as the stages of a pipeline do.
    if count == world.size or 2 * count <= world.size:
        require_replicated(summaries)
    if own != expected:
        raise ValueError(
            f"this process's state does not match that of world {world.name!r}:"
            f" {describe_difference(own, expected)}"
        )
    return count == world.size


def _describe(state: ShardedState) -> Entries:
    """Describes what is trained, and how. Other entries may validly differ between the ranks."""
    parameters = named_parameters(state.entries)
    names = {id(each): name for name, each in parameters.items()}
    for name, each in parameters.items():
        yield name, ("" if each.requires_grad else "frozen ") + spec_of(each)
    for key, value in state.entries.items():
        if isinstance(value, torch.optim.Optimizer | LRScheduler):
            yield f"state[{key!r}]", type(value).__name__
        if isinstance(value, torch.optim.Optimizer):
            yield from _settings(key, value)
        for name, each in optimized_parameters(key, value):
            yield name, names.get(id(each), spec_of(each))


def _settings(key: str, optimizer: torch.optim.Optimizer) -> Entries:
    for number, group in enumerate(optimizer.param_groups):
        for name, value in group.items():
            items = value if isinstance(value, tuple) else [value]
            if name not in _KERNEL_SETTINGS and all(map(_is_number, items)):
                text = ", ".join(f"{float(each):g}" for each in items)
                yield f"{name} in group {number} of state[{key!r}]", text


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and not value.ndim)
