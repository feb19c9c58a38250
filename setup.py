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
NATIVE = "multiworld/_native"

# Not imported, since importing the package would import torch.
target = runpy.run_path(str(ROOT / "multiworld" / "_build" / "target.py"))


def quietly(*command: str | Path) -> None:
    """CMake's warnings and errors go to stderr, and still show."""
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        # `make wheel` compiles for several torches itself, and names the resulting folder here.
        if prebuilt := os.environ.get("MULTIWORLD_PREBUILT"):
            base = ROOT if self.inplace else Path(self.build_lib)
            shutil.rmtree(base / NATIVE, ignore_errors=True)
            shutil.copytree(prebuilt, base / NATIVE)
            return

        torch = target["find_package"]("torch")
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DMULTIWORLD_TORCH_DIR={torch or ''}"]
        if torch is None:
            print("multiworld: no torch is visible, so the extension will be built on first use")
        else:
            options.append(f"-DMULTIWORLD_EXTENSION={target['extension_path'](torch)}")

        # One tree per torch and Python, so that no object file outlives its headers.
        flavour = target["stamp"](torch) if torch else "core"
        tree = ROOT / "build" / f"{flavour}-{sys.implementation.cache_tag}"
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        # A copy of a checkout may carry a cache that names the original's path.
        (tree / "CMakeCache.txt").unlink(missing_ok=True)
        options += ["-DCMAKE_TARGET_MESSAGES=OFF", *os.environ.get("CMAKE_ARGS", "").split()]
        quietly("cmake", "-S", ROOT, "-B", tree, *options)
        subprocess.run(["cmake", "--build", tree, "--parallel", jobs], check=True)

        # Into the checkout in any case, since a Python that is started there imports that copy.
        shutil.rmtree(ROOT / NATIVE / "csrc", ignore_errors=True)
        quietly("cmake", "--install", tree, "--prefix", ROOT / NATIVE)
        if not self.inplace:
            packaged = Path(self.build_lib).resolve() / NATIVE
            shutil.rmtree(packaged, ignore_errors=True)
            quietly("cmake", "--install", tree, "--prefix", packaged)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(ext_modules=[Extension("multiworld._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
