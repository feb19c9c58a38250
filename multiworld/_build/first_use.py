"""Builds the torch-facing files against the running torch, when no installed binary fits it."""

import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

# torch.utils.cpp_extension knows these paths too, but importing it can print a warning about CUDA,
# which would then appear at every start.
_TORCH = Path(torch.__file__).parent
_INCLUDES = (_TORCH / "include", _TORCH / "include/torch/csrc/api/include")

_LAYERS = ("torch", "python")


def build(native: Path, extension: Path) -> Path:
    """Returns the path of the cached extension, and builds it first if it is missing.

    `native` holds the core library and the sources. `extension` is the path within the cache.
    """
    core = native / "lib" / "libmultiworld_core.a"
    if not core.exists():
        raise ImportError(
            f"multiworld is not built: run `pip install .` in {native.parents[1]}. If you have"
            " installed a wheel, run your program from outside that folder, which hides the wheel."
        )

    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(user_cache, "torch_extensions")
    result = Path(cache, "multiworld", _fingerprint(core, native / "csrc"), extension)
    if result.exists():
        return result

    result.parent.mkdir(parents=True, exist_ok=True)
    # The kernel frees this lock when its holder dies, and the result appears by a rename. So ranks
    # that start together build once, and a killed build neither blocks nor poisons the next.
    with result.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists():
            print(
                f"multiworld: building for torch {torch.__version__} in {result.parent}."
                " This takes about a minute, once.",
                file=sys.stderr,
                flush=True,
            )
            with tempfile.TemporaryDirectory(dir=result.parent) as scratch:
                _compile(native / "csrc", core, Path(scratch)).replace(result)
    return result


def _fingerprint(core: Path, sources: Path) -> str:
    digest = hashlib.sha256(core.read_bytes())
    for path in sorted(sources.rglob("*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(sources: Path, core: Path, scratch: Path) -> Path:
    includes = [*_INCLUDES, sysconfig.get_path("include")]
    flags = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", f"-I{sources}"]
    flags += [f"-isystem{folder}" for folder in includes]

    def compile_layer(layer: str) -> Path:
        # Torch's headers take most of the time, so each folder is one translation unit.
        unit = scratch / f"{layer}.cc"
        files = sorted((sources / layer).glob("*.cc"))
        unit.write_text("".join(f'#include "{layer}/{file.name}"\n' for file in files))
        _run_compiler(*flags, "-c", unit, "-o", unit.with_suffix(".o"))
        return unit.with_suffix(".o")

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_layer, _LAYERS))
    libraries = [f"-L{_TORCH / 'lib'}"]
    libraries += ["-lc10", "-ltorch_cpu", "-ltorch_python", "-lshm", "-ldl", "-pthread"]
    _run_compiler("-shared", *objects, core, *libraries, "-o", scratch / "extension")
    return scratch / "extension"


def _run_compiler(*arguments: str | Path) -> None:
    compiler = os.environ.get("CXX", "c++")
    problem = f"multiworld cannot be built for torch {torch.__version__} with {compiler}"
    try:
        done = subprocess.run([*shlex.split(compiler), *arguments], capture_output=True, text=True)
    except OSError as error:
        raise ImportError(f"{problem}: install a C++20 compiler, or name one in CXX") from error
    if done.returncode != 0:
        raise ImportError(f"{problem}:\n{done.stderr[-4000:]}")
