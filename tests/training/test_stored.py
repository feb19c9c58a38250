"""Loads files that were written on torch 2.13, format 1 by release 0.3.0. Never regenerate them."""

import json
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import multiworld as mw
from multiworld.training import Replicas

from clients.settings import forked
from training.runs import solo_world
from training.streams import Sharded, loader_class

STORED = Path(__file__).parent / "stored"


@forked
def test_format_1_still_loads():
    replicas = Replicas(mw.create_world("stored", 1, 3, None, transport="fake"))
    mesh = replicas.mesh("cpu", (3, 1), ("replicate", "shard"))
    stored = torch.load(STORED / "training-format-1.pt")
    assert stored["meshes"] == [mesh, mesh["replicate"], mesh["dp"]]
    assert mesh["dp"].size() == 3
    assert stored["weight"].device_mesh == mesh
    assert stored["weight"].placements == (Replicate(), Shard(0))
    assert stored["weight"].to_local().tolist() == [2.0, 4.0]
    replicas.load_state_dict(stored["replicas"])
    assert replicas.step == 7

    restore, (version, *record) = mesh.__reduce_ex__(2)
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        restore(version + 1, *record)


@forked
def test_a_position_in_a_stream_still_loads(caplog):
    replicas, dataset = Replicas(solo_world()), Sharded([50, 60])
    replicas.load_state_dict(json.loads((STORED / "stream-format-2.json").read_text()))
    batches = replicas.batches(loader_class(True)(dataset, batch_size=32), 1)
    assert [sorted(each.tolist()) for each, _ in batches if replicas.commit()] == [
        sorted(each) for each in dataset.batches(32)[2:]
    ]
    assert not caplog.records  # The loader's state was exact.
