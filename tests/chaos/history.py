"""The event log of a run, written by the driver and by the processes under test."""

import json
import os
import time
from types import SimpleNamespace


class History:
    """A file of JSON lines. Each line is one append, so a killed writer leaves no partial line."""

    def __init__(self, path):
        self.folder = path.parent
        self._out = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._in = os.open(path, os.O_RDONLY)
        self._rest = b""
        self.events = []

    def write(self, kind, **fields):
        event = {"time": time.monotonic(), "kind": kind, "pid": os.getpid(), **fields}
        os.write(self._out, json.dumps(event).encode() + b"\n")

    def read_new(self):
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
