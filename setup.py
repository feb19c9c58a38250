"""Drives the CMake build, and puts what it installs into the package as multiworld/_native."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent

# Not imported, since importing the package would import torch.
target = runpy.run_path(str(ROOT / "multiworld" / "_build" / "target.py"))


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        torch = target["find_package"]("torch")
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DMULTIWORLD_TORCH_DIR={torch or ''}"]
        if torch is None:
            print("multiworld: no torch is visible, so the extension will be built on first use")
        else:
            options.append(f"-DMULTIWORLD_EXTENSION={target['extension_path'](torch)}")

        # One tree per torch and Python, so that no object file outlives its headers.
        flavour = target["stamp"](torch) if torch else "core"
        tree = ROOT / "build" / f"{flavour}-{sys.implementation.cache_tag}"
        native = (ROOT if self.inplace else Path(self.build_lib).resolve()) / "multiworld/_native"
        shutil.rmtree(native / "csrc" if self.inplace else native, ignore_errors=True)

        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        # A copy of a checkout may carry a cache that names the original's path.
        (tree / "CMakeCache.txt").unlink(missing_ok=True)
        options += os.environ.get("CMAKE_ARGS", "").split()
        subprocess.run(["cmake", "-S", ROOT, "-B", tree, *options], check=True)
        subprocess.run(["cmake", "--build", tree, "--parallel", jobs], check=True)
        subprocess.run(["cmake", "--install", tree, "--prefix", native], check=True)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(ext_modules=[Extension("multiworld._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
