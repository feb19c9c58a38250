"""Loads the C++ extension that fits the running torch, as `C`."""

import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from multiworld._build.target import extension_path, portable_extension_path

__all__ = ["C"]

_NATIVE = Path(__file__).with_name("_native")


def _load() -> ModuleType:
    """Prefers a build for this very torch, then the wheel's binary, and builds one otherwise."""
    package = Path(torch.__file__).parent
    exact, portable = extension_path(package), portable_extension_path(package)
    if (_NATIVE / exact).exists():
        return _import(_NATIVE / exact)
    if portable and (_NATIVE / portable).exists():
        try:
            return _import(_NATIVE / portable)
        except ImportError as error:
            # A torch from source may have the version of PyTorch's own build, but other symbols.
            if "undefined symbol" not in str(error):
                raise

    from multiworld._build.first_use import build

    return _import(build(_NATIVE, exact))


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("multiworld._C", path)
    assert spec is not None
    assert spec.loader is not None
    try:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    except ImportError as error:
        if re.search(r"version .(GLIBC|GLIBCXX|CXXABI)_\S+ not found", str(error)):
            raise ImportError(
                "multiworld was compiled for a newer glibc or libstdc++ than this Python loads."
                " Install the wheel that `make wheel` builds, or compile it again with this"
                f" environment's own compiler in CXX. The loader said: {error}"
            ) from None
        raise
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from multiworld import _C as C
else:
    C = _load()
