"""Provides a C++20 compiler whose output runs with the glibc and libstdc++ of RHEL 8.

A manylinux_2_28 container has one, Red Hat's GCC Toolset. It links against the system's old
libstdc++, and adds the few functions that newer headers call from a static library. Elsewhere this
module makes the same arrangement from conda-forge's packages.

Linking all of libstdc++ statically would be wrong. The extension would get its own exception state,
locales and error categories, while it exchanges exceptions, streams and strings with torch.
"""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

GLIBC = "2.28"

# The wheel's static core is linked by the user's own compiler on first use with another torch, so
# it is compiled with the oldest GCC that the project supports.
_GCC = "12.4"
_GCC_OF_RHEL_8 = "8.5.0"

_ADDITIONS = "libstdc++_additions.a"

# The two flags in this part of libstdc++ only remember which clocks the kernel's futexes support.
_HARMLESS_STATE = {"futex"}


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    link_flags: tuple[str, ...] = ()


def find_toolchain(work: Path) -> Toolchain:
    """Returns the system's compiler if its glibc is `GLIBC`, or else installs one below `work`."""
    if platform.libc_ver() == ("glibc", GLIBC):
        return Toolchain(os.environ.get("CXX", "c++"))

    machine = platform.machine()
    subdir = "linux-64" if machine == "x86_64" else f"linux-{machine}"
    _install(work / "compiler", f"gxx_impl_{subdir}={_GCC}", f"sysroot_{subdir}={GLIBC}")
    old = [f"{name}-ng={_GCC_OF_RHEL_8}" for name in ("libstdcxx", "libgcc")]
    _install(work / "runtime", "--no-deps", *old)

    tools = f"{work}/compiler/bin/{machine}-conda-linux-gnu-"
    folder = work / "libstdc++"
    _make_libstdcxx(folder, tools, shared=work / "runtime/lib/libstdc++.so.6")
    return Toolchain(f"{tools}g++", (f"-L{folder}", "-Wl,--gc-sections,--strip-debug"))


def check_no_private_state(link_map: str) -> None:
    """Refuses a binary that has its own copy of a variable of libstdc++."""
    kept = link_map.partition("Linker script and memory map")[2]
    variable = r"^ \.t?(?:bss|data)(?!\.rel\.ro|\S*DW\.ref)\S*\s+0x\w+\s+0x0*[1-9a-f]\w*"
    members = re.findall(rf"{variable} .*/{re.escape(_ADDITIONS)}\((\S+)\.o\)", kept, re.MULTILINE)
    if stateful := sorted(set(members) - _HARMLESS_STATE):
        raise SystemExit(
            f"The extension would have its own copy of libstdc++'s state in {', '.join(stateful)},"
            " which it must share with torch. Avoid the call that needs that part."
        )


def _make_libstdcxx(folder: Path, tools: str, shared: Path) -> None:
    """Makes -lstdc++ in `folder` mean the old `shared` library, plus the functions that it lacks.

    The linker takes whole objects from a static library, and those also define old functions such
    as std::terminate. Once those definitions are local, calls go to the shared library, and the
    linker drops the copies as unused.
    """

    def output(tool: str, *arguments: str | Path) -> str:
        return subprocess.check_output([tools + tool, *arguments], text=True)

    def strong_symbols(*arguments: str | Path) -> set[str]:
        listing = output("nm", "--quiet", "--defined-only", *arguments)
        return set(re.findall(r" [BDRT] (\w+)", listing))

    static = output("g++", "-print-file-name=libstdc++.a").strip()
    folder.mkdir(exist_ok=True)
    old = folder / "old-symbols.txt"
    old.write_text("\n".join(sorted(strong_symbols("--dynamic", shared) & strong_symbols(static))))
    output("objcopy", f"--localize-symbols={old}", static, folder / _ADDITIONS)
    (folder / "libstdc++.so").write_text(f'GROUP("{shared}" "{folder / _ADDITIONS}")\n')


def _install(prefix: Path, *packages: str) -> None:
    record, wanted = prefix / "installed.txt", " ".join(packages)
    if record.exists() and record.read_text() == wanted:
        return
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        raise SystemExit(
            f"The wheel needs a compiler for glibc {GLIBC}. Build it in a manylinux_2_28 container,"
            " or put micromamba on the path, which gets such a compiler from conda-forge."
        )
    shutil.rmtree(prefix, ignore_errors=True)
    options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([installer, "create", *options, "--prefix", str(prefix), *packages], check=True)
    record.write_text(wanted)
