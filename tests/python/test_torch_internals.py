"""Only `multiworld/_c10d/private` uses torch's internals, and an untested torch gets a warning.

test_imports.py checks the imports. The tests here check attributes, keywords and overrides.
"""

import ast
import functools
import inspect
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.torch_version import TorchVersion

import multiworld as mw
from multiworld._c10d.private import versions

from harness import ROOT

PACKAGE = ROOT / "multiworld"
LIGHTNING_INTERNALS = PACKAGE / "integrations/lightning/_private.py"  # It has its own canary.
STANDARD_LIBRARY = {"_asdict", "_fields", "_make", "_replace", "_exit", "_getframe"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.update([node.attr] if ast.unparse(node.value) in ("self", "cls") else [])
    return set(filter(is_private, names))


@functools.cache
def members_of_torch_bases():
    """The private members of the torch classes that the private package subclasses."""
    classes = DeviceMesh, nn.parallel.DistributedDataParallel, nn.Module
    trees = [ast.parse(f"if True:\n{inspect.getsource(DeviceMesh)}")]
    trees += [ast.parse(inspect.getsource(each)) for each in classes[1:]]
    inherited = {name for each in (*classes, dist.ProcessGroup) for name in dir(each)}
    return set(filter(is_private, inherited)).union(*map(defined_names, trees))


@functools.cache
def read_package():
    """The syntax trees of the files outside the private package, and the names that are ours."""
    outside, names = {}, set(STANDARD_LIBRARY)
    for path in [*PACKAGE.rglob("*.py"), PACKAGE / "_C.pyi"]:
        tree = ast.parse(path.read_text())
        if path.is_relative_to(PACKAGE / "_c10d/private"):
            names |= defined_names(tree) - members_of_torch_bases()
        elif path != LIGHTNING_INTERNALS:
            outside[path] = tree
            names |= defined_names(tree)
    return outside, names


def foreign_private_names(tree):
    """The private names in `tree` that belong to torch, or at least not to this package."""
    ours = read_package()[1] | defined_names(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr not in ours or ast.unparse(node).startswith(("torch.", "dist.")):
                yield node.attr
        elif isinstance(node, ast.Call):
            names = [keyword.arg or "" for keyword in node.keywords]
            if ast.unparse(node.func) in ("getattr", "hasattr", "setattr", "delattr"):
                names.append(getattr(node.args[1], "value", None))
            yield from (n for n in names if isinstance(n, str) and is_private(n) and n not in ours)
        elif isinstance(node, ast.ClassDef):
            bases = [ast.unparse(each) for each in node.bases]
            if any(each.endswith(("DDP", "Parallel", "Mesh", "Module")) for each in bases):
                yield from defined_names(node) & members_of_torch_bases()


def test_only_the_private_package_uses_private_names_of_torch():
    found = {path: list(foreign_private_names(tree)) for path, tree in read_package()[0].items()}
    assert {str(path): names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("dist.distributed_c10d._world", "_world"),
        ("group._get_backend(device)", "_get_backend"),
        ("mesh._thread_id = 1", "_thread_id"),
        ("getattr(mesh, '_dim_group_names', ())", "_dim_group_names"),
        ("DeviceMesh('cpu', _init_backend=False)", "_init_backend"),
        ("class Mine(DeviceMesh):\n def _get_root_mesh(self): ...", "_get_root_mesh"),
    ],
)
def test_a_planted_private_name_is_found(source, name):
    assert list(foreign_private_names(ast.parse(source))) == [name]


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [
        ("2.9.1", False),
        ("2.11.0a0+git1234", True),
        ("2.14.1+cu130", True),
        ("2.15.0.dev20261001", False),
        ("3.0.0", False),
    ],
)
def test_an_untested_torch_gets_one_warning(monkeypatch, version, is_tested):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(versions, "_checked", threading.Lock())
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            mw.create_world("test", 0, 1, None, transport="fake").destroy()
            counts.append(len(caught))
    assert counts == ([0, 0] if is_tested else [1, 1])
    assert all(f"2.11 to 2.14, not with {version}." in str(each.message) for each in caught)
