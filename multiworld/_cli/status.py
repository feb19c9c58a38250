"""`multiworld status`: lists the worlds in a store, as their members last recorded them."""

import json
from typing import Any

import torch.distributed as dist

from multiworld._cli.live import main as live
from multiworld._cli.tables import cell, table
from multiworld._core.store import connect_store, path_of
from multiworld._extension import C

_UNREADABLE: dict[str, Any] = {
    "state": "unreadable",
    "epoch": None,
    "arbiter": None,
    "waiting": 0,
    "members": (),
    "max_size": None,
    "spares": (),
}


def show(address: str, as_json: bool, is_live: bool = False) -> None:
    if (path := path_of(address)) and not path.is_file():  # Connecting would create the file.
        raise ValueError(f"there is no store at {address!r}")
    store = connect_store(address)
    if is_live:
        live.show(lambda: _worlds_in(store, with_processes=True), as_json)
    else:
        worlds = _worlds_in(store)
        print(json.dumps(worlds, indent=2) if as_json else _table(worlds))


def _worlds_in(store: dist.Store, with_processes: bool = False) -> list[dict[str, Any]]:
    worlds = []
    for key, value in sorted(C.read_records(store)):
        # Groups that torch creates use a PrefixStore, so their keys have a prefix.
        prefix, _, name = _text(key).partition(C.RECORD_PREFIX)
        record = C.describe_record(value) or dict(_UNREADABLE)
        record["members"] = [
            {"rank": rank, **_member(member, with_processes)}
            for rank, member in enumerate(record["members"])
        ]
        record["spares"] = [_member(member, with_processes) for member, _order in record["spares"]]
        worlds.append({"name": name, "prefix": prefix, **record})
    return worlds


def _member(info: tuple[int, bytes, str, str, int], with_process: bool) -> dict[str, Any]:
    member, address, label, host, pid = info  # A record of release 0.3.0 lacks the last three.
    fields = {"id": f"{member:016x}", "address": _text(address), "label": label or None}
    return fields | ({"host": host or None, "pid": pid or None} if with_process else {})


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _table(worlds: list[dict[str, Any]]) -> str:
    if not worlds:
        return "No worlds."
    keys = ["name", "state", "epoch", "arbiter", "waiting"]
    if any(world["max_size"] for world in worlds):
        keys.append("max_size")
    rows = [["WORLD", *map(str.upper, keys[1:]), "RANK", "MEMBER", "ADDRESS", "LABEL"]]
    for world in worlds:
        columns = [cell(world[key]) for key in keys]
        members = [*world["members"], *({"rank": "spare", **each} for each in world["spares"])]
        for member in members or [dict.fromkeys(("rank", "id", "address", "label"))]:
            rows.append([*columns, *map(cell, member.values())])
            columns = [""] * len(columns)
    return table(rows)
