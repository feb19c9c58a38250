"""The error for an optional library that is not installed."""

import importlib.util


def require_extra(extra: str, *modules: str, needed_by: str) -> None:
    """Raises ImportError unless the top-level `modules` of an extra exist. It imports nothing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            # The command gives a path, because the name on PyPI belongs to another project.
            raise ImportError(
                f'{needed_by} needs {module}: run `pip install ".[{extra}]"` in a checkout of'
                " multiworld",
                name=module,
            )
