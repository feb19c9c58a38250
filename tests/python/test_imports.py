"""The rules for imports in the Python package."""

import ast

from harness import ROOT


def imports(path):
    """The dotted names of all that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


# What serving and training may use beside the public API. They resolve their settings once, and
# hand them down to the worlds that they make. Serving also encodes payloads ahead of time.
SHARED = tuple(
    f"multiworld.{module}."
    for module in (
        *("_c10d.private", "_checks", "_options", "_extension", "_core.creation"),
        *("_aio.join", "_codec"),
    )
)


def test_private_names_are_imported_only_where_they_belong():
    for path in ROOT.glob("multiworld/**/*.py"):
        part = path.relative_to(ROOT / "multiworld").parts[0]
        for name in imports(path):
            if name.startswith("torch.") and "._" in name:
                assert path.is_relative_to(ROOT / "multiworld/_c10d/private"), (
                    f"{path} imports {name}"
                )
            if name.startswith("multiworld._") and part in ("serving", "training"):
                assert name.startswith(SHARED), f"{path} imports {name}"
            if name.startswith(("multiworld.serving", "multiworld.training")):
                assert name.split(".")[1] == part, f"{path} imports {name}"
