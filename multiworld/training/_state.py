"""Everything that a newcomer needs from the others, and what it must have in common with them."""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from multiworld._c10d.private.training import stored_parameters, unsaved_buffers
from multiworld._codec.manifest import Builder, MismatchError, alias_indices, describe, tensor_spec
from multiworld.training import _configuration
from multiworld.training._configuration import Entries, NameOf

_MISSING = "missing"


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _undo_casts(optimizer: torch.optim.Optimizer, loaded: Mapping[str, Any]) -> None:
    """Loading casts state to its parameter's dtype, so it would no longer be the donor's."""
    saved = loaded.get("state", {})
    for group, theirs in zip(optimizer.param_groups, loaded.get("param_groups", ()), strict=False):
        for parameter, index in zip(group["params"], theirs["params"], strict=False):
            own = optimizer.state.get(parameter, {})
            for key, value in saved.get(index, {}).items():
                is_tensor = all(isinstance(each, torch.Tensor) for each in (value, own.get(key)))
                if is_tensor and own[key].dtype != value.dtype:
                    own[key] = value.to(own[key].device)


def _require_alike(ours: dict[str, str], theirs: dict[str, str], initial: dict[str, str]) -> None:
    """An entry may also be as in `initial`, where "missing" stands for one that was."""
    for key in ours | theirs:
        here, there = (each.get(key, _MISSING) for each in (ours, theirs))
        if here not in (there, initial.get(key)):
            raise MismatchError(f"{key} is {here} here, but {there} there")


def _first_gpu(values: dict[str, Any]) -> torch.device | None:
    tensors: list[torch.Tensor] = []
    with contextlib.suppress(TypeError):  # A value that cannot be sent can still be replaced.
        describe(values, "state", tensors)
    return next((each.device for each in tensors if each.is_cuda), None)


class State:
    def __init__(self, entries: MutableMapping[str, Any]) -> None:
        self.entries = entries  # The user's own object, which may grow until the first step.
        self.models: list[nn.Module] = []  # Those whose gradients are averaged.
        self.settings: dict[str, str] = {}  # Never sent for use, only to be compared.
        self.describers: list[Callable[[NameOf], Entries]] = []  # One for each of `models`.
        # The configuration at the start of the run. A program may change it later, as by freezing
        # a layer at some step, and a newcomer that runs the same program has not done so yet.
        self._initial: dict[str, str] | None = None
        self._donors: tuple[dict[str, str], dict[str, str]] = {}, {}  # Present and initial.

    def modules(self) -> list[nn.Module]:
        return [each for each in self._all().values() if isinstance(each, nn.Module)]

    def parameters(self) -> Iterator[torch.Tensor]:
        for value in self._all().values():
            if isinstance(value, nn.Module):
                yield from value.parameters()
            elif isinstance(value, torch.optim.Optimizer):
                yield from (each for group in value.param_groups for each in group["params"])

    def trained(self) -> list[tuple[str, torch.Tensor]]:
        """The parameters whose gradients are applied, by name, in the same order on every replica.

        If the state has optimizers, a module that is neither in one nor averaged is not trained.
        """
        values = self._all()
        names = {id(p): (name, p) for name, p in _configuration.named_parameters(values).items()}
        optimized = {
            id(parameter): (f"parameter {p} in group {g} of state[{key!r}]", parameter)
            for key, value in sorted(values.items())
            if isinstance(value, torch.optim.Optimizer)
            for g, group in enumerate(value.param_groups)
            for p, parameter in enumerate(group["params"])
        }
        averaged = {id(p) for model in self.models for p in stored_parameters(model).values()}
        wanted = averaged | optimized.keys() if optimized else names.keys()
        others = [pair for key, pair in optimized.items() if key not in names]
        return [pair for key, pair in names.items() if key in wanted] + others

    def _all(self) -> dict[str, Any]:
        """The entries, and any model that is missing from them and would drift apart."""
        if not all(isinstance(name, str) for name in self.entries):
            raise TypeError(f"the keys of state must be strings, not {list(self.entries)}")
        listed = [each for each in self.entries.values() if isinstance(each, nn.Module)]
        covered = {id(parameter) for module in listed for parameter in module.parameters()}
        return dict(self.entries) | {
            f"<model {index}>": model
            for index, model in enumerate(self.models)
            if not covered.issuperset(map(id, model.parameters()))
        }

    def _values(self) -> dict[str, Any]:
        # Sorted, since `state_dict()` may run collectives inside the replica.
        return {
            name: value.state_dict() if _is_stateful(value) else value
            for name, value in sorted(self._all().items())
        }

    def _buffers(self) -> dict[str, torch.Tensor]:
        """Those in no `state_dict`. Many are caches that grow, so only a like one is filled."""
        return {
            f"{name}.{key} {tensor_spec(buffer)}": buffer
            for name, value in self._all().items()
            if isinstance(value, nn.Module)
            for key, buffer in unsaved_buffers(value).items()
        }

    def _outline(self, values: dict[str, Any]) -> dict[str, str]:
        """What training does not change. Tensors are compared one by one as well."""
        outline = dict(self.settings)
        for name, value in self._all().items():
            path = f"state[{name!r}]"
            is_tuner = isinstance(value, torch.optim.Optimizer | LRScheduler)
            outline[path] = type(value).__name__ if is_tuner else "present"
            if isinstance(value, nn.Module):
                for key, item in values[name].items():
                    is_tensor = isinstance(item, torch.Tensor)
                    outline[f"{path}[{key!r}]"] = str(tensor_spec(item)) if is_tensor else "present"
            elif isinstance(value, torch.optim.Optimizer):
                for g, group in enumerate(value.param_groups):
                    for p, parameter in enumerate(group["params"]):
                        outline[f"parameter {p} in group {g} of {path}"] = str(
                            tensor_spec(parameter)
                        )
        return outline

    def _configuration(self) -> dict[str, str]:
        return _configuration.describe(self._all(), self.describers)

    def pack(self) -> tuple[dict[str, Any], list[torch.Tensor]]:
        """A description, and the tensors themselves, not copies."""
        values, tensors = self._values(), list[torch.Tensor]()
        trees = [describe(values, "state", tensors), describe(self._buffers(), "buffers", tensors)]
        present = self._configuration()
        initial = self._initial = self._initial or present
        changed = [key for key in initial | present if initial.get(key) != present.get(key)]
        return {
            "outline": self._outline(values),
            "trees": trees,
            "twins": alias_indices(tensors),
            "configuration": present,
            "initial": {key: initial.get(key, _MISSING) for key in changed},
        }, tensors

    def fingerprint(self) -> int:
        """It is taken before the first step, and so fixes the initial configuration."""
        self._initial = None
        manifest, _ = self.pack()
        compared = manifest["outline"], manifest["configuration"]
        return zlib.crc32(json.dumps(compared, sort_keys=True).encode())

    def prepare(
        self, manifest: bytes | bytearray, gpu: torch.device | None
    ) -> tuple[dict[str, Any], list[torch.Tensor], torch.device | None]:
        """The values to `load` once the tensors have been filled. It changes nothing yet.

        `gpu` is the world's, if it has one. The third result is the GPU through which the CUDA
        tensors will arrive, or None if they come as CPU tensors.
        """
        values, buffers = self._values(), self._buffers()
        gpu = gpu or _first_gpu(values)
        ours, builder = self._outline(values), Builder(self.parameters(), gpu)
        configuration = self._configuration()
        try:
            description = json.loads(manifest)
            if "error" in description:
                raise MismatchError(f"theirs cannot be sent: {description['error']}")
            _require_alike(ours, description["outline"], {})
            present = description.get("configuration", configuration)
            initial = description.get("initial", {})
            _require_alike(configuration, present, initial)
            self._donors = present, {k: v for k, v in (present | initial).items() if v != _MISSING}
            value_tree, buffer_tree = description["trees"]
            values = builder.build(value_tree, values, "state")
            builder.build(buffer_tree, buffers, "buffers")
            builder.check_aliasing(description["twins"])
        except MismatchError:
            raise
        except Exception as error:  # The donor must not be left waiting, whatever is wrong.
            raise MismatchError(f"theirs cannot be rebuilt here: {error!r}") from error
        gpu = gpu or next((each.device for each in builder.tensors if each.is_cuda), None)
        return values, builder.tensors, None if description.get("through_cpu") else gpu

    def load(self, values: Mapping[str, Any]) -> None:
        for name, own in sorted(self._all().items()):
            value = values[name]
            if _is_stateful(own):
                own.load_state_dict(value)
                if isinstance(own, torch.optim.Optimizer):
                    _undo_casts(own, value)
            elif isinstance(own, dict | set) and type(own) is type(value):
                own.clear()
                own.update(value)
            elif isinstance(own, list) and isinstance(value, list):
                own[:] = value
            elif own is not value:
                self.entries[name] = value
        present, self._initial = self._donors
        for name, parameter in _configuration.named_parameters(self._all()).items():
            if (wanted := present.get(f"{name}.requires_grad")) is not None:
                parameter.requires_grad_(wanted == "True")
