"""Payloads with dtypes and shapes that torch barely supports."""

import asyncio
import struct

import pytest
import torch

import multiworld as mw
from multiworld._codec import payload

NAMES = ["int1", "int7", "uint4", "bits8", "bits16", "float4_e2m1fn_x2", "float8_e8m0fnu"]


def test_a_strided_tensor_of_a_dtype_that_torch_cannot_copy_arrives(cluster):
    dtypes = [getattr(torch, name) for name in NAMES]
    raw = {1: torch.arange(12, dtype=torch.uint8), 2: torch.arange(12, dtype=torch.int16)}

    def main(world):
        channel = mw.Channel(world, 1 - world.rank)
        if world.rank == 0:
            return asyncio.run(channel.send([raw[d.itemsize].view(d)[::3] for d in dtypes]))
        got = asyncio.run(channel.recv())
        return [(each.dtype, each.view(raw[each.itemsize].dtype).tolist()) for each in got]

    assert cluster.run_world(main, 2)[1] == [(dtype, [0, 3, 6, 9]) for dtype in dtypes]


@pytest.mark.parametrize("shape", [(0, 2**64 - 1, 1), (0, 2**62, 2**62), (2**62, 2**62, 0)])
def test_an_empty_tensor_of_an_impossible_shape_is_refused(shape):
    metadata = struct.pack("<I?BB5s3Q1sI", 1, False, 3, 5, b"uint8", *shape, b"t", 0)
    with pytest.raises(ValueError, match="impossible shape"):
        payload.decode(memoryview(metadata), 2**20, pytest.fail)
