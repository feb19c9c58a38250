"""Finds and undoes the changes that a step makes to the program's objects, outside its record."""

import collections
import dis
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils import data
from torchmetrics import Metric, MetricCollection

from multiworld._codec.digest import as_integers
from multiworld.integrations.lightning import _private

# These hold no results of a step, and going back would break those that own threads or files.
_SKIPPED_TYPES = Trainer, Logger, ProgressBar, nn.Parameter, torch.optim.Optimizer, np.memmap, type
_NAMESPACES = {"argparse", "collections", "types"}
_SKIPPED_PACKAGES = (sys.stdlib_module_names - _NAMESPACES) | {"lightning", "multiworld"}
# Anything larger is taken for a dataset: a container's items are then not entered, and an array
# outside the module is not copied.
_MAX_ITEMS, _MAX_BYTES = 4096, 16 << 20
_TABLES = {"_buffers", "_modules"}  # In which a module keeps some of its attributes.
_ABSENT = object()


class Attributes:
    """A copy of what `step` can reach, by name.

    That is the module, the data module, the callbacks, and the variables that `step` names.

    Args:
        has_buffers: Whether a change of a module's buffer counts.
    """

    def __init__(self, module: LightningModule, step: str, *, has_buffers: bool = True) -> None:
        self._watches: list[tuple[str, Callable[[], bool], Callable[[], object]]] = []
        self._tables: list[tuple[str, dict[Any, Any], dict[Any, Any], Callable[[Any], bool]]] = []
        self._has_buffers, self._max_bytes = has_buffers, sys.maxsize
        # The recorder takes care of the module's metrics.
        metrics = (each for each in module.modules() if isinstance(each, Metric | MetricCollection))
        self._seen = {id(module), *map(id, metrics)}
        lightnings = vars(LightningModule()).keys() - _TABLES
        self._add_table("self.", vars(module), lambda name: name not in lightnings)
        for kind in type(module).__mro__:
            if _is_entered(kind) and kind is not nn.Module:
                self._add_all("self.", {k: v for k, v in vars(kind).items() if k[:2] != "__"})
        self._max_bytes = _MAX_BYTES
        owners = getattr(module.trainer, "datamodule", None), *_private.callbacks_of(module.trainer)
        for owner in owners:
            self._add(type(owner).__name__, owner)
        if inspect.isfunction(function := inspect.unwrap(getattr(type(module), step))):
            code = function.__code__
            self._add_table("", function.__globals__, _globals_of(code).__contains__)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._add_slot(name, cell, "cell_contents")

    def changed(self) -> list[str]:
        names = [name for name, is_same, _ in self._watches if not is_same()]
        for prefix, table, before, counts in self._tables:
            names += (_name(prefix, key) for key in _changed_keys(table, before, counts))
        return list(dict.fromkeys(names))

    def restore(self) -> None:
        """Works in place, since other objects may refer to what has changed."""
        for _, is_same, restore in self._watches:
            if not is_same():
                restore()
        for _, table, before, counts in self._tables:
            for key in _changed_keys(table, before, counts):
                if key in before:
                    table[key] = before[key]
                else:
                    del table[key]

    def _add(self, name: str, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, (*_SKIPPED_TYPES, types.ModuleType)):
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor | np.ndarray):
            self._add_array(name, value)
        elif isinstance(value, dict):
            self._add_table(name, value)
        elif isinstance(value, list | tuple | set | collections.deque):
            self._add_items(name, value)
        elif _is_entered(type(value)) and not isinstance(value, data.Dataset | data.DataLoader):
            if hasattr(value, "__dict__"):
                self._add_table(f"{name}.", vars(value))
            for kind in (each for each in type(value).__mro__ if vars(each).get("__slots__")):
                for key in (k for k, v in vars(kind).items() if inspect.ismemberdescriptor(v)):
                    self._add_slot(f"{name}.{key}", value, key)

    def _add_all(self, prefix: str, table: Mapping[Any, Any]) -> None:
        for key, value in table.items() if len(table) <= _MAX_ITEMS else ():
            if not (isinstance(key, str) and key in _TABLES and isinstance(value, dict)):
                self._add(_name(prefix, key), value)
            elif key == "_modules" or self._has_buffers:
                self._add_table(prefix, value)

    def _add_table(
        self, prefix: str, table: dict[Any, Any], counts: Callable[[Any], bool] = lambda _: True
    ) -> None:
        before = {key: value for key, value in list(table.items()) if counts(key)}
        self._tables.append((prefix, table, before, counts))
        self._add_all(prefix, before)

    def _add_slot(self, name: str, owner: object, key: str) -> None:
        def read() -> Any:
            try:
                return getattr(owner, key)
            except (AttributeError, ValueError):  # The latter comes from an empty cell.
                return _ABSENT

        def restore() -> None:
            delattr(owner, key) if before is _ABSENT else setattr(owner, key, before)

        before = read()
        self._watches.append((name, lambda: _is_same(read(), before), restore))
        self._add(name, before)

    def _add_items(self, name: str, items: Any) -> None:
        def is_same() -> bool:
            return len(items) == len(before) and all(map(_is_same, items, before))

        def restore() -> None:
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(before)

        before = list(items)
        self._watches.append((name, is_same, restore))
        for each in before if len(before) <= _MAX_ITEMS else ():
            self._add(name, each)

    def _add_array(self, name: str, array: Any) -> None:
        if isinstance(array, np.ndarray):
            if array.flags.writeable and array.nbytes <= self._max_bytes:
                copy = array.copy()
                is_same = lambda: array.tobytes() == copy.tobytes()  # noqa: E731
                self._watches.append((name, is_same, lambda: np.copyto(array, copy)))
        elif _is_copyable(array) and array.nbytes <= self._max_bytes:
            clone = array.detach().clone()
            # As integers, a NaN equals itself.
            is_same = lambda: torch.equal(as_integers(array.detach()), as_integers(clone))  # noqa: E731
            self._watches.append((name, is_same, lambda: array.detach().copy_(clone)))


def _name(prefix: str, key: object) -> str:
    """A prefix that ends in a dot, or is empty, precedes attributes. Any other names a dict."""
    return f"{prefix}{key}" if prefix[-1:] in ("", ".") else prefix


def _globals_of(code: types.CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    return own.union(*map(_globals_of, filter(inspect.iscode, code.co_consts)))


def _is_entered(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] not in _SKIPPED_PACKAGES


def _is_copyable(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not is_special


def _changed_keys(
    table: Mapping[Any, Any], before: Mapping[Any, Any], counts: Callable[[Any], bool]
) -> Iterable[Any]:
    keys = dict.fromkeys([*before, *filter(counts, list(table))])
    changed = (k for k in keys if not _is_same(table.get(k, _ABSENT), before.get(k, _ABSENT)))
    # Lightning and peft replace methods while a step runs, and a method is no result.
    return [key for key in changed if not inspect.isroutine(table.get(key))]


def _is_same(first: Any, second: Any) -> bool:
    is_simple = type(first) is type(second) and isinstance(first, int | float | str)
    return first is second or (is_simple and bool(first == second))
