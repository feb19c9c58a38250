"""Checks this code against samples written by release 0.3.0. Never regenerate the samples."""

import dataclasses
import json
import pickle
import shutil
import time

import pytest
import torch.distributed as dist

import multiworld as mw
from multiworld import serving

from formats import samples
from formats.samples import SERVING_KEY, STORED
from harness import client_of, until


def stored_json(name):
    return json.loads((STORED / name).read_text())


def assert_keeps_shape(now, stored):
    """Dicts may gain keys, but every stored value must keep its position and type."""
    assert type(now) is type(stored), (now, stored)
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_keeps_shape(now[key], value)
    elif isinstance(stored, list):
        for pair in zip(now, stored, strict=True):
            assert_keeps_shape(*pair)


def test_sub_worlds_and_groups_keep_their_names(cluster):
    assert samples.names(cluster) == (STORED / "names.txt").read_text().splitlines()


def test_options_and_exceptions_are_unpickled():
    stored = pickle.loads((STORED / "objects.pickle").read_bytes())
    for old, new in zip(stored, samples.objects(), strict=True):
        assert type(old) is type(new)
        if isinstance(new, mw.Options):
            assert dataclasses.replace(old) == new
        else:
            assert (old.args, vars(old)) == (new.args, vars(new))


def test_the_environment_overrides_the_defaults_in_unpickled_options(monkeypatch):
    defaults, given = pickle.loads((STORED / "objects.pickle").read_bytes())[:2]
    for name in "TRANSPORT", "JOIN_TIMEOUT", "MIN_SIZE":
        with monkeypatch.context() as patch:
            patch.setenv(f"MULTIWORLD_{name}", "nonsense")
            dataclasses.replace(given)
            with pytest.raises(ValueError, match=f"MULTIWORLD_{name}"):
                dataclasses.replace(defaults)


def test_a_worker_lists_itself_as_before(cluster):
    now, stored = json.loads(samples.serving_record(cluster)), stored_json("serving.json")
    assert_keeps_shape(now, stored)
    assert now["format"] == 1
    assert now["members"][0][1:3] == stored["members"][0][1:3]


def test_a_worker_reads_the_serving_record(cluster):
    """The new worker must join the world that connects it to the worker in the stored record."""
    record = stored_json("serving.json")
    (listed,) = record["members"]
    listed[3] = time.time()  # Otherwise the entry would have expired.
    store = client_of(address := cluster.start_store())
    store.set(SERVING_KEY, json.dumps(record))
    cluster.start(lambda: serving.serve("p", abs, address, stage=0, stages=2))

    def members():
        return json.loads(store.compare_set(SERVING_KEY, "-", "-"))["members"]

    until(lambda: len(members()) == 2)
    (newcomer,) = [each[0] for each in members() if each[0] != listed[0]]
    name = f"serving/p/{newcomer}-{listed[0]}"
    assert cluster.start(lambda: mw.create_world(name, 0, 2, address).size).result() == 2


def test_the_benchmark_keeps_its_json(cluster):
    now = json.loads(samples.benchmark(cluster))
    assert_keeps_shape(now, stored_json("benchmark.json"))
    assert now["format"] == 1


def test_status_keeps_its_json(cluster):
    assert_keeps_shape(json.loads(samples.status(cluster)), stored_json("status.json"))


def test_a_file_store_still_opens(cluster, tmp_path):
    address = f"file://{shutil.copy(STORED / 'store.bin', tmp_path)}"

    def member():
        (world,) = json.loads(samples.run_command("status", address, "--json"))
        assert (world["name"], world["state"], len(world["members"])) == ("w", "formed", 1)
        assert world["members"][0].get("label") is None
        assert mw.connect_store(address).get("kept") == b"value"
        with mw.create_world("w", 0, 1, address) as successor:
            dist.barrier(group=successor.group)

    cluster.start(member).result()
