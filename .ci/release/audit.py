"""Checks that a binary needs no newer system libraries than torch, which auditwheel does not."""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

Version = tuple[int, ...]


def required_versions(binaries: Iterable[Path]) -> dict[str, Version]:
    """Returns the newest symbol version of each family, such as {"GLIBCXX": (3, 4, 22)}."""
    newest: dict[str, Version] = {}
    for binary in binaries:
        with binary.open("rb") as file:
            section = ELFFile(file).get_section_by_name(".gnu.version_r")
            if not isinstance(section, GNUVerNeedSection):
                continue
            for _, versions in section.iter_versions():
                for version in versions:
                    family, number = _parse(version.name)
                    newest[family] = max(number, newest.get(family, ()))
    return newest


def check_needs_no_more(binary: Path, libraries: Iterable[Path]) -> None:
    """Refuses `binary` unless it loads on every system where torch's `libraries` do."""
    allowed = required_versions(libraries)
    excess = [
        "_".join(filter(None, (family, ".".join(map(str, number)))))
        for family, number in required_versions([binary]).items()
        if family not in allowed or number > allowed[family]
    ]
    if excess:
        raise SystemExit(
            f"{binary} needs {', '.join(excess)}, which torch does not."
            " `nm --dynamic --demangle` on that file shows the symbols."
        )


def check_own_standard_library(binary: Path) -> None:
    """Refuses `binary` if it counts on torch for a function of the C++ standard library."""
    listing = subprocess.check_output(
        ["nm", "--dynamic", "--with-symbol-versions", binary], text=True
    )
    # libstdc++ gives a version to every symbol that it exports, and torch to none.
    if borrowed := re.findall(r" U (_Z(?:NK?|T[ISTV]N?)?St\w+)$", listing, re.MULTILINE):
        raise SystemExit(f"{binary} takes these from torch's libraries: {', '.join(borrowed)}")


def _parse(name: str) -> tuple[str, Version]:
    # A name without a number, such as GLIBC_ABI_DT_RELR, is a family of its own.
    found = re.fullmatch(r"(\w+)_([\d.]+)", name)
    return (found[1], tuple(map(int, found[2].split(".")))) if found else (name, ())
