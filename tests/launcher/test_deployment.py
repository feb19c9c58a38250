"""The launchers of examples/deployment, with the flags and variables that those files give them."""

import os
import subprocess

import pytest
import yaml

from harness import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples/deployment"

JOINS = """
import multiworld as mw
with mw.join_world("w", heartbeat_timeout=60) as world:
    print(world.size)
sys.exit()
"""


def assert_one_world_of_four(launch, cluster, hosts, flags, variables):
    """The last --store counts, so the launchers use one on loopback."""
    flags = *flags, f"--store={cluster.start_store()}"
    launchers = [
        launch(*flags, name=f"h{host}", first=JOINS, forks=True, **variables)
        for host in range(hosts)
    ]
    assert [each.status() for each in launchers] == [0] * hosts
    assert [line[-2:] for each in launchers for line in each.stdout.splitlines()] == [" 4"] * 4


def test_the_kubernetes_job(launch, cluster):
    documents = yaml.safe_load_all((EXAMPLES / "kubernetes_run.yaml").read_text())
    objects = {each["kind"]: each for each in documents}
    store, job = (objects[kind]["spec"]["template"] for kind in ("Deployment", "Job"))
    service, policy = objects["Service"], objects["NetworkPolicy"]["spec"]
    (server,), (container,) = (each["spec"]["containers"] for each in (store, job))
    assert service["spec"]["selector"] == store["metadata"]["labels"] != job["metadata"]["labels"]
    for each in store, job:
        assert policy["podSelector"]["matchLabels"].items() <= each["metadata"]["labels"].items()

    variables = {each["name"]: each.get("value", "text") for each in container["env"]}
    of_store, of_members = policy["ingress"][0]["ports"]
    assert server["command"] == ["multiworld", "store", "--listen", f"0.0.0.0:{of_store['port']}"]
    assert variables.pop("MULTIWORLD_PORTS") == "{port}-{endPort}".format(**of_members)
    command, flags = container["command"][:2], container["command"][2:]
    assert command == ["multiworld", "run"]
    assert f"--store={service['metadata']['name']}:{of_store['port']}" in flags
    assert "--run-id=$(JOB_UID)" in flags
    assert "JOB_UID" in variables
    assert (ROOT / container["args"][0]).exists()
    assert_one_world_of_four(
        launch, cluster, objects["Job"]["spec"]["parallelism"], flags, variables
    )


def test_the_slurm_script(launch, cluster, tmp_path):
    """Stand-ins record its commands. tests/clients/test_slurm.py runs it on a real Slurm."""
    stand_ins = {
        "scontrol": "echo node0; echo node1",
        "multiworld": 'echo "$@" > draft; mv draft store; exec sleep 600',
        "srun": 'until [ -e store ]; do sleep 0.01; done; echo "$MULTIWORLD_SECRET" "$@"',
    }
    for name, source in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{source}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[0-1]", "SLURM_JOB_NUM_NODES": "2"}
    environment = os.environ | job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", EXAMPLES / "slurm_run.sbatch", "train.py"]
    # It returns only once the store, which holds the pipe too, has been ended.
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=60)

    of_srun, _, of_run = output.partition(" multiworld run ")
    *flags, script = of_run.split()
    assert (tmp_path / "store").read_text() == "store --listen node0:20007\n"
    assert (flags[:4], script) == (["--store", "node0:20007", "--run-id", "7"], "train.py")
    assert_one_world_of_four(launch, cluster, 2, flags, {"MULTIWORLD_SECRET": of_srun.split()[0]})
