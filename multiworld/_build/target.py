"""Finds the torch to build for, and names a build after it.

A binary that was made for one torch cannot be loaded into another. Nothing here imports torch or
the rest of this package, since setup.py and the build backend run it too.
"""

import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

_LOCATE = """
import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
print(spec.origin or "" if spec else "")
"""


def find_package(name: str) -> Path | None:
    """The folder of a package in the environment that is being installed into.

    pip hides that environment from a build through two variables, but still runs its interpreter.
    """
    hidden = {"PYTHONPATH", "PYTHONNOUSERSITE"}
    unhidden = {key: value for key, value in os.environ.items() if key not in hidden}
    for environment in (dict(os.environ), unhidden):
        command = [sys.executable, "-c", _LOCATE, name]
        origin = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
        if origin.strip():
            return Path(origin.strip()).parent.resolve()
    return None


def stamp(torch: Path) -> str:
    """Tells the torch in this folder from every other build, such as torch-2.13.0+cpu-cf30153c."""
    facts = runpy.run_path(str(torch / "version.py"))
    return f"torch-{facts['__version__']}-{facts['git_version'][:8]}"


def extension_path(torch: Path) -> Path:
    """Where the extension for this torch and this Python lies, below a folder of builds."""
    return Path(stamp(torch), "_C" + sysconfig.get_config_var("EXT_SUFFIX"))
