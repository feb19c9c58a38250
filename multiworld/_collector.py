"""The collector for `prometheus_client`, which is imported only when one is created."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from multiworld._core import registry
from multiworld._core.state import WorldState
from multiworld._extras import require_extra

if TYPE_CHECKING:
    from prometheus_client import Metric

# By name, without the prefix: the help text, and the labels besides `world`.
_COUNTERS = {
    "operations": ("Operations that this member has started",),
    "collectives": ("Collectives that this member has called",),
    "sent_bytes": ("Bytes of host memory sent",),
    "received_bytes": ("Bytes of host memory received",),
    "waited_seconds": ("Time spent waiting for the member with the label `peer`", "peer"),
    "training_steps": ("Steps that this process has committed",),
    "training_drops": ("Attempts at a step that were dropped",),
    "training_skips": ("Steps that were skipped",),
    "training_heals": ("Heals that this process has taken part in",),
    "training_lost_seconds": ("Time lost to dropped attempts, regroups and heals",),
}
_GAUGES = {
    "member_info": ("Always 1. `label` is this member's", "label"),
    "rank": ("This member's rank",),
    "size": ("The number of members",),
    "epoch": ("The number of regroups that have started an epoch",),
    "broken": ("1 if the current epoch is broken",),
    "waiting_newcomers": ("Newcomers that wait to be admitted",),
    "training_step": ("The step that the run has reached",),
    "training_slowest_info": ("Always 1. `peer` is the label of the slowest replica", "peer"),
}
_RENAMED = {"bytes_sent": "sent_bytes", "bytes_received": "received_bytes"}
_TRAINING = {key: f"training_{key}" for key in ("steps", "drops", "skips", "heals")}
_TRAINING["seconds_lost"] = "training_lost_seconds"


class Collector:
    """Gives the figures of all this process's worlds to the registry that it is registered with.

    A scrape needs the GIL, and does not communicate. Counters keep their values across regroups,
    and disappear when their world is destroyed. Every name begins with `multiworld_`, and has the
    label `world`:

    - `operations_total`, `collectives_total`, `sent_bytes_total` and `received_bytes_total` count
      as `World.stats` does.
    - `waited_seconds_total{peer}` is the `waited_for` of `World.stats`. It names each peer by its
      label, since ranks change. It keeps the last 256 former members.
    - `rank`, `size`, `epoch`, `waiting_newcomers`, `broken` and `member_info{label}` describe the
      world.
    - `training_step` is the step that the run has reached. `training_steps_total`,
      `training_drops_total`, `training_skips_total`, `training_heals_total`,
      `training_lost_seconds_total` and `training_slowest_info{peer}` follow `Replicas.stats`.

    Raises:
        ImportError: `prometheus_client` is not installed.
    """

    def __init__(self) -> None:
        require_extra("metrics", "prometheus_client", needed_by="a Collector")

    def collect(self) -> Iterator["Metric"]:
        """Yields the metrics. `prometheus_client` calls it for each scrape."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for kind, table in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for name, (text, *labels) in table.items():
                families[name] = kind(f"multiworld_{name}", text, labels=["world", *labels])
        for world in registry.worlds():
            for name, value, *labels in _figures(world):
                families[name].add_metric([world.core.name, *labels], value)
        yield from families.values()


def _figures(world: WorldState) -> Iterator[tuple[str, float] | tuple[str, float, str]]:
    with world.sync_lock:  # A regroup adds the old epoch to the totals under this lock.
        totals = world.earlier_epochs.plus(world.synced_epoch)
    for key, count in totals.counts.items():
        yield _RENAMED.get(key, key), count
    for label, seconds in totals.waited_for.items():
        yield "waited_seconds", seconds, label

    epoch = world.core.epoch
    yield "member_info", 1, epoch.label(epoch.rank)
    yield "rank", epoch.rank
    yield "size", epoch.size
    yield "epoch", epoch.number
    yield "broken", epoch.is_broken
    yield "waiting_newcomers", epoch.waiting
    if (step := epoch.step) is not None:
        yield "training_step", step

    stats = world.attachments.get("stats", dict)()
    for key, name in _TRAINING.items():
        if key in stats:
            yield name, stats[key]
    if slowest := stats.get("slowest"):
        yield "training_slowest_info", 1, slowest
