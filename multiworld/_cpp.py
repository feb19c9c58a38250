"""Support for users' C++ extensions. Compiled ones import this module, so it must not move."""

from pathlib import Path
from typing import Any, Literal

from multiworld._checks import choice


def get_include() -> str:
    """The folder that holds `multiworld/world.h` and the other public headers."""
    return str(Path(__file__).with_name("_native") / "csrc" / "include")


def extension_options(builder: Literal["load", "setuptools"] = "load") -> dict[str, Any]:
    """Keyword arguments that make an extension find the headers. There is nothing to link.

    Args:
        builder: "load" for `torch.utils.cpp_extension.load` and `load_inline`, or "setuptools" for
            `CppExtension` and `CUDAExtension`. Torch gives the two no argument name in common.
    """
    keywords = {"load": "extra_include_paths", "setuptools": "include_dirs"}
    return {keywords[choice("builder", builder, tuple(keywords))]: [get_include()]}


def capsule(world: object) -> object:
    """The mw::WorldPtr of `world`, for `mw::fromPython`."""
    from multiworld._extension import C
    from multiworld._world import World

    if not isinstance(world, World):
        raise TypeError(f"expected a multiworld.World, not {world!r}")
    return C.make_capsule(world._core, world.group)
