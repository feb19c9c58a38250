"""A short chaos run through `multiworld run`, and the checks that it relies on."""

import json

import pytest

from chaos.launched import driver
from chaos.launched.history import History
from chaos.launched.train import fault_free_weights
from harness import free_address


@pytest.mark.slow
def test_a_launched_run_survives_every_kind_of_fault(cluster, tmp_path):
    bursts = [
        ["kill", "hang"],
        ["freeze", "hang with the GIL"],
        ["preempt", "preempt a launcher"],
        ["kill all"],
        ["preempt all"],
        ["kill a launcher"],
    ]
    outcome = cluster.start(driver.run, tmp_path, free_address(), 0, bursts).result(None)
    # A stalled machine may cause false alarms, and the run must survive those too.
    assert not outcome.findings, f"the launchers' output is in {tmp_path}"
    assert {outcome.counts[kind] for kind in driver.FAULTS} == {1}
    assert outcome.counts["weights checked"] > outcome.counts["steps"] > 0


def test_a_seed_fixes_the_faults():
    bursts = driver.random_bursts(3, 250)
    assert bursts == driver.random_bursts(3, 250) != driver.random_bursts(4, 250)
    faults = [kind for burst in bursts for kind in burst]
    assert (len(faults), set(faults)) == (250, set(driver.FAULTS))


@pytest.mark.parametrize(
    ("step", "weights_of", "expected"),
    [
        (21, 21, []),
        (21, 20, ["wrong weights"]),
        (21, 22, ["wrong weights"]),
        (11, 11, ["lost steps"]),
    ],
)
def test_a_newcomer_with_a_wrong_state_is_found(tmp_path, step, weights_of, expected):
    weights, findings = fault_free_weights(22), []
    events = [
        {"replica": "old", "kind": "committed", "step": 20, "weights": weights[20]},
        {"replica": "new", "kind": "joined"},
        {"replica": "new", "kind": "committed", "step": step, "weights": weights[weights_of]},
    ]
    path = tmp_path / "events"
    path.write_text("".join(json.dumps({**each, "shard": 0, "size": 3}) + "\n" for each in events))
    history = History(path, findings)
    history.update()
    assert history.check_weights() == 2
    assert [each.partition(":")[0] for each in findings] == expected
