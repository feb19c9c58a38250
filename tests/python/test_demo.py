import re
import sys

import pytest

from harness import ROOT, run_program

pytestmark = pytest.mark.slow


def demo(*arguments):
    return run_program(sys.executable, ROOT / "examples/demo.py", *arguments)


def test_the_demo_survives_a_kill_and_a_freeze(tmp_path):
    (tmp_path / "text").write_text("one\n\nzwölf\n" * 3)
    done = demo(tmp_path / "text")
    assert done.returncode == 0, done.stderr
    assert "world 'A' broke in epoch 0: rank 1 exited" in done.stdout
    assert "world 'B' broke in epoch 0: rank 1 has been silent" in done.stdout
    assert re.search(r"\n(\d+) of \1 batches .* D: [1-9]", done.stdout)
