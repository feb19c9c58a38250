"""The example, with real launchers."""

import re
import sys

import pytest

from harness import NO_JOIN_TIMEOUT, ROOT, run_program


@pytest.mark.slow
def test_a_transformer_learns_through_the_loss_of_a_replica(tmp_path):
    script, plot = ROOT / "examples" / "train_with_failures.py", tmp_path / "loss.png"
    options = ["--replicas=2", "--epochs=20", f"--text={ROOT / 'LICENSE'}", f"--plot={plot}"]
    done = run_program(sys.executable, script, *options, env=NO_JOIN_TIMEOUT)
    assert done.returncode == 0, done.stderr[-4000:]
    assert re.search(r"^(\d+) of \1 steps committed; failures: [1-3]", done.stdout)
    first, last = map(float, re.search(r"from (\S+) to (\S+)\. ", done.stdout).groups())
    assert last < first / 2
    assert plot.read_bytes().startswith(b"\x89PNG")
