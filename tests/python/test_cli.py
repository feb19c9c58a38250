"""`multiworld store` and `multiworld status`."""

import json
import signal
import socket
import subprocess
import sys

import pytest
import torch.distributed as dist

import multiworld as mw
from multiworld._cli import main

from harness import HANG_TIMEOUT, Flags, free_port, results, until, without_lookup_warnings


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["multiworld", *arguments])
        return main(), *capsys.readouterr()

    return run


def test_a_standalone_store_and_its_status(cluster, command):
    port, joined, admit = free_port(), Flags(2), Flags()
    address, name = f"127.0.0.1:{port}", "w\x1b[2J"

    def member(rank):
        with mw.create_world(name, rank, 2, address) as world:
            joined.set(rank)
            admit.wait()
            until(lambda: world.waiting)
            world.regroup()
            return world.members

    def newcomer():
        with mw.join_world(name, address) as world:
            return world.members

    def status(*options):
        code, output, _ = cluster.start(command, "status", address, *options).result()
        assert code == 0
        return json.loads(output) if options else output

    launch = [sys.executable, "-m", "multiworld", "store", "--listen", address]
    with subprocess.Popen(
        launch, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as store:
        try:
            assert store.stdout.readline() == f"Serving a store on {address}\n"
            socket.create_server(("127.0.0.2", port)).close()
            assert status() == "No worlds.\n"
            members = cluster.start_ranks(member, 2)
            joined.wait()
            members.append(cluster.start(newcomer))
            (world,) = until(lambda: [each for each in status("--json") if each["waiting"] == 1])
            assert (world["name"], world["epoch"], world["arbiter"]) == (name, 0, "store")
            header, first, second = map(str.split, status().splitlines())
            assert (header[0], first[:6]) == (
                "WORLD",
                [repr(name), "formed", "0", "store", "1", "0"],
            )
            assert second == [
                "1",
                *(world["members"][1][key] for key in ("id", "address", "label")),
            ]
            admit.set()
            assert list(results(members)[0][:2]) == [each["id"] for each in world["members"]]
            until(lambda: status("--json") == [])
        finally:
            store.send_signal(signal.SIGTERM)
        assert (store.wait(HANG_TIMEOUT), without_lookup_warnings(store.stderr.read())) == (0, "")


def test_the_status_of_a_file_store(cluster, command, tmp_path):
    def run():
        with mw.join_world("w", f"file://{tmp_path}/store", initial_size=1) as world:
            world.abort()
            world.regroup()
            return json.loads(command("status", f"file://{tmp_path}/store", "--json")[1])

    assert [(world["name"], world["epoch"]) for world in cluster.start(run).result()] == [("w", 1)]


def test_records_of_format_1_are_read(command, tmp_path):
    forming = "0100 00 0700000000000000 03000000 3a3a31 5000"
    formed = (
        "0100 01 02000000 0900000000000000 01 01000000 0500000000000000 01000000"
        " 0b00000000000000 0100000000000000 0200000000000000 03000000 3a3a31 5100 01 00000000"
    )
    store = dist.FileStore(str(tmp_path / "store"), -1)
    for name, record in ("a", forming), ("b", formed):
        store.set(f"multiworld/world/{name}", bytes.fromhex(record))
    rows = command("status", f"file://{tmp_path}/store")[1].splitlines()[1:]
    assert [row.split() for row in rows] == [
        ["a", "forming", "-", "-", "0", "0", "0000000000000007", "[::1]:80", "-"],
        ["b", "formed", "5", "majority", "2", "0", "000000000000000b", "[::1]:81", "-"],
    ]


def test_errors_are_reported_in_one_line(cluster, command, tmp_path):
    with socket.create_server(("127.0.0.1", free_port())) as busy:
        for arguments, message in [
            (("status", f"127.0.0.1:{free_port()}"), "no store answers at 127.0.0.1"),
            (("status", f"file://{tmp_path}/none"), "there is no store at"),
            (("store", "--listen", "nonsense"), "must be HOST:PORT"),
            (("store", "--listen", f"127.0.0.1:{busy.getsockname()[1]}"), "already in use"),
        ]:
            code, output, errors = cluster.start(command, *arguments).result()
            assert (code, output, errors.count("\n")) == (1, "", 1)
            assert message in errors
    assert not (tmp_path / "none").exists()


def test_untrusted_store_contents_are_escaped(command, tmp_path):
    def forming(ip):
        return bytes.fromhex(f"0100 00 0700000000000000 {len(ip):02x}000000 {ip.hex()} 5000")

    names = [b"", b"a\nb  formed", b"\x1b[2J", b"not \xff text", "\u202eright to left".encode()]
    store = dist.FileStore(str(tmp_path / "store"), -1)
    for name, ip in zip(names, [b"\x1b[2J", b"\xff", b"a\nb", b"::1", b"::1"], strict=True):
        store.set(b"multiworld/world/" + name, forming(ip))
    store.set("multiworld/world/z", "no record")
    store.set(b"another program's \xff", "")

    code, table, _ = command(" Status", f" FILE://{tmp_path}/store ")
    assert code == 0
    rows = table.removesuffix("\n").split("\n")[1:]
    assert all(row.isprintable() for row in rows)
    shown = ["''", r"'\x1b[2J'", r"'a\nb  formed'", r"'not \\xff text'", "z", r"'\u202eright to"]
    assert [row[: len(name)] for row, name in zip(rows, shown, strict=True)] == shown

    worlds = json.loads(command("status", f"file://{tmp_path}/store", "--json")[1])
    assert worlds[2]["name"] == "a\nb  formed"
    keys = {"name", "prefix", "state", "epoch", "arbiter", "waiting", "members"}
    keys |= {"max_size", "spares"}
    assert all(world.keys() == keys for world in worlds)


def test_an_unknown_flag_shows_the_flags_of_its_command(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("run", "--nproc-per-node", "2", "train.py")
    error = capsys.readouterr().err
    assert "--procs-per-replica" in error
    assert error.endswith("multiworld run: error: unrecognized arguments: --nproc-per-node\n")


def test_the_doctor_of_a_pair_finds_a_misspelt_variable(cluster, command, monkeypatch, tmp_path):
    monkeypatch.setenv("MULTIWORLD_PORT", "30000-30007")
    monkeypatch.setenv("MULTIWORLD_JOIN_TIMEOUT", "0.1")
    _, output, _ = cluster.start(command, "doctor", "--peer", f"file://{tmp_path}/store").result()
    assert "warning        'MULTIWORLD_PORT' has no effect" in output
