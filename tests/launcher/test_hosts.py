"""Several launchers on one store."""

import json
import re
import signal

import pytest

import multiworld as mw
from multiworld._launcher.record import KEY, decode_entry, decode_record, encode_entry, signing_key

from harness import client_of, free_address
from launcher.launchers import FOLDER, has_ended


@pytest.fixture
def store(tmp_path):
    return f"file://{tmp_path}/store"


def test_a_finish_on_one_host_ends_the_run_on_all(launch, cluster):
    store = cluster.start_store()
    flags = f"--store={store}", "--initial-size=3"
    a, b = launch(*flags), launch(*flags, "--replicas=2", "--spares=1", name="b")
    b.ready("r0.0", "r1.0", "r2.0")
    a.send("r0.0", "sys.exit()")
    assert a.status() == 0
    b.expect(r"a-r0.0 has finished run \w+\nending b-r2.0, which is no longer needed")
    b.signal("r0.0")
    b.expect("b-r0.0 was killed")
    b.send("r1.0", "sys.exit(print('saved the last checkpoint'))")
    assert (b.status(), b.stdout) == (0, "[b-r1.0] saved the last checkpoint\n")
    assert b.started == ["r0.0", "r1.0", "r2.0"]
    assert has_ended(b.pid_of("r2.0"))

    late = launch(*flags, name="late")
    assert (late.status(), late.started) == (0, [])
    assert re.fullmatch(
        r"nothing is started, because 'a-r0.0' finished run \w+ \d+ s ago: to run it again, give a"
        r" new --run-id\n",
        late.timeline,
    )


def test_a_store_serves_later_runs(launch, store):
    def starts(*flags, first="sys.exit()"):
        launcher = launch(f"--store={store}", *flags, first=first)
        assert launcher.status() == 0
        return bool(launcher.started)

    assert starts()
    assert not starts("--initial-size=2")
    assert starts()  # Its flags say that it is the only host, so it cannot be late.
    assert starts("--initial-size=2", first="sys.exit(0)")
    assert starts("--initial-size=2", "--run-id=second")
    assert not starts("--run-id=second", first="sys.exit(0)")


def test_a_command_that_is_repeated_later_is_refused_unless_its_script_differs(
    launch, store, tmp_path
):
    flags, script = (f"--store={store}", "--initial-size=1"), tmp_path / "script.py"
    script.write_text("print(1)")
    assert launch(*flags, script=[script]).status() == 0
    client = mw.connect_store(store)
    (event,) = (decode_entry(each, b"") for each in decode_record(client.get(KEY))["runs"])
    event["time"] -= 3600
    client.set(KEY, json.dumps({"format": 1, "runs": [encode_entry(event, b"")]}))

    repeated = launch(*flags, script=[script])
    assert (repeated.status(), repeated.started) == (1, [])
    assert re.fullmatch(r"multiworld run: nothing is .* 3\d+ s ago.* --run-id\n", repeated.stderr)
    script.write_text("print(2)")
    edited = launch(*flags, script=[script])
    assert (edited.status(), edited.stdout) == (0, "[a-r0.0] 2\n")


def test_a_preempted_host_has_not_finished_the_run(launch, store):
    flags = f"--store={store}", "--initial-size=2"
    first = "signal.signal(signal.SIGTERM, lambda *_: sys.exit())"
    a = launch(*flags, first=first)
    a.ready("r0.0")
    a.member.signal(signal.SIGTERM)
    assert a.status() == 143
    launch(*flags, name="b", first=first).ready("r0.0")


def test_a_launcher_waits_for_its_store_and_outlives_it(launch, cluster):
    address = free_address()
    flags = f"--store={address}", "--initial-size=2"
    a = launch(*flags)
    a.expect("waiting for the store: no store answers at")
    assert a.started == []
    cluster.start_store(address)
    a.ready("r0.0")
    cluster.store.kill()
    a.expect("(?s)started.*waiting for the store")
    a.signal("r0.0")
    a.send("r0.1", "sys.exit()")
    a.expect("a-r0.1 has finished")
    cluster.start_store(address)
    assert a.status() == 0
    late = launch(*flags, name="late")
    assert (late.status(), late.started) == (0, [])


def test_only_a_holder_of_the_secret_can_end_a_run(launch, store):
    flags = f"--store={store}", "--run-id=shared"
    assert launch(*flags, first="sys.exit()").status() == 0
    holder = launch(*flags, name="b", first="sys.exit()", MULTIWORLD_SECRET="secret")
    assert (holder.status(), holder.started) == (0, ["r0.0"])
    late = launch(*flags, name="c", MULTIWORLD_SECRET="secret")
    assert (late.status(), late.started) == (0, [])


def test_the_stored_sample_is_read(launch, cluster):
    address = cluster.start_store()
    sample = (FOLDER / "stored/launchers-format-1.json").read_text()
    cluster.start(lambda: client_of(address).set(KEY, sample)).result()
    launcher = launch(f"--store={address}", "--run-id=sample", MULTIWORLD_SECRET="secret")
    assert (launcher.status(), launcher.started) == (0, [])
    assert "'node1-r0.2' finished run sample" in launcher.timeline
    entries = [entry for each in decode_record(sample.encode()).values() for entry in each]
    key = signing_key(b"secret")
    kinds = [decode_entry(entry, key)["kind"] for entry in entries]
    assert kinds == ["failed", "finished", "dropped"]


def test_a_later_format_is_refused_and_garbage_is_replaced(launch, store):
    address, store = store, mw.connect_store(store)
    store.set(KEY, '{"format": 2}')
    launcher = launch(f"--store={address}")
    assert (launcher.status(), launcher.started, store.get(KEY)) == (1, [], b'{"format": 2}')
    assert "has format 2, but this release of multiworld reads format 1" in launcher.stderr

    event = {"kind": "finished", "run": "x", "by": "b", "worlds": 3, "time": 0.5}
    malformed = encode_entry(event, b"")
    odd = json.dumps({"format": 1, "runs": [1, "é", malformed], "members": {}}).encode()
    for garbage in b"\xff\x00", b"[" * 5000, odd:
        store.set(KEY, garbage)
        launcher = launch(f"--store={address}", "--run-id=x", first="sys.exit()")
        assert (launcher.status(), launcher.started) == (0, ["r0.0"])
        assert decode_entry(decode_record(store.get(KEY))["runs"][-1], b"")["by"] == "a-r0.0"
