"""A script for the launcher that runs the statements which a test sends it.

It imports torch only when told to, so most tests start it in milliseconds. Its arguments are a
folder for those statements, and one statement to run first.
"""

import contextlib
import itertools
import os
import resource
import runpy
import sys
import time
from pathlib import Path

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
folder, label = Path(sys.argv[1]), os.environ["MULTIWORLD_LABEL"]
notices = runpy.run_path(str(Path(__file__).parents[2] / "multiworld/_notices.py"))
names = {"notify_drained": notices["notify_drained"]}
exec("import ctypes, json, os, signal, subprocess, sys, time", names)
exec(sys.argv[2], names)
(folder / f"{label}.ready").touch()

for number in itertools.count():
    path, source = folder / f"{label}.{number}", None
    while source is None:
        time.sleep(0.005)
        with contextlib.suppress(FileNotFoundError):
            source = path.read_text()
    exec(source, names)
    path.unlink()
