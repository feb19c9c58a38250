"""The training state: what a newcomer copies from a donor, and what must match before it can."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from multiworld._c10d.private.training.fsdp import stored_parameters
from multiworld._c10d.private.training.rollback import non_persistent_buffers
from multiworld._codec.manifest import Builder, MismatchError, alias_indices, describe, tensor_spec
from multiworld.training import _configuration
from multiworld.training._configuration import Describer, named_parameters, optimized_parameters
from multiworld.training._position import PositionTracker

_MISSING = "missing"


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _undo_casts(optimizer: torch.optim.Optimizer, loaded: Mapping[str, Any]) -> None:
    """Restores the donor's dtypes, which `load_state_dict` casts to those of the parameters."""
    saved = loaded.get("state", {})
    for group, theirs in zip(optimizer.param_groups, loaded.get("param_groups", ()), strict=False):
        for parameter, index in zip(group["params"], theirs["params"], strict=False):
            own = optimizer.state.get(parameter, {})
            for key, value in saved.get(index, {}).items():
                is_tensor = all(isinstance(each, torch.Tensor) for each in (value, own.get(key)))
                if is_tensor and own[key].dtype != value.dtype:
                    own[key] = value.to(own[key].device)


def _require_match(ours: dict[str, str], theirs: dict[str, str], initial: dict[str, str]) -> None:
    """Raises unless each of our entries equals either the donor's present or its initial one."""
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
        self.entries = entries  # The user's own mapping, which may grow until the first step.
        self.models: list[nn.Module] = []  # The models given to `ddp()` and `hsdp()`.
        self.describers: list[Describer] = []  # One for each of `models`.
        self.extras: dict[str, Any] = {}  # What `diloco()` adds, unless `entries` has it too.
        self.settings: dict[str, str] = {}  # Compared with the donor's, but never copied.
        self.stream = PositionTracker()  # For the stream that `batches()` reads, if there is one.
        # The configuration at the start of the run. A program may change it later, for example by
        # freezing a layer at some step, and a newcomer with the same program has not done so yet.
        self._initial: dict[str, str] | None = None
        # The donor's present and initial configuration, kept from `prepare` for `load`.
        self._received: tuple[dict[str, str], dict[str, str]] = {}, {}

    def modules(self) -> list[nn.Module]:
        return [each for each in self.all_entries().values() if isinstance(each, nn.Module)]

    def parameters(self) -> Iterator[torch.Tensor]:
        for key, value in self.all_entries().items():
            if isinstance(value, nn.Module):
                yield from value.parameters()
            yield from (parameter for _, parameter in optimized_parameters(key, value))

    def trained_parameters(self) -> list[tuple[str, torch.Tensor]]:
        """Returns the parameters that a step updates, by name, in the same order on every replica.

        If the state has optimizers, parameters that are neither optimized nor averaged are omitted.
        """
        values = self.all_entries()
        names = {id(p): (name, p) for name, p in named_parameters(values).items()}
        optimized = {
            id(parameter): (name, parameter)
            for key, value in sorted(values.items())
            for name, parameter in optimized_parameters(key, value)
        }
        averaged = {id(p) for model in self.models for p in stored_parameters(model).values()}
        wanted = averaged | optimized.keys() if optimized else names.keys()
        others = [pair for key, pair in optimized.items() if key not in names]
        return [pair for key, pair in names.items() if key in wanted] + others

    def all_entries(self) -> dict[str, Any]:
        """Returns the entries, plus the stream's position and the extras and models they lack."""
        if not all(isinstance(name, str) for name in self.entries):
            raise TypeError(f"the keys of state must be strings, not {list(self.entries)}")
        listed = [each for each in self.entries.values() if isinstance(each, nn.Module)]
        covered = {id(parameter) for module in listed for parameter in module.parameters()}
        known = set(map(id, self.entries.values()))
        extras = {name: each for name, each in self.extras.items() if id(each) not in known}
        return {**self.entries, "<stream>": self.stream, **extras} | {
            f"<model {index}>": model
            for index, model in enumerate(self.models)
            if not covered.issuperset(map(id, model.parameters()))
        }

    def state_dicts(self) -> dict[str, Any]:
        # All shards need the same order, since `state_dict()` may run collectives among them.
        return {
            name: value.state_dict() if _is_stateful(value) else value
            for name, value in sorted(self.all_entries().items())
        }

    def _buffers(self) -> dict[str, torch.Tensor]:
        """Returns the non-persistent buffers. Caches grow, so the key includes the shape."""
        return {
            f"{name}.{key} {tensor_spec(buffer)}": buffer
            for name, value in self.all_entries().items()
            if isinstance(value, nn.Module)
            for key, buffer in non_persistent_buffers(value).items()
        }

    def _schema(self, values: dict[str, Any]) -> dict[str, str]:
        """Describes what training never changes. `Builder` also compares each tensor."""
        schema = dict(self.settings)
        for name, value in self.all_entries().items():
            path = f"state[{name!r}]"
            type_matters = isinstance(value, torch.optim.Optimizer | LRScheduler)
            schema[path] = type(value).__name__ if type_matters else "present"
            if isinstance(value, nn.Module):
                for key, item in values[name].items():
                    is_tensor = isinstance(item, torch.Tensor)
                    schema[f"{path}[{key!r}]"] = str(tensor_spec(item)) if is_tensor else "present"
            for key, parameter in optimized_parameters(name, value):
                schema[key] = str(tensor_spec(parameter))
        return schema

    def _describe(self) -> dict[str, str]:
        return _configuration.describe(self.all_entries(), self.describers)

    def pack(self) -> tuple[dict[str, Any], list[torch.Tensor]]:
        """Returns the manifest and the tensors to send. The tensors are not copies."""
        values, tensors = self.state_dicts(), list[torch.Tensor]()
        trees = [describe(values, "state", tensors), describe(self._buffers(), "buffers", tensors)]
        present = self._describe()
        initial = self._initial = self._initial or present
        changed = [key for key in initial | present if initial.get(key) != present.get(key)]
        return {
            "outline": self._schema(values),
            "trees": trees,
            "twins": alias_indices(tensors),
            "configuration": present,
            "initial": {key: initial.get(key, _MISSING) for key in changed},
        }, tensors

    def fingerprint(self) -> int:
        """Returns a digest of the schema and configuration, and records the latter as initial."""
        self._initial = None
        manifest, _ = self.pack()
        compared = manifest["outline"], manifest["configuration"]
        return zlib.crc32(json.dumps(compared, sort_keys=True).encode())

    def prepare(
        self, manifest: bytes | bytearray, gpu: torch.device | None
    ) -> tuple[dict[str, Any], list[torch.Tensor], torch.device | None]:
        """Checks a donor's manifest without changing the state. `gpu` is the world's, if any.

        Returns the values for `load`, the tensors to receive into first, and the GPU through which
        CUDA tensors will arrive. That GPU is None if they arrive as CPU tensors.
        """
        values, buffers = self.state_dicts(), self._buffers()
        gpu = gpu or _first_gpu(values)
        ours, builder = self._schema(values), Builder(self.parameters(), gpu)
        configuration = self._describe()
        try:
            description = json.loads(manifest)
            if "error" in description:
                raise MismatchError(f"theirs cannot be sent: {description['error']}")
            _require_match(ours, description["outline"], {})
            present = description.get("configuration", configuration)
            initial = description.get("initial", {})
            _require_match(configuration, present, initial)
            full_initial = {k: v for k, v in (present | initial).items() if v != _MISSING}
            self._received = present, full_initial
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

    def load_values(self, values: Mapping[str, Any]) -> None:
        """Loads what `state_dicts` has returned, here or elsewhere."""
        for name, own in sorted(self.all_entries().items()):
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

    def load(self, values: Mapping[str, Any]) -> None:
        """Loads the values from `prepare`, and the donor's configuration."""
        self.load_values(values)
        present, self._initial = self._received
        for name, parameter in named_parameters(self.all_entries()).items():
            if (wanted := present.get(f"{name}.requires_grad")) is not None:
                parameter.requires_grad_(wanted == "True")
