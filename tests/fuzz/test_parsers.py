import importlib.util
import subprocess
import sys

import pytest

from harness import ROOT


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="atheris is not installed")
def test_a_short_seeded_run_finds_nothing(tmp_path):
    command = [sys.executable, ROOT / "tests/fuzz/parsers.py", "corpus", "-seed=1", "-runs=30000"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert "Done 30000 runs" in done.stderr
