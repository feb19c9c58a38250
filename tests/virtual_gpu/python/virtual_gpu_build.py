"""Builds the virtual GPU's libraries, once for each torch and each state of the sources."""

import fcntl
import hashlib
import os
import re
import runpy
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1]
BUILD = SOURCES.parents[1] / "build" / "virtual_gpu"

RUNTIME, NCCL, KERNELS = "libcudart.so.13", "libnccl.so.2", "libvirtual_gpu_kernels.so"
# These two are empty. Whoever opens one finds its functions in the runtime, which it depends on.
DRIVER = ["libcuda.so.1", "libnvidia-ml.so.1"]
PRELOADED = [RUNTIME, NCCL, *DRIVER]

FLAGS = ["-std=c++20", "-O1", "-Wall", "-Wextra", "-fPIC", "-pthread", f"-I{SOURCES}"]


class BuildError(Exception):
    pass


def build(torch):
    """Returns the folder of the libraries for the torch that is installed at `torch`."""
    release = runpy.run_path(str(torch / "version.py"))
    if not (release["cuda"] or "").startswith("13."):
        kind = f"CUDA {release['cuda']}" if release["cuda"] else "CPUs only"
        raise BuildError(
            f"torch {release['__version__']} at {torch} is built for {kind}. "
            "Put a Python with torch's CUDA 13 build first on the path."
        )
    digest = hashlib.sha256(f"{torch} {release['__version__']}".encode())
    for path in [Path(__file__), *sorted(SOURCES.glob("*/*.cc")), *sorted(SOURCES.glob("*/*.h"))]:
        digest.update(path.read_bytes())
    folder = BUILD / digest.hexdigest()[:16]
    if not (folder / "complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "complete").exists():
                print(f"virtual GPU: building in {folder}", file=sys.stderr)
                _build_in(folder, torch)
                (folder / "complete").touch()
    return folder


def _output_of(*command, cwd=None):
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=cwd)
    except OSError as error:
        raise BuildError(f"the build needs {command[0]}: {error.strerror}") from None
    if done.returncode != 0:
        raise BuildError(f"the build failed at: {shlex.join(map(str, command))}")
    return done.stdout


def _write_missing(path, names):
    """Defines each function weakly, as one that reports its own name."""
    lines = ['extern "C" int virtualGpuUnsupported(const char* name);']
    for name in sorted(names):
        body = f'{{ return virtualGpuUnsupported("{name}"); }}'
        lines.append(f'extern "C" [[gnu::weak]] int {name}() {body}')
    path.write_text("\n".join(lines) + "\n")
    return path


def _build_in(folder, torch):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    launcher = shlex.split(os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", ""))
    imports = _output_of("nm", "-D", "--undefined-only", *(torch / "lib").glob("*.so"))

    def compile_file(source, *flags):
        # The command leaves out the folder's name, so a compiler cache can serve any folder.
        _output_of(*launcher, *compiler, *FLAGS, *flags, "-c", source.name, cwd=folder)
        return source.with_suffix(".o")

    def compile_part(part, *flags):
        """Headers take most of the time, so a folder's files are compiled as one."""
        names = sorted(path.name for path in (SOURCES / part).glob("*.cc"))
        unit = folder / f"{part}.cc"
        unit.write_text("".join(f'#include "{part}/{name}"\n' for name in names))
        return compile_file(unit, *flags)

    def compile_library(part, prefix):
        names = set(re.findall(rf" U ({prefix}[A-Z]\w*)", imports))
        return compile_part(part), compile_file(_write_missing(folder / f"no_{part}.cc", names))

    def link(name, *inputs):
        options = f"-Wl,-soname,{name},-rpath,$ORIGIN,--no-as-needed"
        _output_of(*compiler, "-shared", "-pthread", options, *inputs, "-o", folder / name)

    with ThreadPoolExecutor(1) as background:
        kernels = background.submit(compile_part, "aten", "-isystem", torch / "include")
        runtime, nccl = compile_library("cuda", "(?:__)?cuda"), compile_library("nccl", "nccl")
        # Torch asks for the runtime's symbols in a version that is named after the library.
        versions = folder / "versions.map"
        versions.write_text(f"{RUNTIME} {{ global: cuda*; __cuda*; }};\n")
        link(RUNTIME, *runtime, f"-Wl,--version-script={versions}", "-ldl")
        link(NCCL, *nccl, folder / RUNTIME)
        for name in DRIVER:
            link(name, folder / RUNTIME)
        of_torch = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
        link(KERNELS, kernels.result(), folder / RUNTIME, *of_torch)
    for path in folder.glob("*.o"):
        path.unlink()
    (folder / "torch").write_text(str(torch.resolve()))
