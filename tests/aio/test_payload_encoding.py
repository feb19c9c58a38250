"""The encoding of a channel's payloads, and its limits."""

import collections
import fractions
import random
import struct

import pytest
import torch

from multiworld._codec import payload

from aio.payloads import nested, random_payload, same


def test_a_small_tensor_without_memory_is_refused():
    zeros = torch._efficientzerotensor(4)
    for tensor in zeros, zeros[1:]:
        with pytest.raises((ValueError, RuntimeError), match=r"memory|storage"):
            payload.Snapshot(tensor).pack()


def decoded(value):
    metadata, tensors = payload.encode(value, 2**20)
    unused = iter(tensors)
    return payload.decode(memoryview(metadata), 2**20, lambda spec: next(unused))[0]


def test_snapshots_go_anywhere_in_a_payload_and_count_towards_its_limits():
    rng = random.Random(0)
    for _ in range(200):
        first, second, third = (random_payload(rng) for _ in range(3))
        inner = payload.Snapshot([second, payload.Snapshot(third)])
        got = decoded({"a": first, "b": inner, "c": [inner]})
        assert same(got, {"a": first, "b": [second, third], "c": [[second, third]]})

    deep, wide = payload.Snapshot([payload.Snapshot(nested(62))]), payload.Snapshot([0] * 2**19)
    assert decoded([deep]) == nested(64)
    for value, text in [([[deep]], "levels of nesting"), ([wide, wide], "too many values")]:
        with pytest.raises(ValueError, match=text):
            payload.encode(value, 2**30)


def test_integers_keep_their_bytes_at_the_edges_of_64_bits():
    for number, code in [(2**63 - 1, b"i"), (2**63, b"I"), (1 - 2**63, b"i"), (-(2**63), b"I")]:
        assert payload.encode(number, 99)[0][4:5] == code
        assert decoded(number) == number


def test_a_container_that_changes_while_it_is_encoded_arrives_as_it_was():
    class Meddler(fractions.Fraction):
        def __float__(self):
            items.clear()
            entries.clear()
            return 0.5

    items = [Meddler(), "a" * 100]
    entries = {1: items, 2: "b" * 100}
    assert decoded(entries) == {1: [0.5, "a" * 100], 2: "b" * 100}


def test_an_ordered_dict_arrives_in_its_own_order():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    assert list(decoded(ordered)) == ["b", "a"]


def test_limits_are_checked_before_anything_is_allocated():
    huge, _ = payload.encode([torch.ones(1), torch.ones(1).expand(2**40)], 2**63)
    with pytest.raises(ValueError, match="too many bytes"):
        payload.decode(memoryview(huge), 2**33, pytest.fail)

    no_tensors, one_item = struct.pack("<I", 0), b"[" + struct.pack("<I", 1)
    for metadata, reason in [
        (struct.pack("<I", 2**32 - 1), "too many tensors"),
        (no_tensors + b"[" + struct.pack("<I", 2**32 - 1), "too many values"),
        (no_tensors + one_item * 10000, "levels of nesting"),
        (no_tensors + b"b" + struct.pack("<I", 2**32 - 1), "ends too soon"),
        (no_tensors + b"t" + struct.pack("<I", 0), "not in its table"),
        (no_tensors + b"{" + struct.pack("<I", 1) + b"0", "a key has no value"),
        (no_tensors + b"{" + struct.pack("<IcI", 2, b"[", 0) + b"0", "cannot be hashed"),
        (no_tensors + b"00", "trailing bytes"),
        (struct.pack("<I?BB5s2Q", 1, False, 2, 5, b"uint8", 2**32, 2**32), "too many bytes"),
        (struct.pack("<I?BB5sQ", 1, False, 1, 5, b"uint8", 2**64 - 1), "too many bytes"),
    ]:
        with pytest.raises(ValueError, match=reason):
            payload.decode(memoryview(metadata), 2**33, pytest.fail)


def test_corrupt_metadata_raises_only_value_error():
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        corrupt = bytearray(payload.encode(random_payload(rng), 2**20)[0])
        corrupt[rng.randrange(min(len(corrupt), 64))] = rng.choice(b"\0\1\xff{[(ts")
        try:
            payload.decode(memoryview(corrupt), 2**20, lambda spec: torch.empty(0))
        except ValueError:
            refused += 1
    assert refused > 1000
