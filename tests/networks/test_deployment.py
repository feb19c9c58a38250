"""The commands of docs/deployment.md and of its manifests, read from their files."""

import contextlib
import io
import logging
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import yaml

from multiworld._extension import C

from docs.manual import blocks
from harness import ROOT, Flags, results, until
from networks.setups import close_ports, needs_nft, set_rules, turn_on

pytestmark = [pytest.mark.slow, needs_nft]

FOLDER = ROOT / "examples/deployment"


def run_command(command, variables):
    """Runs `python SCRIPT` in this process, which has imported torch, and returns its last line."""
    assert command[0] == "python"
    os.chdir(ROOT)
    os.environ.update(variables)
    sys.argv = command[1:]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(command[1], run_name="__main__")
    return output.getvalue().splitlines()[-1]


def last_lines(size):
    return [f"step 10: rank {rank} counts {size} members" for rank in range(size)]


def test_two_machines_by_hand_behind_the_firewall(make_site):
    site = make_site(3)
    for host, ip in zip(site.hosts, ["10.0.0.1", "10.0.0.2", "10.0.1.1"], strict=True):
        host.configure(f"address add {ip}/23 dev eth0")
        subprocess.run(["nft", "-f", FOLDER / "firewall.nft"], preexec_fn=host.enter, check=True)
    (line,) = [code for code in blocks("deployment.md", "sh") if code.startswith("RANK=0")]
    words = shlex.split(line)
    variables = dict(word.split("=") for word in words[:-2]) | {"MULTIWORLD_PORTS": "30000-30007"}

    first = site.start(0, run_command, words[-2:], variables)
    site.start(1, until, lambda: C.store_answers("10.0.0.1", 29400)).result()
    assert not site.start(2, C.store_answers, "10.0.0.1", 29400).result()
    second = site.start(1, run_command, words[-2:], variables | {"RANK": "1"})
    assert results([first, second]) == last_lines(2)


def test_the_kubernetes_job_forms_although_its_names_come_late(make_site):
    documents = yaml.safe_load_all((FOLDER / "kubernetes.yaml").read_text())
    objects = {each["kind"]: each for each in documents}
    service, job, policy = (objects[kind] for kind in ("Service", "Job", "NetworkPolicy"))
    template, size = job["spec"]["template"], job["spec"]["parallelism"]
    (container,) = template["spec"]["containers"]
    labels, domain = template["metadata"]["labels"], template["spec"]["subdomain"]
    assert service["spec"]["selector"] == policy["spec"]["podSelector"]["matchLabels"] == labels
    assert (service["metadata"]["name"], service["spec"]["clusterIP"]) == (domain, "None")

    site, waiting = make_site(size), Flags(size)
    ports = ", ".join(str(each["port"]) for each in policy["spec"]["ingress"][0]["ports"])
    for host in site.hosts:
        host.add_names()
        close_ports(site, host.index, but=ports)

    def value_of(variable, index):
        if "value" in variable:
            return variable["value"]
        if "secretKeyRef" in variable["valueFrom"]:
            return "secret"
        assert "job-completion-index" in variable["valueFrom"]["fieldRef"]["fieldPath"]
        return str(index)

    def pod(index):
        handler = logging.Handler()
        handler.emit = lambda record: "is unknown" in record.getMessage() and waiting.set(index)
        logging.getLogger("multiworld").addHandler(handler)
        logging.getLogger("multiworld").setLevel(logging.INFO)
        variables = {each["name"]: value_of(each, index) for each in container["env"]}
        return run_command(container["command"], variables)

    pods = site.start_ranks(pod, range(size))
    waiting.wait()
    names = [f"{each.ip()} {job['metadata']['name']}-{each.index}.{domain}" for each in site.hosts]
    for host in site.hosts:
        host.add_names(*names)
    assert results(pods) == last_lines(size)


def test_the_compose_file_forms_a_world_through_published_ports(make_site):
    """Hosts 0 and 1 are machines. Hosts 2 and 3 are their containers, on segments 1 and 2."""
    service = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]["worker"]
    site = make_site(4, segments=3)
    members = []
    for rank in (0, 1):
        machine, container, bridge = site.hosts[rank], site.hosts[2 + rank], 1 + rank
        other_bridge = f"link set eth{2 - rank} down"
        machine.configure(other_bridge)
        container.add_names()
        container.configure(
            other_bridge, "link set eth0 down", f"route add default via {machine.ip(bridge)}"
        )
        turn_on(site, rank, "ipv4/ip_forward")
        published = "; ".join(
            f"ip daddr {machine.ip()} tcp dport {outer} dnat ip to {container.ip(bridge)}:{inner}"
            for outer, inner in (each.split(":") for each in service["ports"])
        )
        set_rules(site, rank, "prerouting", published, "nat")
        set_rules(site, rank, "postrouting", "masquerade", "nat")

        shell = {"RANK": str(rank), "WORLD_SIZE": "2", "MULTIWORLD_SECRET": "secret"}
        shell |= {"MASTER_ADDR": site.hosts[0].ip(), "HOST_IP": machine.ip()}
        variables = {
            name: shell[match[1]] if (match := re.fullmatch(r"\$\{(\w+):\?\}", value)) else value
            for name, value in service["environment"].items()
        }
        members.append(site.start(2 + rank, run_command, service["command"], variables))
    assert results(members) == last_lines(2)
