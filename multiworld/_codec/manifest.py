"""Encodes training state as a JSON tree and a list of tensors, and rebuilds it from a peer's tree.

A node of the tree is a JSON scalar, or an object whose only key names the value's type.
"""

import copy
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from multiworld._c10d.private.mesh.elastic import differs_between_replicas
from multiworld._codec.tensors import DTYPES

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class MismatchError(ValueError):
    """A peer's state is incompatible with this process's state."""


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this process's shard of a DTensor, or all of a plain tensor, detached."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def _sharding(tensor: DTensor) -> str:
    return f"{tensor.placements} over {tensor.device_mesh.mesh_dim_names or 'its mesh'}"


def tensor_spec(tensor: torch.Tensor) -> dict[str, Any]:
    """Returns the properties that must be equal for one tensor to be received into another."""
    plain = {"shape": list(tensor.shape), "dtype": str(tensor.dtype), "device": tensor.device.type}
    if not isinstance(tensor, DTensor):
        return plain
    return plain | {"sharding": _sharding(tensor), "shard": list(local_shard(tensor).shape)}


def describe(value: object, path: str, tensors: list[torch.Tensor]) -> Any:
    """Returns the node for `value`, and appends the local shards of its tensors to `tensors`."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_meta:
            raise TypeError(f"{path} must be a dense tensor with data, to be sent to a newcomer")
        if isinstance(value, DTensor) and differs_between_replicas(value):
            raise TypeError(
                f"{path} is placed as {_sharding(value)}, but every replica must hold all of the"
                " state: use Replicate() along the elastic dimension"
            )
        tensors.append(local_shard(value))
        return {"tensor": tensor_spec(value)}
    if isinstance(value, Mapping):
        return {
            "dict": [
                [describe(key, path, tensors), describe(item, f"{path}[{key!r}]", tensors)]
                for key, item in value.items()
            ]
        }
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: [describe(each, f"{path}[{i}]", tensors) for i, each in enumerate(value)]}
    raise TypeError(
        f"{path} is a {type(value).__name__}, which cannot be sent to a newcomer. State is made of"
        " tensors, numbers, strings, bytes, None, dicts, lists, tuples and sets"
    )


def alias_indices(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Returns, for each tensor, the index of the first one that starts at the same address."""
    first: dict[object, int] = {}
    return [
        first.setdefault((each.device, each.data_ptr()), index) if each.numel() else index
        for index, each in enumerate(tensors)
    ]


class Builder:
    """Rebuilds a peer's values, reusing this process's tensors and allocating only missing ones.

    Afterwards `tensors` lists the receive buffers, in the order in which the peer's `describe`
    found the tensors. A new DTensor takes its mesh from one of `examples` with the same sharding.
    """

    def __init__(self, examples: Iterable[torch.Tensor], gpu: torch.device | None) -> None:
        self._examples = {_sharding(each): each for each in examples if isinstance(each, DTensor)}
        self._gpu = gpu or "cuda"
        self.tensors: list[torch.Tensor] = []
        self._paths: list[str] = []

    def build(self, node: Any, own: Any, path: str) -> Any:
        """`own` is this process's current value at `path`, or None."""
        kind, content = next(iter(node.items())) if isinstance(node, dict) else (None, node)
        if kind == "tensor":
            return self._tensor(content, own, path)
        if isinstance(own, torch.Tensor) and node is not None:
            raise MismatchError(f"{path} is a tensor here, but not there")
        if kind == "dict":
            return self._dict(content, own if isinstance(own, dict) else {}, path)
        if kind in _SEQUENCES:
            own_items = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
            items = [self.build(n, own_items.get(i), f"{path}[{i}]") for i, n in enumerate(content)]
            return own._make(items) if hasattr(own, "_make") else _SEQUENCES[kind](items)
        if kind == "bytes":
            return bytes.fromhex(content)
        return DTYPES[content] if kind == "dtype" else content

    def check_aliasing(self, theirs: list[int]) -> None:
        """Raises if tensors share memory here but not in `theirs`, the peer's `alias_indices`."""
        for index, first in enumerate(alias_indices(self.tensors)):
            if theirs[index] != theirs[first]:
                raise MismatchError(
                    f"{self._paths[index]} shares its memory with {self._paths[first]} here, but"
                    " not there: clone one of them"
                )

    def _dict(self, pairs: list[Any], own: dict[Any, Any], path: str) -> dict[Any, Any]:
        # The copy keeps the class, and the version metadata of a module's state_dict.
        result = copy.copy(own)
        result.clear()
        for key_node, node in pairs:
            key = self.build(key_node, None, path)
            result[key] = self.build(node, own.get(key), f"{path}[{key!r}]")
        return result

    def _tensor(self, theirs: dict[str, Any], own: object, path: str) -> torch.Tensor:
        tensor = own if isinstance(own, torch.Tensor) else self._allocate(theirs, path)
        ours = tensor_spec(tensor)
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                raise MismatchError(
                    f"{path} has {key} {ours.get(key)} here, but {theirs.get(key)} there"
                )
        self.tensors.append(local_shard(tensor))
        self._paths.append(path)
        return tensor

    def _allocate(self, theirs: dict[str, Any], path: str) -> torch.Tensor:
        shard = torch.empty(
            theirs.get("shard", theirs["shape"]),
            dtype=DTYPES[theirs["dtype"]],
            device=self._gpu if theirs["device"] == "cuda" else theirs["device"],
        )
        if "sharding" not in theirs:
            return shard
        if (like := self._examples.get(theirs["sharding"])) is None:
            raise MismatchError(f"{path} is sharded as {theirs['sharding']}, and nothing here is")
        full = torch.empty(theirs["shape"], device="meta")
        return DTensor.from_local(
            shard, like.device_mesh, like.placements, shape=full.shape, stride=full.stride()
        )
