"""The command tests/virtual_gpu/run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).with_name("run")

# A child that is spawned records an event on the wrong device, and is then killed.
SPAWN = """
import ctypes, multiprocessing, os

def misuse():
    cuda, event = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p()
    cuda.cudaEventCreate(ctypes.byref(event))
    cuda.cudaSetDevice(1)
    cuda.cudaEventRecord(event, None)
    {ending}
    os.kill(os.getpid(), 9)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=misuse)
    child.start()
    child.join()
"""


def run(*arguments, **variables):
    outer = ("VIRTUAL_GPU", "LD_PRELOAD", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    command = [sys.executable, RUN, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment | variables)


@pytest.mark.usefixtures("gpu")
def test_torch_sees_the_gpus_and_the_status_is_the_commands():
    script = "import torch; exit(int(torch.ones(torch.cuda.device_count(), device=2).sum()))"
    done = run("--gpus", "3", sys.executable, "-c", script)
    assert done.returncode == 3, done.stderr


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("taken", [False, True])
def test_misuse_in_any_process_fails_the_run_unless_it_is_taken(tmp_path, taken):
    ending = "import virtual_gpu; virtual_gpu.take_complaints()" if taken else ""
    (script := tmp_path / "script.py").write_text(SPAWN.format(ending=ending))
    done = run(sys.executable, script)
    assert "wrong device: an event of cuda:0" in done.stderr
    assert done.returncode == (0 if taken else 1)


@pytest.mark.usefixtures("gpu")
def test_knobs_come_from_the_environment_and_unknown_ones_are_refused():
    script = "import virtual_gpu; print(virtual_gpu.get('version')); virtual_gpu.get('verison')"
    done = run(sys.executable, "-c", script, VIRTUAL_GPU_KNOBS="version=23007,lag=1")
    assert done.stdout == "23007\n"
    assert 'has "lag=1", which is not KNOB=NUMBER' in done.stderr
    assert "no knob or counter named 'verison'" in done.stderr


def test_a_torch_for_cpus_is_refused(tmp_path):
    (torch := tmp_path / "torch").mkdir()
    (torch / "__init__.py").touch()
    (torch / "version.py").write_text("__version__ = '2.13.0+cpu'\ncuda = None\n")
    done = run("true", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert "is built for CPUs only" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "error"), [((), "name a command"), (("--gpus", "0", "true"), "from 1 to 16")]
)
def test_bad_arguments(arguments, error):
    assert error in run(*arguments).stderr
