import re
import subprocess
import sys

import pytest

from harness import ROOT


@pytest.mark.slow
def test_distilgpt2_in_three_stages_equals_the_uncut_model_through_kills_and_joins():
    hub = pytest.importorskip("huggingface_hub")
    files = ["*.json", "merges.txt", "model.safetensors"]
    try:
        model = hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except OSError as error:
        pytest.skip(f"cannot get the model: {error}")
    command = [sys.executable, ROOT / "examples" / "pipeline.py", "--model", model, "--tokens=12"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "48 of 48 answers equal the uncut model's" in done.stdout
    served = dict(re.findall(r"(first-b|middle-c|last) (\d+)", done.stdout))
    assert served["last"] == "48"
    assert "0" not in served.values()
    assert "replaying a session that was lost in stage 0" in done.stdout
