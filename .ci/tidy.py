"""Runs clang-tidy on csrc/, with the compile commands of the in-place build for this Python."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from multiworld._build.target import stamp

ROOT = Path(__file__).resolve().parent.parent
TREE = ROOT / "build" / f"{stamp(Path(torch.__file__).parent)}-{sys.implementation.cache_tag}"


def passes(unit: str) -> bool:
    options = ["--quiet", "--extra-arg=-Wno-unknown-warning-option", "-p", str(TREE)]
    done = subprocess.run(["clang-tidy", *options, unit], capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout, done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    units = [entry["file"] for entry in json.loads((TREE / "compile_commands.json").read_text())]
    units.sort(key=lambda unit: "unity" not in unit)  # The longest first.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failed = list(pool.map(passes, units)).count(False)
    print(f"clang-tidy: {len(units) - failed} of {len(units)} units pass")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
