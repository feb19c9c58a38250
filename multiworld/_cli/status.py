"""`multiworld status`: the worlds in a store, as their members last recorded them."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from multiworld._extension import C
from multiworld._store import parse_store

_NOTHING = "multiworld: no value"
_UNREADABLE: dict[str, Any] = {
    "state": "unreadable",
    "epoch": None,
    "arbiter": None,
    "waiting": 0,
    "members": (),
}


def show(address: str, as_json: bool) -> None:
    worlds = _worlds_in(_open(address))
    print(json.dumps(worlds, indent=2) if as_json else _table(worlds))


def _open(address: str) -> dist.Store:
    if address.startswith("file://") and not Path(address.removeprefix("file://")).is_file():
        raise ValueError(f"there is no store at {address}")
    store = parse_store(address)
    if isinstance(store, dist.Store):
        return store
    # Torch's client would try for minutes.
    if not C.store_answers(*store):
        raise ValueError(f"no store answers at {address}")
    return dist.TCPStore(*store, timeout=timedelta(seconds=10))


def _worlds_in(store: dist.Store) -> list[dict[str, Any]]:
    worlds = []
    for key in sorted(store.list_keys()):
        # The groups that torch makes keep their records below a prefix.
        prefix, found, name = key.partition(C.RECORD_PREFIX)
        # Unlike get, this does not wait for a key that has just gone.
        if not found or (value := store.compare_set(key, _NOTHING, _NOTHING)) == _NOTHING.encode():
            continue
        record = C.describe_record(value) or dict(_UNREADABLE)
        record["members"] = [
            {"rank": rank, "id": f"{member:016x}", "address": address}
            for rank, (member, address) in enumerate(record["members"])
        ]
        worlds.append({"name": name, "prefix": prefix, **record})
    return worlds


def _table(worlds: list[dict[str, Any]]) -> str:
    if not worlds:
        return "No worlds."
    rows = [["WORLD", "STATE", "EPOCH", "ARBITER", "WAITING", "RANK", "MEMBER", "ADDRESS"]]
    for world in worlds:
        name = world["name"] if world["name"].isprintable() else repr(world["name"])
        facts = [name, *(world[key] for key in ("state", "epoch", "arbiter", "waiting"))]
        for member in world["members"] or [dict.fromkeys(("rank", "id", "address"))]:
            rows.append(["-" if cell is None else str(cell) for cell in (*facts, *member.values())])
            facts = [""] * len(facts)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
