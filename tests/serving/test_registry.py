"""What the members of a pipeline remove from the store for those that have died."""

import json
import signal
import time

import pytest

from harness import client_of, until

KEY = "multiworld/serving/p"


@pytest.mark.parametrize("is_listed", [True, False], ids=["listed peer", "evicted peer"])
def test_a_worker_that_dies_while_it_cannot_reach_its_peer_leaves_no_report(stored, is_listed):
    stored.stages = 2
    worker = stored.add(0)

    def report_a_dead_peer():
        """Writes the report that the worker would, if the peer had died as their root."""
        store = client_of(stored.store)
        # A `get` that waits for the key returns nothing once the worker's `compare_set` wakes it.
        until(lambda: store.check([KEY]))
        record = json.loads(store.get(KEY))
        ((own, *_),) = record["members"]
        if is_listed:
            record["members"].append(["p2dead", 1, 2, time.time()])
            store.set(KEY, json.dumps(record))
        store.set(report := f"multiworld/unreachable/serving/p/{own}-p2dead", "a report")
        return report

    report = stored.cluster.start(report_a_dead_peer).result()

    async def main(client):
        await stored.until(lambda: client._pool._replicas)
        stored.signal(worker, signal.SIGKILL)
        store = client_of(stored.store)
        await stored.until(lambda: not store.check([report]))

    stored.run(main)
