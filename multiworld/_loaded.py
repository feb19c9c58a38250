"""Finds the classes of other libraries without importing them."""

import sys
from collections.abc import Iterator


def loaded_classes(module: str, name: str) -> Iterator[type]:
    """Yields that class and all its subclasses, or nothing if the program has not imported it."""
    # A class is also missing while another thread is importing its module.
    if (kind := getattr(sys.modules.get(module), name, None)) is not None:
        yield from _with_subclasses(kind)


def _with_subclasses(kind: type[object]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
