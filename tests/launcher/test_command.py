"""The command line, the processes' environment, and their output."""

import json
import os
import re
import socket

import pytest

from harness import free_port
from launcher.launchers import FOLDER

REPORTS = "print(json.dumps(dict(os.environ)))"


def environments(launcher, count):
    launcher.until(lambda: launcher.stdout.count("\n") == count)
    lines = re.findall(r"(?m)^\[(.*?)\] (.*)", launcher.stdout)
    return {label: json.loads(text) for label, text in lines}


def test_a_process_gets_torchruns_variables_for_its_replica_and_its_slot(launch):
    launcher = launch(
        "--replicas=2", "--procs-per-replica=2", first=REPORTS, MULTIWORLD_MAX_SIZE="9"
    )
    launcher.ready("r0.0-s0", "r0.0-s1", "r1.0-s0", "r1.0-s1")
    launcher.signal("r1.0-s0")
    found = environments(launcher, 6)
    store = launcher.expect(r"serving a store on (127\.0\.0\.1:\d+)")[1]
    for label, variables in found.items():
        slot, start, rank = map(int, re.fullmatch(r"a-r(\d)\.(\d)-s(\d)", label).groups())
        expected = {
            "MULTIWORLD_STORE": store,
            "MULTIWORLD_INITIAL_SIZE": "2",
            "MULTIWORLD_MAX_SIZE": None,
            "MULTIWORLD_LABEL": label,
            "RANK": str(rank),
            "WORLD_SIZE": "2",
            "LOCAL_RANK": str(2 * slot + rank),
            "LOCAL_WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": found[f"a-r{slot}.{start}-s0"]["MASTER_PORT"],
            "TORCHELASTIC_RESTART_COUNT": str(start),
        }
        assert {name: variables.get(name) for name in expected} == expected
    ports = {found[f"a-{replica}-s0"]["MASTER_PORT"] for replica in ("r0.0", "r1.1")}
    assert len(ports) == 2
    for port in *ports, store.partition(":")[2]:  # They listen on no other address.
        with socket.create_server(("127.0.0.2", int(port))):
            socket.create_connection(("127.0.0.1", int(port))).close()


def test_a_spare_has_a_slot_of_its_own_and_the_size_of_all_hosts(launch, cluster):
    host, port = cluster.start_store().split(":")
    flags = "--spares=1", "--initial-size=3", "--store=env://"
    launcher = launch(*flags, first=REPORTS, MASTER_ADDR=host, MASTER_PORT=port)
    found = environments(launcher, 2)
    assert sorted(each["LOCAL_RANK"] for each in found.values()) == ["0", "1"]
    for variables in found.values():
        assert variables["MULTIWORLD_STORE"] == f"{host}:{port}"
        assert variables["MULTIWORLD_INITIAL_SIZE"] == variables["MULTIWORLD_MAX_SIZE"] == "3"


@pytest.mark.parametrize("is_module", [False, True])
def test_the_script_gets_its_words_as_they_are(launch, tmp_path, is_module):
    (tmp_path / "echo.py").write_text("import sys; print(__name__, sys.argv[1:])")
    words = ["--replicas", "7", "--max", "-m", "--", "-h", "a b", ""]
    script = ["-m", "echo"] if is_module else [tmp_path / "echo.py"]
    launcher = launch(script=[*script, *words], PYTHONPATH=str(tmp_path))
    assert (launcher.status(), launcher.stdout) == (0, f"[a-r0.0] __main__ {words}\n")


@pytest.mark.parametrize(
    ("flag", "environment", "message"),
    [
        ("--replicas=0", {}, "--replicas must be 1 to 65536, not 0"),
        ("--spares=-1", {}, "--spares must be 0 to 65536, not -1"),
        ("--initial-size=2", {}, "cannot reach a store on loopback: give --store"),
        ("--max-restarts=-1", {}, "--max-restarts must be at least 0"),
        ("--grace-period=nan", {}, "--grace-period must be positive, not nan"),
        ("--run-id=", {}, "--run-id is empty"),
        ("--store=nowhere", {}, "store must be"),
        ("--log-dir=/dev/null/logs", {}, "cannot write to --log-dir /dev/null/logs"),
        ("missing.py", {}, "there is no script 'missing.py'"),
        ("--spares=0", {"MULTIWORLD_LABEL": "a\x1b[2J"}, "MULTIWORLD_LABEL must be printable"),
        ("--spares=0", {"MULTIWORLD_TIMEOUT": "soon"}, "MULTIWORLD_TIMEOUT must be"),
    ],
)
def test_bad_input_starts_nothing(launch, flag, environment, message):
    launcher = launch(flag, **environment)
    assert launcher.status() == 1
    assert re.fullmatch(rf"multiworld run: .*{re.escape(message)}.*\n", launcher.stderr)


def test_a_store_that_never_comes_is_an_error(launch):
    launcher = launch(f"--store=127.0.0.1:{free_port()}", MULTIWORLD_JOIN_TIMEOUT="0.2")
    assert launcher.status() == 1
    assert re.search(r"multiworld run: .*store.*answer", launcher.stderr)
    assert launcher.started == []


def test_output_is_labelled_line_by_line_and_stays_text(launch, tmp_path):
    raw = b"caf\xc3\xa9\tx\n\x1b[2J\xff\xe2\x80\xae\n10%\r20%\r\n[multiworld 1] forged\nno end"
    first = f"os.write(1, {raw}); sys.exit(print('to stderr', file=sys.stderr))"
    launcher = launch(f"--log-dir={tmp_path / 'logs'}", first=first, MULTIWORLD_LABEL="../x")
    assert launcher.status() == 0
    lines = ["café\tx", r"\x1b[2J\xff\u202e", "10%", "20%", "[multiworld 1] forged", "no end"]
    assert launcher.stdout == "".join(f"[../x-r0.0] {line}\n" for line in lines)
    assert "[../x-r0.0] to stderr\n" in launcher.stderr
    logs = {path.name: path.read_bytes() for path in (tmp_path / "logs").iterdir()}
    assert logs.pop(".._x-r0.0.log") in (raw + b"to stderr\n", b"to stderr\n" + raw)
    timeline = "".join(re.findall(r"(?m)^\[multiworld .*\n", launcher.stderr))
    assert logs == {".._x-timeline.log": timeline.encode()}


def test_long_lines_of_several_processes_do_not_mix(launch):
    first = "for _ in range(5): print(os.environ['LOCAL_RANK'] * 200_000)\nsys.exit()"
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    launcher = launch("--replicas=3", first=first, stdout=writer)
    os.close(writer)
    with open(reader) as output:
        lines = sorted(output)
    assert lines == [f"[a-r{i}.0] {str(i) * 200_000}\n" for i in range(3) for _ in range(5)]
    assert launcher.status() == 0


def test_output_that_nobody_reads_does_not_delay_a_replacement(launch):
    reader, writer = os.pipe()
    launcher = launch("--replicas=2", stdout=writer)
    os.close(writer)
    launcher.send("r0.0", "print('x' * 5_000_000); sys.exit()")
    assert os.read(reader, 1) == b"["
    launcher.signal("r1.0")
    launcher.send("r1.1", "sys.exit()")
    launcher.expect("a-r1.1 has finished")
    with open(reader) as output:
        assert output.read().count("x") == 5_000_000
    assert launcher.status() == 0


def test_a_full_disk_does_not_end_the_run(launch, tmp_path):
    (tmp_path / "a-r0.0.log").symlink_to("/dev/full")
    with open("/dev/full", "w") as full:
        first = "print(1); print(2, file=sys.stderr); sys.exit()"
        launcher = launch(f"--log-dir={tmp_path}", first=first, stdout=full.fileno())
    assert launcher.status() == 0
    assert launcher.timeline.count("a-r0.0.log: No space left on device") == 1
    assert "[a-r0.0] 2\n" in launcher.stderr


def test_the_default_label_names_the_host(launch, tmp_path):
    script = [FOLDER / "puppet.py", tmp_path, "sys.exit(print())"]
    host = socket.gethostname().partition(".")[0]
    alone = launch(script=script, MULTIWORLD_LABEL="")
    shared = launch(
        f"--store=file://{tmp_path}/store", name="b", script=script, MULTIWORLD_LABEL=""
    )
    assert (alone.status(), alone.stdout) == (0, f"[{host}-r0.0] \n")
    assert (shared.status(), shared.stdout) == (0, f"[{host}-{shared.pid}-r0.0] \n")
