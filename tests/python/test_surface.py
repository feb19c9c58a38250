"""Pins the public API. Nothing that has been released can be removed, so add to it with care.

`python tests/python/test_surface.py` rewrites surface.txt. What is new needs a docstring.
"""

import argparse
import importlib
import inspect
import pkgutil
import re
from collections import ChainMap
from pathlib import Path

import multiworld as mw
from multiworld._cli import make_parser
from multiworld._options import VARIABLES

PINNED = Path(__file__).with_name("surface.txt")
ROOT = PINNED.parents[2]
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__"}


def modules():
    """The public modules, whose names have no leading underscore."""
    found = [mw]
    for package in found:
        for each in pkgutil.iter_modules(getattr(package, "__path__", [])):
            if not each.name.startswith("_"):
                found.append(importlib.import_module(f"{package.__name__}.{each.name}"))
    return found


def call_form(name, function):
    """The signature without annotations, which Python versions print differently."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    form = re.sub(r"<RedOpType\.(\w+): \d+>", r"ReduceOp.\1", f"{name}{inspect.Signature(bare)}")
    return f"async {form}" if inspect.iscoroutinefunction(function) else form


def overrides_a_framework(kind, member):
    """Such a method is part of the framework's interface, and follows its versions."""
    is_integration = kind.__module__.startswith("multiworld.integrations")
    return is_integration and any(hasattr(base, member) for base in kind.__bases__)


def describe_class(name, kind):
    if issubclass(kind, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in kind.__bases__)}"
        yield from (f"{name}.{attribute}" for attribute in vars(kind("")))
        return
    # The constructors of these two are not public.
    yield (
        name if kind.__name__ in ("World", "WorldCommunicator") else call_form(name, kind.__init__)
    )
    ours = [kind] + [base for base in kind.__mro__ if base.__module__.startswith("multiworld.")]
    for member, value in sorted(ChainMap(*map(vars, ours)).items()):
        if member in PROTOCOLS:
            yield f"{name}.{member}"
        elif not member.startswith("_") and not overrides_a_framework(kind, member):
            path = f"{name}.{member}"
            yield call_form(path, value) if inspect.isfunction(value) else path


def python_names():
    for module in modules():
        for name in sorted(module.__all__):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                yield from describe_class(path, value)
            elif not inspect.ismodule(value):
                yield call_form(path, value)


def flags(parser):
    words, commands = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            commands += action.choices.values()
        elif action.dest != "help":
            words += action.option_strings or [action.metavar]
    yield " ".join(["$", parser.prog, *words])
    for command in commands:
        yield from flags(command)


def cpp_names():
    for header in sorted((ROOT / "csrc/include/multiworld").iterdir()):
        yield f"#include <multiworld/{header.name}>"
        # Compiled extensions depend on the order of the virtual methods, so it is pinned too.
        yield from re.findall(
            r"(?m)^ *((?:virtual [^~]|inline \w+ \w+\().*?) (?:= 0;|\{)$", header.read_text()
        )


def surface():
    lines = [*python_names(), *flags(make_parser()), *(f"${name}" for name in VARIABLES)]
    return "".join(f"{line}\n" for line in (*lines, *cpp_names()))


def test_the_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text()


def test_no_other_name_leaks_from_a_public_module():
    submodules = {module.__name__ for module in modules()}
    for module in modules():
        names = {name for name in dir(module) if not name.startswith("_")}
        extra = {name for name in names if f"{module.__name__}.{name}" not in submodules}
        assert extra <= set(module.__all__), module.__name__


def test_no_attribute_leaks_from_an_object(cluster):
    def main(world):
        from multiworld import manager, serving, training

        objects = [world, mw.Channel(world, 1 - world.rank), manager.WorldManager()]
        objects += [objects[-1].communicator, serving.Client("p", "127.0.0.1:1")]
        objects += [training.Replicas(world), training.Sampler(range(4), 2)]
        return [name for each in objects for name in vars(each) if not name.startswith("_")]

    assert cluster.run_world(main, 2) == [[], []]


def test_the_package_reads_no_other_variable():
    sources = [*ROOT.glob("multiworld/**/*.py"), *ROOT.glob("csrc/**/*.cc")]
    named = {
        name for path in sources for name in re.findall(r'"(MULTIWORLD_\w+)"', path.read_text())
    }
    assert named <= set(VARIABLES)


if __name__ == "__main__":
    PINNED.write_text(surface())
