"""Weak `on_broken` callbacks. `World.on_broken` would keep an object alive as long as the world."""

import weakref
from collections.abc import Callable

import multiworld as mw

_Callback = Callable[[mw.BrokenWorldError], None]

_methods: "weakref.WeakKeyDictionary[mw.World, list[weakref.WeakMethod[_Callback]]]"
_methods = weakref.WeakKeyDictionary()


def on_broken(world: mw.World, method: _Callback) -> None:
    """Registers a bound method weakly. The world itself gets one callback for all such methods."""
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
