"""What happened in a run, as the processes and the driver wrote it down."""

import json
import os
import time
from types import SimpleNamespace


class History:
    """One file of JSON lines. Each is a single append, so a killed writer leaves no half of one."""

    def __init__(self, path):
        self._out = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._in = os.open(path, os.O_RDONLY)
        self._rest = b""
        self.events = []

    def write(self, kind, **facts):
        event = {"time": time.monotonic(), "kind": kind, "pid": os.getpid(), **facts}
        os.write(self._out, json.dumps(event).encode() + b"\n")

    def catch_up(self):
        """Returns the events that are new since the last call."""
        while data := os.read(self._in, 1 << 16):
            self._rest += data
        *lines, self._rest = self._rest.split(b"\n")
        fresh = [SimpleNamespace(**json.loads(line)) for line in lines]
        self.events += fresh
        return fresh

    def close(self):
        os.close(self._out)
        os.close(self._in)
