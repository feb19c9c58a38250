"""Starts one of this package's modules in a new interpreter."""

import sys


def module_command(module: str) -> list[str]:
    """Returns a command like `python -m module`, with this process's import path.

    `python -m` searches the working directory first. In a checkout it would import the sources
    there, which may not be built, instead of the installed package that this process runs.
    """
    path = [entry for entry in sys.path if isinstance(entry, str)]  # Imports ignore the others.
    run = f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"import runpy, sys; sys.path[:] = {path!a}; {run}"]
