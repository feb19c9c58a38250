"""Fuzzes the parsers that are written in Python, all in one run since importing torch is slow.

    python tests/fuzz/parsers.py CORPUS -max_total_time=60

The first byte of an input chooses the parser. A parser may raise only ValueError. An
address is only parsed: it is never resolved or connected to.
"""

import contextlib
import json
import math
import sys
from pathlib import Path

import atheris
import torch

from multiworld._codec import manifest, payload
from multiworld._core import store
from multiworld._launcher import record as launchers
from multiworld.serving import _record as record
from multiworld.training._state import State

MAX_BYTES = 2**16


def read_payload(data):
    allocated = []

    def allocate(spec):
        allocated.append(torch.empty(spec.shape, dtype=spec.dtype))
        assert sum(tensor.nbytes for tensor in allocated) <= MAX_BYTES
        return allocated[-1]

    payload.decode(memoryview(data), MAX_BYTES, allocate)


def read_serving_record(data):
    entries = record.Pipeline.decode(data.decode())
    try:
        assert record.Pipeline.decode(record.Pipeline.encode(entries)) == entries
        for member, renewed in entries.items():
            name = record.Pipeline("pipeline").world_name((member, member))
            assert name.isprintable()
            assert len(name.encode()) <= 255
            assert math.isfinite(renewed)
    except ValueError as error:
        raise AssertionError("it accepted a record that it cannot use") from error


def read_launchers_record(data):
    for entries in launchers.decode_record(data).values():
        for entry in entries:
            launchers.decode_entry(entry, b"")
    # Without a secret, anyone can sign an event.
    event = launchers.decode_entry(launchers.encode_entry(launchers._parse(data), b""), b"")
    assert event is None or all(isinstance(each, str) for each in launchers._subject(event))


def read_address(data):
    host, port = store.parse_address(data.decode(errors="surrogateescape"))
    assert host.isprintable()
    assert host.split() == [host]
    assert 0 < port < 65536


WEIGHT = torch.ones(2)
STATE = State({"weight": WEIGHT, "more": []})
DONOR = State({"weight": torch.zeros(2), "more": [torch.ones(3), {(1, b"b"): {torch.int8}}]})


def read_manifest(data):
    STATE.prepare(data, None)
    assert STATE.entries == {"weight": WEIGHT, "more": []}
    assert WEIGHT.tolist() == [1, 1]


PAYLOADS = [
    {"a": [1, 2.5, None, True], (1j, b"b"): 2**70},
    (torch.ones(2, 3), torch.empty(0, 5, 7, dtype=torch.int8)),
]
ENTRIES = [("0123456789abcdef", 1.5), ("a" * 200, 1.5), ("\ud800\n", 1.5), ("a", math.nan)]
SEEDS = {
    read_payload: [payload.encode(each, MAX_BYTES)[0] for each in PAYLOADS],
    read_serving_record: [
        *(record.Pipeline.encode({record.Member(i, 0, 2): t}).encode() for i, t in ENTRIES),
        b"[" * 4000,
    ],
    read_address: [b"host:1", b"tcp://[::1]:29500"],
    read_manifest: [json.dumps(DONOR.pack()[0]).encode(), b"[]", b"[" * 4000],
    read_launchers_record: [
        b'{"format": 1, "runs": ["0 {}"], "members": []}',
        b'{"kind": "finished", "run": "r", "by": "a", "worlds": {"w": "1"}}',
    ],
}
PARSERS = list(SEEDS)


def run(data):
    if data:
        with contextlib.suppress(ValueError):
            PARSERS[data[0] % len(PARSERS)](data[1:])


if __name__ == "__main__":
    if not (corpus := Path(sys.argv[1])).is_file():
        corpus.mkdir(parents=True, exist_ok=True)
        for choice, seeds in enumerate(SEEDS.values()):
            for number, seed in enumerate(seeds):
                (corpus / f"seed-{choice}-{number}").write_bytes(bytes([choice]) + seed)
    members = vars(manifest.Builder).values()
    for function in [
        *filter(callable, members),
        record.Pipeline.decode,
        store.parse_address,
    ]:
        atheris.instrument_func(function)
    atheris.Setup(sys.argv, run)
    atheris.Fuzz()
