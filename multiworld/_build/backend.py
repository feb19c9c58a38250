"""The PEP 517 backend. It wraps setuptools, and avoids downloads so that offline installs work.

Torch depends on setuptools, so the target environment usually has a copy to use. CMake is a build
requirement only if none is on the PATH.
"""

import importlib
import importlib.metadata
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_OLDEST_SETUPTOOLS = 77

_find_package = runpy.run_path(str(Path(__file__).with_name("target.py")))["find_package"]


def _installed_setuptools() -> Path | None:
    """Returns the site-packages folder of an installed setuptools, if that is new enough."""
    package: Path | None = _find_package("setuptools")
    if package is None:
        return None
    found = importlib.metadata.distributions(name="setuptools", path=[str(package.parent)])
    usable = any(int(each.version.split(".")[0]) >= _OLDEST_SETUPTOOLS for each in found)
    return package.parent if usable else None


def _has_cmake() -> bool:
    # Under build isolation, a cmake that pip installed is on the PATH but cannot start.
    cmake = shutil.which("cmake")
    return (
        bool(cmake) and not subprocess.run(["cmake", "--version"], capture_output=True).returncode
    )


def get_requires_for_build_sdist(config_settings: object = None) -> list[str]:
    return [] if _installed_setuptools() else [f"setuptools>={_OLDEST_SETUPTOOLS}"]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return get_requires_for_build_sdist() + ([] if _has_cmake() else ["cmake>=3.18"])


get_requires_for_build_editable = get_requires_for_build_wheel


def __getattr__(hook: str) -> Any:
    if not hook.startswith(("build_", "prepare_")):
        raise AttributeError(hook)
    if (site := _installed_setuptools()) and str(site) not in sys.path:
        sys.path.append(str(site))
    return getattr(importlib.import_module("setuptools.build_meta"), hook)
