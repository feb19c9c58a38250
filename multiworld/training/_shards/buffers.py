"""The non-persistent buffers that have changed since `build`, which no state dict holds.

The others are left to `build`, since they may depend on the mesh, and are often large constants.
"""

import logging
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from multiworld._c10d.private.training.rollback import non_persistent_buffers
from multiworld._codec.manifest import local_shard
from multiworld.training._digest import tensor_digests
from multiworld.training._shards.majority import spec_of

BUFFERS = "<buffers>"  # Their key among the state dicts.

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))

_log = logging.getLogger("multiworld.training")

_Key = tuple[str, str]  # The path of a module, and the name of its buffer.


class _Built(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    spec: str
    digest: list[int]


def _digests(buffers: Mapping[_Key, torch.Tensor]) -> dict[_Key, list[int]]:
    """DTensors have none: all ranks must keep their shards, whichever of them have changed."""
    plain = {key: each.detach() for key, each in buffers.items() if not isinstance(each, DTensor)}
    digests = tensor_digests([*plain.values()], b"").tolist() if plain else []
    return dict(zip(plain, digests, strict=True))


def _scalars(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _TORCH_ATTRIBUTES and isinstance(value, int | float | str | None)
    }


class ChangedBuffers:
    """Make it right after `build`.

    A cache often has an attribute beside it, such as the length of a rotary table. So the changed
    numbers and strings of a buffer's module go with the buffer.
    """

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries
        digests = _digests(buffers := self._buffers())
        self._built = {
            key: _Built(weakref.ref(each), spec_of(each), digests.get(key, []))
            for key, each in buffers.items()
        }
        self._scalars = {path: _scalars(module) for path, module in self._modules().items()}

    def state_dict(self) -> dict[str, Any]:
        if not (buffers := self._buffers()) and not self._built:
            return {}
        modules, digests, changed = self._modules(), _digests(buffers), dict[str, Any]()
        for key in self._built | buffers:
            (path, name), built, value = key, self._built.get(key), buffers.get(key)
            if value is None and getattr(modules.get(path), name, True) is not None:
                continue  # Only a buffer that has been set to None has changed by going missing.
            if (
                value is None
                or built is None
                or (built.spec, built.digest) != (spec_of(value), digests.get(key))
            ):
                if path not in changed:
                    changed[path] = {"attributes": self._changed_scalars(path, modules[path])}
                changed[path].setdefault("buffers", {})[name] = {
                    "value": value,
                    "built": built.spec if built else None,
                    "is_in_place": bool(built and value is not None and built.tensor() is value),
                }
        return changed

    def load_state_dict(self, changed: Mapping[str, Any]) -> None:
        modules = self._modules() if changed else {}
        for path, theirs in changed.items():
            if path not in modules:
                continue
            if name := next(self._built_otherwise(path, theirs["buffers"]), None):
                _log.warning("%s.%s is reset, since build now gives it another shape", path, name)
                continue
            for name, value in theirs["attributes"].items():
                setattr(modules[path], name, value)
            for name, each in theirs["buffers"].items():
                own, value = getattr(modules[path], name, None), each["value"]
                if each["is_in_place"] and own is not None and spec_of(own) == spec_of(value):
                    local_shard(own).copy_(local_shard(value))  # Others may refer to it too.
                else:
                    modules[path].register_buffer(name, value, persistent=False)

    def unchanged(self, changed: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the spec and digest of each buffer that the state dict `changed` leaves out."""
        return {
            f"{path}.{name}": [built.spec, built.digest]
            for (path, name), built in self._built.items()
            if name not in changed.get(path, {}).get("buffers", ())
        }

    def warn_of_new_values(self, unchanged: Mapping[str, Any]) -> None:
        """Warns of the buffers that `build` has filled differently for the earlier members.

        That is no error, since the values may depend on the mesh or be uninitialized memory.
        """
        names = [
            name
            for name, (spec, digest) in self.unchanged({}).items()
            if name in unchanged and unchanged[name][0] == spec and unchanged[name][1] != digest
        ]
        if names:
            _log.warning(
                "build has given new values to the non-persistent buffers %s. If they are random,"
                " make them persistent, so that a recovery restores them",
                ", ".join(names),
            )

    def by_path(self) -> dict[str, torch.Tensor]:
        """Returns the buffers by the paths that their values would have in the state dicts."""
        return {
            f"state[{BUFFERS!r}][{path!r}]['buffers'][{name!r}]['value']": each
            for (path, name), each in self._buffers().items()
        }

    def _built_otherwise(self, path: str, theirs: Mapping[str, Any]) -> Iterator[str]:
        """Yields the buffers whose shapes depend on the mesh, so that the old values do not fit."""
        for name, each in theirs.items():
            if each["built"] != (own.spec if (own := self._built.get((path, name))) else None):
                yield name

    def _changed_scalars(self, path: str, module: nn.Module) -> dict[str, Any]:
        built = self._scalars.get(path, {})
        return {k: v for k, v in _scalars(module).items() if k not in built or built[k] != v}

    def _roots(self) -> dict[str, nn.Module]:
        return {key: each for key, each in self._entries.items() if isinstance(each, nn.Module)}

    def _modules(self) -> dict[str, nn.Module]:
        return {
            f"{key}.{prefix}".rstrip("."): module
            for key, root in self._roots().items()
            for prefix, module in root.named_modules()
        }

    def _buffers(self) -> dict[_Key, torch.Tensor]:
        buffers = {}
        for key, root in self._roots().items():
            for dotted, buffer in non_persistent_buffers(root).items():
                prefix, _, name = dotted.rpartition(".")
                buffers[f"{key}.{prefix}".rstrip("."), name] = buffer
        return buffers
