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

FLAGS = ["-std=c++20", "-Wall", "-Wextra", "-fPIC", "-pthread", f"-I{SOURCES}"]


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


def _output_of(*command):
    try:
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the build failed: {error}") from None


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

    def sources_of(part, prefix):
        names = set(re.findall(rf" U ({prefix}[A-Z]\w*)", imports))
        missing = _write_missing(folder / f"missing_{part}.cc", names)
        return [*sorted((SOURCES / part).glob("*.cc")), missing]

    def compile_one(source):
        target = folder / f"{source.parent.name}_{source.stem}.o"
        flags = ["-O1", "-isystem", torch / "include"] if source.parent.name == "aten" else ["-O2"]
        _output_of(*launcher, *compiler, *FLAGS, *flags, "-c", source, "-o", target)
        return target

    def link(name, *inputs):
        options = f"-Wl,-soname,{name},-rpath,$ORIGIN,--no-as-needed"
        _output_of(*compiler, "-shared", "-pthread", options, *inputs, "-o", folder / name)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        kernels = pool.map(compile_one, sorted((SOURCES / "aten").glob("*.cc")))
        runtime = pool.map(compile_one, sources_of("cuda", "(?:__)?cuda"))
        nccl = pool.map(compile_one, sources_of("nccl", "nccl"))
        # Torch asks for the runtime's symbols in a version that is named after the library.
        versions = folder / "versions.map"
        versions.write_text(f"{RUNTIME} {{ global: cuda*; __cuda*; }};\n")
        link(RUNTIME, *runtime, f"-Wl,--version-script={versions}", "-ldl")
        link(NCCL, *nccl, folder / RUNTIME)
        for name in DRIVER:
            link(name, folder / RUNTIME)
        link(KERNELS, *kernels, folder / RUNTIME, f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10")
    for path in folder.glob("*.o"):
        path.unlink()
    (folder / "torch").write_text(str(torch.resolve()))
