"""Loads files that release 0.3.0 wrote on torch 2.13. Never regenerate them."""

from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import multiworld as mw
from multiworld.training import Replicas

from clients.settings import forked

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
