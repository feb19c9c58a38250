"""The outer state, which is equal on all replicas: the global parameters and their optimizer.

A checkpoint holds it in the entry `<diloco>`, with the optimizer in `<outer optimizer>`:

    format      1.
    fragments   Their number.
    counts      `rounds`, `merged_at`, `equal_at` and `data`, as described in `Outer`.
    global      The global values of each trained parameter, by name.
    places      The fragment of each such parameter, and the first step that could change it.
"""

import functools
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from multiworld._c10d.private.training.ddp import unwrapped_name
from multiworld._c10d.private.training.fsdp import stored_parameters
from multiworld._codec.digest import memory_of
from multiworld._codec.manifest import local_shard
from multiworld.training._digest import tensor_digests
from multiworld.training._diloco.schedule import Round
from multiworld.training._status import NO_STEP

_FORMAT = 1

# Streaming DiLoCo's alpha: the weight of a replica's own parameters against the global ones, if it
# has taken steps since the round started.
_MIX = 0.5

# The optimizers that a round is stepping now. An earlier `Outer` may have reserved the same one.
_stepping: set[torch.optim.Optimizer] = set()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this process's elements, as real numbers in the tensor's own memory."""
    shard = local_shard(tensor)
    return torch.view_as_real(shard) if shard.is_complex() else shard


def _parts(vector: torch.Tensor, tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Cuts a vector into views with the shapes of the tensors' real elements."""
    start = 0
    for tensor in map(_real, tensors):
        yield vector[start : start + tensor.numel()].view(tensor.shape)
        start += tensor.numel()


class Outer:
    """An entry of the training state, so newcomers receive it and checkpoints hold it."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None, fragments: int
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer | None):
            raise TypeError(f"outer must be a torch.optim.Optimizer or None, not {optimizer!r}")
        self._model, self._optimizer, self._fragments = model, optimizer, fragments
        parameters = self.parameters()
        if not set(map(id, parameters.values())).issuperset(map(id, self._optimized())):
            raise ValueError(
                "outer must be an optimizer over the model's own parameters: make it after"
                " fully_shard, and not over copies"
            )
        if fragments > len(parameters):
            raise ValueError(
                f"fragments must be at most the model's number of parameter tensors,"
                f" {len(parameters)}, but is {fragments}"
            )
        self.rounds = 0  # How many have been applied.
        self.merged_at = NO_STEP  # The step of the last one.
        self.equal_at = NO_STEP  # The last step at which a loop began or ended with equal models.
        self.data = 0  # A digest of the global batches since the last round.
        self._global: dict[str, torch.Tensor] = {}  # As the last round has left them.
        # For each of those, its fragment and the first step that could change it.
        self._places: dict[str, tuple[int, int]] = {}
        self._others: dict[str, nn.Parameter] = {}  # The parameters that were never trained.

    @property
    def has_begun(self) -> bool:
        return self.equal_at != NO_STEP

    def reserve_optimizer(self) -> None:
        """Refuses the program's own steps of the outer optimizer, for as long as this exists."""
        if self._optimizer is None:
            return
        reference = weakref.ref(self)  # A cycle would keep the global parameters' memory.

        def refuse_other_steps(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if reference() is not None and optimizer not in _stepping:
                raise RuntimeError(
                    "this optimizer was given to diloco() as outer, so only a round may step it:"
                    " make a second optimizer for the program's own steps"
                )

        self._optimizer.register_step_pre_hook(refuse_other_steps)

    def parameters(self) -> dict[str, nn.Parameter]:
        """Returns the model's parameters. A tied one appears under its first name."""
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for name, parameter in stored_parameters(self._model).items():
            named.setdefault(id(parameter), (unwrapped_name(name), parameter))
        return dict(named.values())

    def begin(self, step: int) -> None:
        """Takes the model as the first global one. All replicas must have the same."""
        self.equal_at, self._others = step, self.parameters()
        self.include_trained(step)

    def include_trained(self, step: int) -> None:
        """Includes the parameters that have been unfrozen. Call it before they change.

        In order of decreasing size, each parameter goes to the fragment that is smallest so far.
        Equal layers thus take turns, which is the strided pattern of Streaming DiLoCo.
        """
        if not (names := [name for name, each in self._others.items() if each.requires_grad]):
            return
        sizes = [0] * self._fragments
        for name, (fragment, _) in self._places.items():
            sizes[fragment] += self._global[name].numel()
        for name in sorted(names, key=lambda name: -self._others[name].numel()):
            self._global[name] = self._others.pop(name).detach().clone()
            self._places[name] = (fragment := sizes.index(min(sizes))), step
            sizes[fragment] += self._global[name].numel()

    def names(self, round_: Round) -> list[str]:
        """Returns the names of the parameters that the round averages."""
        return [
            name
            for name, (fragment, first_step) in self._places.items()
            if fragment in round_.fragments and first_step < round_.start
        ]

    def learning_rates(self) -> list[float]:
        groups = self._optimizer.param_groups if self._optimizer else ()
        return [float(group.get("lr", 0)) for group in groups]

    def zeros(self, round_: Round) -> torch.Tensor:
        """Returns a vector with room for the round's parameters."""
        tensors = [_real(self._global[name]) for name in self.names(round_)]
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors), torch.bool)
        return torch.zeros(
            sum(each.numel() for each in tensors),
            dtype=dtype if tensors else torch.float32,
            device=next((each.device for each in tensors if each.is_cuda), "cpu"),
        )

    def gradient(self, round_: Round) -> torch.Tensor:
        """Returns this replica's outer gradient: the global parameters minus its own."""
        vector, names, own = self.zeros(round_), self.names(round_), self.parameters()
        for name, part in zip(names, _parts(vector, map(own.__getitem__, names)), strict=True):
            part.copy_(_real(self._global[name]) - _real(own[name]))
        return vector

    @torch.no_grad()
    def apply(self, round_: Round, gradient: torch.Tensor) -> None:
        """Updates the global parameters by the averaged outer gradient, and the model by them."""
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # An evaluation leaves gathered copies, which would be stale.
        own, optimized = self.parameters(), set(map(id, self._optimized()))
        names = self.names(round_)
        local: dict[str, torch.Tensor] = {}
        gradients: dict[int, torch.Tensor] = {}
        for name, part in zip(names, _parts(gradient, map(own.__getitem__, names)), strict=True):
            parameter = own[name]
            if round_.end > round_.start and parameter.requires_grad:
                local[name] = _real(parameter).clone()
            _real(parameter).copy_(_real(self._global[name]))
            # Momentum must not go on moving a parameter that has been frozen.
            if id(parameter) in optimized and (parameter.requires_grad or part.any()):
                gradients[id(parameter)] = torch.empty_like(parameter)
                _real(gradients[id(parameter)]).copy_(part)
            else:
                _real(parameter).sub_(part.to(parameter.device))
        self._step_optimizer(gradients)
        for name in names:
            _real(self._global[name]).copy_(_real(own[name]))
            if name in local:
                _real(own[name]).lerp_(local[name], _MIX)
        self.rounds, self.merged_at, self.data = self.rounds + 1, round_.end, 0
        if round_.is_last:
            self.equal_at = round_.end

    def packed_buffers(self) -> torch.Tensor:
        """Returns the bytes of the model's persistent buffers, on the CPU."""
        flat = (each.flatten().cpu() for each in self._buffers())
        parts = [e.clone(memory_format=torch.contiguous_format).view(torch.uint8) for e in flat]
        return torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *parts])

    def load_buffers(self, packed: torch.Tensor) -> None:
        buffers = self._buffers()
        for buffer, part in zip(buffers, packed.split([b.nbytes for b in buffers]), strict=True):
            values = part.clone().view(buffer.dtype).view(buffer.shape).to(buffer.device)
            if not buffer.equal(values):  # A constant one may be expanded, and so not writable.
                buffer.copy_(values)

    def digest(self) -> int:
        """Hashes every bit of this process's parameters and persistent buffers."""
        tensors = [*map(local_shard, self.parameters().values()), *self._buffers()]
        return zlib.crc32(memory_of(tensor_digests(tensors, b"")))

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "fragments": self._fragments,
            "counts": [self.rounds, self.merged_at, self.equal_at, self.data],
            "places": dict(self._places),
            "global": dict(self._global),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["format"] != _FORMAT:
            raise ValueError(
                f"DiLoCo's state has format {state['format']!r}, but this release of multiworld"
                f" reads format {_FORMAT}"
            )
        if state["fragments"] != self._fragments:
            raise ValueError(f"fragments is {self._fragments} here, but {state['fragments']} there")
        self.rounds, self.merged_at, self.equal_at, self.data = state["counts"]
        self._places, self._global = dict(state["places"]), dict(state["global"])
        self._others = {k: v for k, v in self.parameters().items() if k not in self._global}

    def _optimized(self) -> list[torch.Tensor]:
        groups = self._optimizer.param_groups if self._optimizer else ()
        return [parameter for group in groups for parameter in group["params"]]

    def _step_optimizer(self, gradients: Mapping[int, torch.Tensor]) -> None:
        """Steps only the parameters whose ids are given, and keeps the program's own gradients."""
        if self._optimizer is None or not gradients:
            return
        kept = [(parameter, parameter.grad) for parameter in self._optimized()]
        try:
            for parameter, _ in kept:
                parameter.grad = gradients.get(id(parameter))
            _stepping.add(self._optimizer)
            self._optimizer.step()
        finally:
            _stepping.discard(self._optimizer)
            for parameter, gradient in kept:
                parameter.grad = gradient

    def _buffers(self) -> Sequence[torch.Tensor]:
        stored = set(map(id, self._model.state_dict(keep_vars=True).values()))
        buffers = (each for each in self._model.buffers() if id(each) in stored)
        return [local_shard(each) for each in buffers if each.numel()]
