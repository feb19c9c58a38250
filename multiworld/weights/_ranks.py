"""Exchanges descriptions, never weights, among the ranks of a trainer during `publish`."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import multiworld as mw
from multiworld._c10d.devices import device_for
from multiworld._codec.digest import memory_of
from multiworld.weights._layout import to_json


def group_of_shards(state_dict: object) -> dist.ProcessGroup | None:
    """The ranks that hold the state dict between them, or None if this process holds all of it."""
    values = state_dict.values() if isinstance(state_dict, Mapping) else ()
    meshes = [
        each.device_mesh
        for each in values
        if isinstance(each, DTensor) and not all(p.is_replicate() for p in each.placements)
    ]
    mesh = max(meshes, key=lambda each: each.size(), default=None)
    if mesh is None or mesh.size() == 1:
        return None
    if mesh.ndim == 1:
        return mesh.get_group()
    if dist.is_initialized() and dist.get_world_size() == mesh.size():
        return dist.group.WORLD
    raise ValueError(f"the state dict is sharded over {mesh.size()} ranks: give their group=")


class Ranks:
    """The ranks of `group`, or this process alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An exception in the block makes the other ranks raise in their next `gather`."""
        try:
            yield
        except Exception as error:
            self._all_gather(to_json({"error": f"{type(error).__name__}: {error}"}))
            raise

    def gather(self, value: object) -> list[Any]:
        """Returns every rank's value, through JSON."""
        reports = [json.loads(each) for each in self._all_gather(to_json({"value": value}))]
        for rank, each in enumerate(reports):
            if "error" in each:
                raise ValueError(
                    self.with_labels(f"rank {rank} could not publish: {each['error']}")
                )
        return [each["value"] for each in reports]

    def with_labels(self, text: str) -> str:
        """Appends the labels of the ranks that `text` names, unless the group has no world."""
        text = text.encode(errors="backslashreplace").decode()  # It may quote any key.
        if self._group is not None:
            with contextlib.suppress(ValueError):  # The group has another backend.
                return mw.world_of(self._group)._core.epoch.with_labels(text)
        return text

    def _all_gather(self, text: bytes) -> list[bytes]:
        if (group := self._group) is None:
            return [text]
        device = device_for(group)
        dist.all_reduce(most := torch.tensor(len(text), device=device), dist.ReduceOp.MAX, group)
        own = torch.frombuffer(bytearray(text.ljust(int(most))), dtype=torch.uint8).to(device)
        dist.all_gather(texts := [torch.empty_like(own) for _ in range(self.size)], own, group)
        return [bytes(memory_of(each)) for each in texts]
