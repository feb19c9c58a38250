"""A name server that never answers."""

import os
import signal
import socket
import subprocess
import threading

import pytest

import multiworld as mw

pytestmark = pytest.mark.slow


def test_silent_dns_holds_up_neither_the_deadline_nor_ctrl_c(make_site, tmp_path):
    settings = {"resolv.conf": "nameserver 127.0.0.1\n", "nsswitch.conf": "hosts: dns\n"}

    def main():
        for name, text in settings.items():
            (tmp_path / name).write_text(text)
            subprocess.run(["mount", "--bind", tmp_path / name, f"/etc/{name}"], check=True)
        with socket.socket(type=socket.SOCK_DGRAM) as server:
            server.bind(("127.0.0.1", 53))
            with pytest.raises(mw.JoinError, match="DNS did not answer for the store's host"):
                mw.create_world("w", 0, 1, "store.test:29400", join_timeout=0.1)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt) as caught:
                mw.create_world("w", 0, 1, "store.test:29400")
            assert caught.value.__context__ is None  # The lookup had not failed by itself.

    make_site(1).start(0, main).result()
