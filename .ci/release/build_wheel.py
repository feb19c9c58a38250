"""Builds an sdist, and from it a manylinux wheel with a binary for each supported torch release.

`make wheel` runs this in an environment that has .ci/release/requirements.txt.
"""

import argparse
import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from release.audit import check_needs_no_more, check_own_standard_library
from release.toolchain import GLIBC, Toolchain, check_no_private_state, find_toolchain
from release.torches import LIBRARIES, RELEASES, fetch_torch

ROOT = Path(__file__).resolve().parents[2]
TREE = ROOT / "build" / f"manylinux-{sys.implementation.cache_tag}"

# Not imported, since importing the package would import torch.
target = runpy.run_path(str(ROOT / "multiworld" / "_build" / "target.py"))


def run(*command: str | Path, **variables: str) -> None:
    """Shows the command's output only if it fails."""
    done = subprocess.run(command, env=os.environ | variables, text=True, capture_output=True)
    if done.returncode != 0:
        raise SystemExit(f"{done.stdout}{done.stderr}\nFailed: {shlex.join(map(str, command))}")


def build_extension(torch: Path, toolchain: Toolchain, native: Path, work: Path) -> None:
    """Installs the core and the extension for `torch` into `native`.

    All releases share one CMake tree, so the core is compiled once. They also reach torch through
    one symbolic link, so ccache can reuse its objects for a patch release whose headers have not
    changed.
    """
    extension = target["portable_extension_path"](torch)
    if extension is None:
        raise SystemExit(f"{torch} is not one of PyTorch's own CPU or CUDA builds.")
    current = work / f"current-{sys.implementation.cache_tag}"
    current.unlink(missing_ok=True)
    current.symlink_to(torch)
    # Make goes by the times of files, and would take the last release's objects for fresh.
    shutil.rmtree(TREE / "CMakeFiles/multiworld_extension.dir", ignore_errors=True)
    (TREE / "CMakeCache.txt").unlink(missing_ok=True)

    link_map = TREE / "extension.map"
    compile_flags = ["-include", str(ROOT / ".ci/release/monotonic_waits.h")]
    compile_flags += [f"-fmacro-prefix-map={ROOT}/=", f"-fmacro-prefix-map={current}=torch"]
    # Functions from static libraries stay private, so that no other library binds to them.
    link_flags = [*toolchain.link_flags, "-Wl,--exclude-libs,ALL", f"-Wl,-Map,{link_map}"]
    settings = {
        "CMAKE_CXX_COMPILER": toolchain.compiler,
        "CMAKE_CXX_FLAGS": shlex.join(compile_flags),
        "CMAKE_MODULE_LINKER_FLAGS": shlex.join(link_flags),
        "CMAKE_PROJECT_INCLUDE": ROOT / ".ci/release/link_order.cmake",
        "CMAKE_UNITY_BUILD": "ON",
        "MULTIWORLD_EXTENSION": extension,
        "MULTIWORLD_TORCH_DIR": current,
        "Python_EXECUTABLE": sys.executable,
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    run("cmake", "-S", ROOT, "-B", TREE, *options)
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    run("cmake", "--build", TREE, "--parallel", jobs)
    run("cmake", "--install", TREE, "--prefix", native)

    # conda-forge's compiler adds a run path to its own, newer libstdc++.
    run("patchelf", "--remove-rpath", native / extension)
    check_no_private_state(link_map.read_text())
    check_own_standard_library(native / extension)
    check_needs_no_more(native / extension, [torch / "lib" / name for name in LIBRARIES])


def package(native: Path, scratch: Path, output: Path) -> list[Path]:
    """Returns the sdist and the wheel. Only a wheel that passes auditwheel reaches `output`."""
    plain, audited = scratch / "plain", scratch / "audited"
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", str(plain), str(ROOT)]
    run(*build, MULTIWORLD_PREBUILT=str(native))
    policy = f"manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"
    options = ["--plat", policy, "--only-plat", *(f"--exclude={name}" for name in LIBRARIES)]
    run("auditwheel", "repair", *options, "--wheel-dir", audited, *plain.glob("*.whl"))
    output.mkdir(parents=True, exist_ok=True)
    made = [*plain.glob("*.tar.gz"), *audited.glob("*.whl")]
    return [Path(shutil.copy(file, output)) for file in made]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", default=RELEASES, help="the releases of torch")
    parser.add_argument("--downloads", type=Path, required=True, help="kept between runs")
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()

    work = arguments.downloads.resolve()
    work.mkdir(parents=True, exist_ok=True)
    toolchain = find_toolchain(work)
    torches = [fetch_torch(release, work) for release in arguments.releases]
    with tempfile.TemporaryDirectory() as scratch:
        native = Path(scratch, "native")
        for release, torch in zip(arguments.releases, torches, strict=True):
            print(f"Building for torch {release}", flush=True)
            build_extension(torch, toolchain, native, work)
        print(*package(native, Path(scratch), arguments.output), sep="\n")


if __name__ == "__main__":
    main()
