"""Runs clang-tidy on csrc/, with the compile commands of the in-place build for this Python."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from multiworld._build.target import stamp

ROOT = Path(__file__).resolve().parent.parent
TREE = ROOT / "build" / f"{stamp(Path(torch.__file__).parent)}-{sys.implementation.cache_tag}"


def batches() -> list[tuple[list[str], list[str]]]:
    """The flags and the files of each unit. The slowest, the extension's, come first."""
    found = []
    entries = json.loads((TREE / "compile_commands.json").read_text())
    for entry in sorted(entries, key=lambda entry: "multiworld_extension" not in entry["file"]):
        unit, flags = entry["file"], shlex.split(entry["command"].partition(" -o ")[0])[1:]
        is_core_folder = "multiworld_core.dir/Unity" in unit
        files = re.findall(r'#include "(.*)"', Path(unit).read_text()) if is_core_folder else [unit]
        found.append((flags, files))
    return found


def complaints(flags: list[str], files: list[str]) -> str:
    """Checks the files as one, since the standard headers take most of the time of each."""
    first, *others = files
    # Clang blames this project for a deprecated function that libstdc++ 12's std::stable_sort
    # calls. The compiler still reports real uses.
    extra = ["-Wno-unknown-warning-option", "-Wno-deprecated-declarations"]
    extra += [f"-include{file}" for file in others]
    command = ["clang-tidy", "--quiet", first, "--", *flags, *extra]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0:
        return ""
    if others:  # Joining the files may have caused the complaint, so check each alone.
        return "".join(complaints(flags, [file]) for file in files)
    return f"{first}:\n{done.stdout}{done.stderr}"


def main() -> None:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = "".join(pool.map(lambda batch: complaints(*batch), batches()))
    print(found or "clang-tidy: no complaints")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
