"""Real etcd clusters, and a relay that can lose or delay a request on its way to one."""

import contextlib
import http.client
import http.server
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import threading

import pytest

from harness import HANG_TIMEOUT, Flags, end_with_parent, free_address, until


def post(endpoint, path, body, context=None, token=None):
    """Returns the status and the body of the answer. It shares no code with the store."""
    options = {"timeout": HANG_TIMEOUT} | ({"context": context} if context else {})
    kind = http.client.HTTPSConnection if context else http.client.HTTPConnection
    with contextlib.closing(kind(endpoint, **options)) as connection:
        connection.request("POST", path, body, {"Authorization": token} if token else {})
        answer = connection.getresponse()
        return answer.status, answer.read()


class Etcd:
    """A cluster whose members start with `start`, each in a process that ends with the test's."""

    def __init__(self, folder, endpoints, *flags, context=None, enter=lambda: None):
        if not shutil.which("etcd"):
            pytest.skip("etcd is not on the path: it is in Debian's package etcd-server")
        if not importlib.util.find_spec("etcd3gw"):
            pytest.skip("etcd3gw is not installed: it is in the extra [etcd]")
        self.endpoints = endpoints
        self.processes = {}
        self._folder, self._flags, self._context, self._enter = folder, flags, context, enter
        self._peers = [f"http://{free_address()}" for _ in endpoints]

    def start(self):
        """Starts the members that are not running. They keep their data from before."""
        for index, endpoint in enumerate(self.endpoints):
            if index in self.processes and self.processes[index].poll() is None:
                continue
            url = f"{'https' if self._context else 'http'}://{endpoint}"
            flags = {
                "name": index,
                "data-dir": self._folder / str(index),
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": self._peers[index],
                "initial-advertise-peer-urls": self._peers[index],
                "initial-cluster": ",".join(f"{i}={peer}" for i, peer in enumerate(self._peers)),
                "heartbeat-interval": 50,
                "election-timeout": 500,
                "bcrypt-cost": 4,
            }
            with open(self._folder / f"{index}.log", "a") as log:
                self.processes[index] = subprocess.Popen(
                    ["etcd", *(f"--{name}={value}" for name, value in flags.items()), *self._flags],
                    env={"PATH": os.environ["PATH"]},
                    stdout=log,
                    stderr=log,
                    preexec_fn=lambda: (self._enter(), end_with_parent()),
                )

    def ask(self, path, request, index=0, token=None):
        """Returns the answer, or None if the member is not ready."""
        try:
            endpoint = self.endpoints[index]
            status, body = post(endpoint, f"/v3/{path}", json.dumps(request), self._context, token)
        except OSError:
            return None
        return json.loads(body) if status == 200 else None

    def ready(self):
        self.start()
        for index in self.processes:
            until(lambda index=index: self.ask("kv/range", {"key": "AA=="}, index))
        return self

    def leader(self):
        def find():
            for index in self.processes:
                status = self.ask("maintenance/status", {}, index)
                if status and status.get("leader") == status["header"]["member_id"]:
                    return [index]
            return None

        return until(find)[0]

    def signal(self, index, number):
        """This works in a forked process too."""
        os.kill(self.processes[index].pid, number)

    def kill(self, *indices):
        for index in indices:
            self.processes[index].send_signal(signal.SIGKILL)
        for index in indices:
            self.processes[index].wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill(*self.processes)


def address_of(endpoints, prefix):
    return f"etcd://{','.join(endpoints)}/{prefix}"


class Relay:
    """Passes requests to each member of `etcd`, from a process of its own.

    Once `armed` is set, the next write goes to `intercept(deliver)` instead, and its client gets no
    answer. Other requests wait until that function returns. `deliver()` sends the write to etcd.
    The `intercept` may return a function, which runs once `resume` is set, and then `resumed` is.
    """

    def __init__(self, cluster, etcd, intercept):
        self.armed, self.fired, self.resume, self.resumed = (Flags() for _ in range(4))
        self.endpoints = [free_address() for _ in etcd.endpoints]
        self._intercept, self._lock, self._later = intercept, threading.Lock(), None
        listening = Flags()

        def main():
            for own, member in zip(self.endpoints, etcd.endpoints, strict=True):
                host, port = own.split(":")
                server = http.server.ThreadingHTTPServer((host, int(port)), self._handler(member))
                threading.Thread(target=server.serve_forever, daemon=True).start()
            listening.set()
            until(self.resume.is_set, 10 * HANG_TIMEOUT)
            with self._lock:
                self._later()
            self.resumed.set()
            Flags().wait()

        cluster.start(main)
        listening.wait()

    def _pass_on(self, member, path, body):
        with self._lock:
            if path == "/v3/kv/txn" and self.armed.is_set() and not self.fired.is_set():
                self._later = self._intercept(lambda: until(lambda: deliver(member, path, body)))
                self.fired.set()
                return None
        return post(member, path, body)

    def _handler(relay, member):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                with contextlib.suppress(OSError):
                    if answer := relay._pass_on(member, self.path, body):
                        self.send_response(answer[0])
                        self.send_header("Content-Length", str(len(answer[1])))
                        self.end_headers()
                        self.wfile.write(answer[1])

            def log_message(self, *arguments):
                pass

        return Handler


def deliver(member, path, body):
    """Returns whether etcd has dealt with the request. On a busy machine, an election may not."""
    return post(member, path, body)[0] < 500
