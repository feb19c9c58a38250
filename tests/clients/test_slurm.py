"""The examples for Slurm, on two nodes of a real Slurm that the test starts.

Slurm runs in namespaces of its own, with only loopback, and ends with the first process in them.
Its packages may be installed or only unpacked: the test finds the rest from `slurmctld` on the
path, beside which `slurmd` and `slurmstepd` must be.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import PROGRAM_TIMEOUT, ROOT

SLURMCTLD = shutil.which("slurmctld")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SLURMCTLD or os.geteuid() != 0, reason="needs Slurm and root"),
]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
PluginDir={plugins}
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SlurmdParameters=config_overrides
KillOnBadExit=1
WaitTime=1
NodeName=node0 NodeAddr=127.0.0.1 Port=17000 CPUs=2
NodeName=node1 NodeAddr=127.0.0.1 Port=17001 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""

START = r"""
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Without a second address, Slurm's lookups find no IPv4.
hostname localhost
mount --bind "$1/hosts" /etc/hosts
slurmctld -D &
for node in node0 node1; do slurmd -D -N $node -d "$(command -v slurmstepd)" & done
until [ "$(sinfo -h -t idle -o %D)" = 2 ]; do sleep 0.5; done
"""

# It kills the task of rank 3 once the job runs. Only this namespace's processes are in /proc.
KILLS_A_TASK = r"""
sbatch --output="$1/output" examples/deployment/slurm.sbatch --steps 50
until grep -qs "rank 3 counts 4" "$1/output"; do sleep 0.1; done
for process in /proc/[0-9]*; do
  if grep -qsxz SLURM_PROCID=3 $process/environ; then kill -KILL ${process#/proc/}; fi
done
"""

# One launcher is killed before the other finishes the run.
KILLS_A_LAUNCHER = r"""
cat > "$1/script.py" <<END
import os, time
if os.environ["SLURM_NODEID"] == "1":
    os.kill(os.getppid(), 9)
while "Killed" not in open("$1/output").read():
    time.sleep(0.1)
time.sleep(3)  # Longer than Slurm's WaitTime.
END
sbatch --output="$1/output" examples/deployment/slurm_run.sbatch "$1/script.py"
"""

WAIT = 'while [ -n "$(squeue -h)" ]; do sleep 0.5; done'


def output_of(script, tmp_path):
    prefix = Path(SLURMCTLD).resolve().parent.parent
    plugins = next(prefix.glob("lib*/**/slurm*/auth_none.so")).parent
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(plugins=plugins, folder=tmp_path))
    (tmp_path / "hosts").write_text("127.0.0.1 localhost node0 node1\n")
    environment = os.environ | {
        "SLURM_CONF": str(tmp_path / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}:{prefix}/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
    }
    isolated = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
    command = [*isolated, "bash", "-ec", START + script + WAIT, "bash", tmp_path]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=PROGRAM_TIMEOUT)
    return (tmp_path / "output").read_text()


def test_a_launcher_outlives_that_of_another_node(tmp_path):
    output = output_of(KILLS_A_LAUNCHER, tmp_path)
    assert re.search(r"(?s)node1: task 1: Killed.*the run has finished", output)


def test_the_other_tasks_outlive_one_where_slurm_would_end_them_by_default(tmp_path):
    output = output_of(KILLS_A_TASK, tmp_path)
    assert output.count("broke in epoch 0: rank 3 exited") == 3
    assert sorted(re.findall(r"step 50: rank (\d) counts 3 members", output)) == list("012")
