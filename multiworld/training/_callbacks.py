"""Callbacks for a broken world that end with their object. A world's own last as long as it."""

import weakref
from collections.abc import Callable

import multiworld as mw

_Callback = Callable[[mw.BrokenWorldError], None]

_methods: "weakref.WeakKeyDictionary[mw.World, list[weakref.WeakMethod[_Callback]]]"
_methods = weakref.WeakKeyDictionary()


def on_broken(world: mw.World, method: _Callback) -> None:
    """As `world.on_broken`, but a world gets one callback however many objects watch it."""
    fresh: list[weakref.WeakMethod[_Callback]] = []
    methods = _methods.setdefault(world, fresh)
    methods[:] = [*(each for each in methods if each() is not None), weakref.WeakMethod(method)]
    if methods is fresh:
        world.on_broken(lambda error: _call(methods, error))
    elif error := world.error:  # The world's callback may have run already.
        method(error)


def _call(methods: "list[weakref.WeakMethod[_Callback]]", error: mw.BrokenWorldError) -> None:
    for reference in list(methods):
        if (method := reference()) is not None:
            method(error)
