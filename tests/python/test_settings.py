"""Every setting ignores case and spaces, and the error for a bad value lists the valid ones."""

import asyncio
import contextlib
import dataclasses
import io
import math
import os
import pickle

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._cli import doctor, make_parser
from multiworld._core.store import parse_store
from multiworld._options import Settings
from multiworld.manager import WorldManager
from multiworld.testing import run_ranks

from harness import free_port

TRANSPORTS = "'auto', 'tcp', 'host', 'fake'"
ARBITERS = "'auto', 'store', 'majority'"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("transport", " Tcp\n", "tcp"),
        ("arbiter", "\tMAJORITY ", "majority"),
        ("timeout", " 2.5 ", 2.5),
        ("timeout", " INF", math.inf),
        ("join_timeout", " 1E1 ", 10),
        ("timeout", "5s", 5),
        ("timeout", "None", math.inf),
        ("join_timeout", "1m 30S", 90),
        ("join_timeout", "1.5 hours", 5400),
        ("heartbeat_timeout", "500ms", 0.5),
        ("heartbeat_timeout", "none", 5),
        ("min_size", "None", 1),
        ("cuda_graphs", "On", True),
        ("secret", "None", b"None"),
        ("heartbeat_timeout", ".25\n", 0.25),
        ("min_size", " 3 ", 3),
        ("secret", " Exact ", b" Exact "),
        ("transport", "  ", "auto"),
        ("heartbeat_timeout", "", 5),
        ("secret", " ", b""),
    ],
)
def test_variables(monkeypatch, name, text, value):
    monkeypatch.setenv(f"MULTIWORLD_{name.upper()}", text)
    assert getattr(Settings.of(vars(mw.Options())), name) == value


@pytest.mark.parametrize(
    ("name", "text", "valid"),
    [
        ("TRANSPORT", "rdma", f"one of {TRANSPORTS}, not 'rdma'"),
        ("ARBITER", "dice", f"one of {ARBITERS}, not 'dice'"),
        ("TIMEOUT", "5 parsecs", "a time such as 5, 500ms, 2m or inf, not '5 parsecs'"),
        ("TIMEOUT", "1m30", "a time such as"),
        ("TIMEOUT", "-5s", "a time such as"),
        ("TIMEOUT", "1,5s", "a time such as"),
        ("JOIN_TIMEOUT", "nan", "at least 0.001 seconds"),
        ("HEARTBEAT_TIMEOUT", "0", "at least 0.25 seconds"),
        ("MIN_SIZE", "2.5", "an integer, not '2.5'"),
        ("MIN_SIZE", "0", "1 to 65536, not 0"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, text, valid):
    monkeypatch.setenv(f"MULTIWORLD_{name}", text)
    with pytest.raises(ValueError, match=f"^MULTIWORLD_{name} must be {valid}"):
        mw.create_world("w", 0, 1, dist.HashStore())


def test_an_argument_beats_a_variable_even_where_it_equals_the_default(monkeypatch):
    monkeypatch.setenv("MULTIWORLD_HEARTBEAT_TIMEOUT", "9")
    given, left = pickle.loads(pickle.dumps([mw.Options(heartbeat_timeout=5.0), mw.Options()]))
    assert [Settings.of(vars(each)).heartbeat_timeout for each in (given, left)] == [5, 9]


def test_options_normalize_their_spelling_and_hide_the_secret():
    options = mw.Options(transport=" FAKE ", arbiter="Store", device=" CPU", secret="hunter2")
    assert (options.transport, options.arbiter, options.device) == ("fake", "store", "cpu")
    assert "hunter2" not in repr(options) + repr(Settings.of(vars(options)))


def test_devices():
    assert Settings.of(vars(mw.Options(device=" CPU "))).device == torch.device("cpu")
    for given in 256, " CUDA: 256 ":
        with pytest.raises(ValueError, match=r"^cuda:256 does not exist: torch sees \d+ GPUs"):
            mw.Options(device=given)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:x", -1, torch.device("meta"), True, 1.0])
def test_a_bad_device_error_lists_the_valid_forms(device):
    with pytest.raises((TypeError, ValueError), match='must be "cpu", "cuda", "cuda:N", an index'):
        mw.Options(device=device)


def test_stores(monkeypatch, tmp_path):
    monkeypatch.setenv("MASTER_ADDR", " ::1 ")
    monkeypatch.setenv("MASTER_PORT", " 81\n")
    assert parse_store(" TCP://localhost:80\n") == parse_store(" localhost:80") == ("localhost", 80)
    assert parse_store(" Env:// ") == parse_store("[::1]:81 ") == ("::1", 81)
    assert parse_store(f" FILE://{tmp_path}/Store\n").path == f"{tmp_path}/Store"
    assert (tmp_path / "Store").exists()
    assert parse_store("tcp://localhost:80/") == ("localhost", 80)
    assert parse_store("[::FFFF:127.0.0.1]:80") == ("127.0.0.1", 80)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parse_store("file://~/Store").path == f"{tmp_path}/Store"
    monkeypatch.setenv("MASTER_PORT", "http")
    with pytest.raises(ValueError, match="MASTER_ADDR:MASTER_PORT must be HOST:PORT"):
        parse_store("env://")


def test_the_variable_for_min_size_reaches_only_the_default_group(cluster, monkeypatch):
    monkeypatch.setenv("MULTIWORLD_MIN_SIZE", "2")
    address = f"tcp://127.0.0.1:{free_port()}"

    def main(rank):
        dist.init_process_group("multiworld", address, rank=rank, world_size=2)
        groups = [dist.new_group([0], pg_options=each) for each in (None, mw.Options(timeout=9))]
        everyone = dist.new_group(pg_options=mw.Options(min_size=2))
        assert run_ranks(lambda world: world.size, 1) == [1]
        dist.barrier()
        own = (None, *groups, everyone) if rank == 0 else ()
        return [mw.world_of(each)._settings.min_size for each in own]

    assert cluster.run_ranks(main, 2)[0] == [2, 1, 1, 2]


def test_a_misspelt_keyword_error_lists_the_valid_ones():
    message = "'heartbeat' is no setting; the valid ones are device, transport, .*, secret"
    with pytest.raises(TypeError, match=message):
        mw.join_world("w", dist.HashStore(), heartbeat=1)
    with pytest.raises(TypeError, match=message):
        asyncio.run(mw.create_world_async("w", 0, 1, dist.HashStore(), heartbeat=1))


def test_interfaces(cluster):
    def main():
        os.environ["MULTIWORLD_SOCKET_IFNAME"] = " LO\n"
        mw.create_world("w", 0, 1, dist.HashStore()).destroy()
        os.environ["MULTIWORLD_SOCKET_IFNAME"] = "nonesuch"
        with pytest.raises(ValueError, match=r"'nonesuch'.* valid ones are .*lo \(127\.0\.0\.1\)"):
            mw.create_world("w", 0, 1, dist.HashStore())

    cluster.start(main).result()


def test_other_string_arguments(cluster):
    def main():
        assert mw.extension_options(" SetupTools") == mw.extension_options("setuptools")
        with pytest.raises(ValueError, match="one of 'load', 'setuptools', not 'cmake'"):
            mw.extension_options("cmake")

        world = mw.create_world("w", 0, 4, None, transport=" Fake ")
        assert world.mesh(" CPU ") == world.mesh("cpu")
        with pytest.raises(ValueError, match="one of 'cpu', 'cuda', not 'tpu'"):
            world.mesh("tpu")

        join = WorldManager().initialize_world
        asyncio.run(join("m", 0, 1, " GLOO ", " 127.0.0.1 ", free_port()))
        with pytest.raises(ValueError, match="one of 'gloo', 'nccl', 'multiworld', not 'mpi'"):
            asyncio.run(join("n", 0, 1, "mpi"))

    cluster.start(main).result()


def test_flags(capsys):
    flags = ["--dtype", " BFloat16", "--device", "CPU ", "--transport", " TCP", "--ranks", " 3"]
    flags += ["--rivals", "Gloo, MPI", "--operations", " All_Reduce ", "--sizes", "4 , 1 kib"]
    parsed = vars(make_parser().parse_args(["bench", *flags]))
    values = ["bfloat16", "cpu", "tcp", 3, ["gloo", "mpi"], ["all_reduce"], [4, 1024]]
    assert [parsed[flag[2:]] for flag in flags[::2]] == values

    for words, valid in [
        (["bench", "--transport", "rdma"], "tcp"),
        (["bench", "--dtype", "int4"], "bfloat16"),
        (["bench", "--seconds", "soon"], "number of seconds"),
        (["heal"], "doctor"),
    ]:
        with pytest.raises(SystemExit):
            make_parser().parse_args(words)
        assert valid in capsys.readouterr().err.splitlines()[-1]


def test_the_doctor_shows_the_settings_and_finds_a_misspelt_one(cluster):
    def examine(**variables):
        os.environ.update(variables)
        doctor._self_tests = list
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return doctor.main(), output.getvalue()

    given = {"MULTIWORLD_SECRET": "hunter2", "MULTIWORLD_TIMOUT": "5", "MULTIWORLD_MIN_SIZE": "2"}
    status, output = cluster.start(lambda: examine(**given)).result()
    assert (status, "hunter2" in output) == (0, False)
    assert "MULTIWORLD_MIN_SIZE=2, MULTIWORLD_SECRET=(hidden)" in output
    assert "'MULTIWORLD_TIMOUT' has no effect; the valid ones are MULTIWORLD_TRANSPORT" in output

    status, output = cluster.start(lambda: examine(MULTIWORLD_ARBITER="dice")).result()
    assert status == 1
    assert f"FAILED: MULTIWORLD_ARBITER must be one of {ARBITERS}" in output


def test_a_subclass_of_options_may_add_fields():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Tagged(mw.Options):
        tag: str = ""

    assert Tagged(tag="mine", transport=" TCP ").transport == "tcp"
