"""What the members of a pipeline remove from the store for those that have died."""

import json
import signal
import time

from harness import client_of, until

KEY = "multiworld/serving/p"


def test_a_worker_that_dies_while_it_cannot_reach_its_peer_leaves_no_report(stored):
    stored.stages = 2
    worker = stored.add(0)

    def register_a_dead_peer():
        """Also writes the report that the worker would, if the peer had died as their root."""
        store = client_of(stored.store)
        # A `get` that waits for the key returns nothing once the worker's `compare_set` wakes it.
        until(lambda: store.check([KEY]))
        record = json.loads(store.get(KEY))
        ((own, *_),) = record["members"]
        record["members"].append(["p2dead", 1, 2, time.time()])
        store.set(KEY, json.dumps(record))
        store.set(report := f"multiworld/unreachable/serving/p/{own}-p2dead", "a report")
        return report

    report = stored.cluster.start(register_a_dead_peer).result()

    async def main(client):
        await stored.until(lambda: client._pool._replicas)
        stored.signal(worker, signal.SIGKILL)
        store = client_of(stored.store)
        await stored.until(lambda: not store.check([report]))

    stored.run(main)
