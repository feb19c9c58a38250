"""Finds the torch to build for, and names a build after it.

A binary built for one torch cannot be loaded into another. This module must not import torch or
the rest of this package, since setup.py and the build backend run it too.
"""

import os
import re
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
    """Returns the folder of a package in the environment that pip is installing into.

    Build isolation hides that environment through two variables, but still uses its interpreter.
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
    """Returns a unique name for the torch in this folder, such as torch-2.13.0+cpu-cf30153c."""
    version = runpy.run_path(str(torch / "version.py"))
    return f"torch-{version['__version__']}-{version['git_version'][:8]}"


def extension_path(torch: Path) -> Path:
    """Returns the extension's path for this torch and Python, relative to a folder of builds."""
    return Path(stamp(torch), "_C" + sysconfig.get_config_var("EXT_SUFFIX"))


def portable_extension_path(torch: Path) -> Path | None:
    """Returns the path of a binary that serves both the CPU and the CUDA builds of this release.

    PyTorch's own builds of one commit have the same C++ ABI, and the extension uses nothing that
    only a CUDA build has. The result is None for any other build, such as conda-forge's, a ROCm
    build or one from source, whose compiler options are unknown.
    """
    exact = extension_path(torch)
    folder, found = re.subn(r"\+(cpu|cu\d+)-", "+cpu.cuda-", exact.parent.name)
    return Path(folder, exact.name) if found else None
