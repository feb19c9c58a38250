"""Format 1 of the record, of a layout and of a manifest. Change the code, never the samples."""

import json
import random
from pathlib import Path

import pytest
import torch

import multiworld as mw
from multiworld.weights._layout import Layout
from multiworld.weights._manifest import Manifest
from multiworld.weights._record import Member, Weights

from harness import until
from weights.support import WAIT

STORED = Path(__file__).with_name("stored")
KEY = "multiworld/weights/w"


def sample(name):
    return (STORED / f"{name}-format-1.json").read_bytes().strip()


def sample_state():
    tied = torch.arange(40_000, dtype=torch.float64).view(4, -1)
    return {"a": tied, "b": torch.ones(2, dtype=torch.bfloat16), "c": tied, "note": ("x", 1)}


def test_the_stored_record_opens_and_is_written_again_unchanged():
    entries = Weights.decode(sample("record").decode())
    assert entries == {
        Member("0123456789abcdef", "publisher"): 1798725600.5,
        Member("fedcba9876543210", "subscriber"): 1798725601.0,
    }
    assert Weights.encode(entries).encode() == sample("record")


def test_a_release_has_the_stored_layout_and_manifest(stream):
    def main(publisher, subscriber):
        publisher.publish(sample_state(), 7)
        subscriber.latest(timeout=WAIT)
        manifest = subscriber._fetcher.held.manifest
        return manifest.layout.text, manifest.text

    assert stream.run(main) == (sample("layout"), sample("manifest"))


def test_a_record_of_a_later_format_is_named_and_left_alone(stream):
    def main():
        (store := mw.connect_store(stream.store)).set(KEY, later := '{"format":2}')
        with stream.subscriber() as subscriber:
            until(lambda: subscriber._fetcher.last_error)
            with pytest.raises(TimeoutError, match="its record is in format 2, not in format 1"):
                subscriber.latest(timeout=0)
        assert store.get(KEY).decode() == later

    stream.cluster.start(main).result()


def damaged(value, rng):
    """The JSON value with one part replaced."""
    if not isinstance(value, list | dict) or not value or rng.random() < 0.1:
        return rng.choice([None, -1, 0, 2**70, 1.5, "torch.int8", "", [], [[]], {}, {"x": 1}])
    place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    (copy := value.copy())[place] = damaged(value[place], rng)
    return copy


def test_a_damaged_layout_or_manifest_raises_only_value_error():
    rng, layout, refused = random.Random(0), Layout(sample("layout")), 0
    for name, read in ("layout", Layout), ("manifest", lambda text: Manifest(text, layout)):
        for _ in range(2000):
            try:
                read(json.dumps(damaged(json.loads(sample(name)), rng)).encode())
            except ValueError:
                refused += 1
    assert refused > 2000
