"""Loads the C++ extension that fits the running torch, as `C`."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from multiworld._build.target import extension_path

__all__ = ["C"]

_NATIVE = Path(__file__).with_name("_native")


def _load() -> ModuleType:
    fitting = extension_path(Path(torch.__file__).parent)
    path = _NATIVE / fitting
    if not path.exists():
        from multiworld._build.first_use import build

        path = build(_NATIVE, fitting)
    spec = importlib.util.spec_from_file_location("multiworld._C", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from multiworld import _C as C
else:
    C = _load()
