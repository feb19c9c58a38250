"""Runs clang-tidy on csrc/, with the compile commands of the in-place build for this Python."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from multiworld._build.target import stamp

ROOT = Path(__file__).resolve().parent.parent
TREE = ROOT / "build" / f"{stamp(Path(torch.__file__).parent)}-{sys.implementation.cache_tag}"


def batches() -> list[list[str]]:
    """The units that share a folder and their flags. The slowest, the extension's, first."""
    alike = defaultdict(list)
    for entry in json.loads((TREE / "compile_commands.json").read_text()):
        unit, flags = entry["file"], entry["command"].partition(" -o ")[0]
        alike[unit if "unity" in unit else Path(unit).parent, flags].append(unit)
    return sorted(alike.values(), key=lambda units: "unity" not in units[0])


def complaints(first: str, *others: str) -> str:
    """Checks the units as one, since the standard headers take most of the time of each."""
    # Clang takes libstdc++ 12's own use of a deprecated function in std::stable_sort for ours. The
    # compiler still reports real uses.
    flags = ["-Wno-unknown-warning-option", "-Wno-deprecated-declarations"]
    flags += [f"-include{unit}" for unit in others]
    options = ["--quiet", "-p", str(TREE), *(f"--extra-arg={flag}" for flag in flags)]
    done = subprocess.run(["clang-tidy", *options, first], capture_output=True, text=True)
    if done.returncode == 0:
        return ""
    if others:  # Their private names may merely clash.
        return "".join(map(complaints, (first, *others)))
    return f"{first}:\n{done.stdout}{done.stderr}"


def main() -> None:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = "".join(pool.map(lambda units: complaints(*units), batches()))
    print(found or "clang-tidy: no complaints")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
