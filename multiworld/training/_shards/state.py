"""The state that `build` returns, which is replaced whenever the members change."""

import contextlib
import gc
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import multiworld as mw
from multiworld._c10d.private.training.fsdp import free_shards
from multiworld._codec.manifest import describe, local_shard
from multiworld.training._configuration import named_parameters, optimized_parameters
from multiworld.training._device import gpu_of
from multiworld.training._shards.buffers import BUFFERS, ChangedBuffers
from multiworld.training._shards.samples import name_of, sample, sample_sub_meshes
from multiworld.training._shards.zero import ZeroShare, is_zero, parameters_of
from multiworld.training._snapshot import Snapshot
from multiworld.training._state import State
from multiworld.training._summary import summarize

Build = Callable[[DeviceMesh], MutableMapping[str, Any]]


def _refuse_use(*_: object) -> NoReturn:
    raise RuntimeError(
        "this model or optimizer was built for earlier members, and has been replaced: take it from"
        " shards.state in every attempt, and again after the loop"
    )


def _address(tensor: torch.Tensor) -> int:
    return local_shard(tensor).untyped_storage().data_ptr()


def _default_group(world: mw.World) -> contextlib.AbstractContextManager[None]:
    """Makes `world` the default group if there is none, as ZeRO and tensor parallelism need one.

    It does so only on the main thread, since ranks on threads cannot each have their own.
    """
    if dist.is_initialized() or threading.current_thread() is not threading.main_thread():
        return contextlib.nullcontext()
    return world.as_default()


class ShardedState(State):
    def __init__(self, world: mw.World, build: Build) -> None:
        super().__init__({})
        self.world, self._build = world, build
        self._keys: set[str] = set()  # Those that `build` has returned.
        self.is_built = self.is_loaded = False
        self.buffers = ChangedBuffers({})
        # What earlier calls of `build` have returned, until a later call has succeeded.
        self._replaced: list[nn.Module | torch.optim.Optimizer] = []

    def rebuild(self) -> None:
        """Frees the old shards first, since the program's variables would keep them alive."""
        old: list[torch.nn.Module | torch.optim.Optimizer] = [*self.modules(), *self.optimizers()]
        self.entries, self.buffers = {}, ChangedBuffers({})
        self.is_built = self.is_loaded = False
        self._replaced += old
        self._free(old)
        mesh = self.world.mesh("cuda" if gpu_of(self.world) else "cpu", None, ("shard",))
        with _default_group(self.world):
            self._adopt(self._call_build(mesh, self._replaced))
        reused = {id(each) for root in self.modules() for each in root.modules()}
        reused.update(map(id, self.optimizers()))
        while self._replaced:
            if id(each := self._replaced.pop()) not in reused:
                _retire(each)

    def all_entries(self) -> dict[str, Any]:
        entries = super().all_entries().items()
        return {name: ZeroShare(value) if is_zero(value) else value for name, value in entries}

    def own_state_dicts(self) -> dict[str, Any]:
        """Returns the state dicts without the non-persistent buffers."""
        return super().state_dicts()

    def state_dicts(self) -> dict[str, Any]:
        values, changed = self.own_state_dicts(), self.buffers.state_dict()
        return values | {BUFFERS: changed} if changed else values

    def load_values(self, values: Mapping[str, Any]) -> None:
        super().load_values(values)
        self.buffers.load_state_dict(values.get(BUFFERS, {}))

    def optimized(self) -> Iterator[tuple[str, list[torch.Tensor]]]:
        """Yields each optimizer's key, and its parameters by their numbers in its state dict."""
        for name, value in self.entries.items():
            if isinstance(value, torch.optim.Optimizer):
                yield name, parameters_of(value)

    def summary(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` are the state dicts."""
        parameters = named_parameters(self.entries).items()
        plain = {name: sample(each) for name, each in parameters if not isinstance(each, DTensor)}
        sub_meshes = sample_sub_meshes(values, self.world.size)
        buffers = self.buffers.unchanged(values.get(BUFFERS, {}))
        return summarize(self) | {"samples": plain, "sub_meshes": sub_meshes, "buffers": buffers}

    def require_same_keys(self) -> None:
        gained, lost = self.entries.keys() - self._keys, self._keys - self.entries.keys()
        if gained or lost:
            change = f"gained {sorted(gained)}" if gained else f"lost {sorted(lost)}"
            raise ValueError(f"state must keep the keys that build() returns, but it has {change}")

    def capture(self, snapshot: Snapshot) -> dict[str, Any]:
        """Takes the snapshot, and returns its manifest. Refuses what could not be loaded again."""
        self.require_same_keys()
        snapshot.take(values := self.state_dicts())
        if partial := next((leaf for leaf in snapshot.leaves if leaf.is_partial), None):
            raise TypeError(
                f"{name_of(partial.path)} is a partial DTensor, which cannot be resharded:"
                " redistribute it to Replicate() or Shard()"
            )
        return self.summary(values) | snapshot.manifest | {"starts": snapshot.starts}

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [each for each in self.entries.values() if isinstance(each, torch.optim.Optimizer)]

    def _call_build(self, mesh: DeviceMesh, old: Sequence[object]) -> object:
        """Calls `build`, and explains its error if it has reused the model of an earlier call."""
        try:
            return self._build(mesh)
        except Exception as error:
            if self.world.error or not _involves_sharded_module(error, old):
                raise
            raise ValueError(
                "build failed on a model that its previous call had already sharded. It is called"
                " again whenever the members change, so create the model inside build, and not"
                " once outside it"
            ) from error

    def _adopt(self, entries: object) -> None:
        if not isinstance(entries, MutableMapping):
            raise TypeError(f"build must return a dict, not a {type(entries).__name__}")
        self.entries, self._keys = entries, set(entries)
        for name, parameter in named_parameters(self.all_entries()).items():
            with torch.no_grad():
                local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
            if local.is_meta:
                raise ValueError(
                    f"{name} has no memory. build must make the model anew in every call, and call"
                    " to_empty() on one that it has made on the meta device"
                )
        self.buffers = ChangedBuffers(entries)
        self._require_optimized_in_state()
        self.is_built = True

    def _require_optimized_in_state(self) -> None:
        """Refuses a trained parameter that no snapshot would hold, since a recovery resets it."""
        listed = set(map(id, named_parameters(self.entries).values()))
        others = [
            (name, parameter)
            for key, value in self.entries.items()
            for name, parameter in optimized_parameters(key, value)
            if parameter.requires_grad and id(parameter) not in listed
        ]
        if not others:
            return
        held: list[torch.Tensor] = []  # A list, or any object's state dict, may hold them too.
        describe(self.state_dicts(), "state", held)
        addresses = set(map(_address, held))
        for name, parameter in others:
            if _address(parameter) not in addresses:
                raise ValueError(
                    f"{name}, of shape {list(parameter.shape)}, is in no other entry of the state."
                    " build must return every module that is trained, and make the optimizer"
                    " last, since fully_shard replaces the parameters"
                )

    def _free(self, old: Sequence[nn.Module | torch.optim.Optimizer]) -> None:
        if self._replaced and (gpu := gpu_of(self.world)):
            torch.cuda.synchronize(gpu)  # FSDP2's other streams may still work on the shards.
            gc.collect()  # The models before this one are cycles, with buffers on the GPU.
        for each in old:
            if isinstance(each, nn.Module):
                free_shards(each)
            else:
                (ZeroShare(each).local if is_zero(each) else each).state.clear()


def _involves_sharded_module(error: Exception, old: Sequence[object]) -> bool:
    """Returns whether the code that raised held a sharded part of `old`.

    The error itself does not tell, since it depends on what `build` does to the model first.
    """
    parts = (each for root in old if isinstance(root, nn.Module) for each in root.modules())
    sharded = {id(each) for each in parts if any(isinstance(p, DTensor) for p in each.parameters())}
    frames = traceback.walk_tb(error.__traceback__)
    return any(id(value) in sharded for frame, _ in frames for value in frame.f_locals.values())


def _retire(old: nn.Module | torch.optim.Optimizer) -> None:
    """Makes any further use of a replaced model or optimizer raise an error."""
    if isinstance(old, nn.Module):
        old.register_forward_pre_hook(_refuse_use, prepend=True)
    else:
        old.register_step_pre_hook(_refuse_use)
    old.register_state_dict_pre_hook(_refuse_use)
