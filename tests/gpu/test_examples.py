"""The examples with `--device cuda`, as commands. Each checks its own answers."""

import re
import sys

import pytest

from gpu.support import VIRTUAL, require
from harness import NO_JOIN_TIMEOUT, PROGRAM_TIMEOUT, ROOT, SLOW_TEST_TIMEOUT, run_program

pytestmark = pytest.mark.slow

# This script saves a GPT-2 with random weights and byte tokens, then runs the example on it.
TINY_PIPELINE = """
import runpy, sys
import tokenizers, transformers

_, folder, script = sys.argv
alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
vocabulary = {char: index for index, char in enumerate(alphabet)}
transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(folder)
sizes = {"vocab_size": 257, "n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 64}
config = transformers.GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)
transformers.GPT2LMHeadModel(config).save_pretrained(folder)
sys.path.insert(0, script.rpartition("/")[0])
sys.argv = [script, "--model", folder, "--tokens=6", "--device=cuda"]
runpy.run_path(script, run_name="__main__")
"""


def run(*arguments, **environment):
    settings = {"NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return run_program(sys.executable, *arguments, env=settings | environment)


def output_of(*arguments, **environment):
    done = run(*arguments, **environment)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("gpus_seen", ["all", "one"])
def test_the_demo_survives_a_kill_and_a_freeze(gpu_count, tmp_path, gpus_seen):
    (tmp_path / "text").write_text("one\n\nzwölf\n" * 3)
    hiding = {"CUDA_VISIBLE_DEVICES": "0"} if gpus_seen == "one" else {}
    output = output_of(ROOT / "examples/demo.py", "--device=cuda", tmp_path / "text", **hiding)
    assert ('use transport="host"' if hiding or gpu_count == 1 else "use NCCL") in output
    assert "world 'A' broke in epoch 0" in output
    assert "world 'B' broke in epoch 0: rank 1 has been silent" in output
    assert re.search(r"\n(\d+) of \1 batches .* D: [1-9]", output)


def test_an_example_says_when_there_is_no_gpu():
    done = run(ROOT / "examples/demo.py", "--device=cuda", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "--device cuda needs a GPU" in done.stderr


def test_a_pipeline_equals_the_uncut_model_through_kills_and_joins(gpu_count, tmp_path):
    require("transformers")
    output = output_of("-c", TINY_PIPELINE, tmp_path, ROOT / "examples/pipeline.py")
    assert ("use NCCL" in output) == (gpu_count >= 4)
    assert "24 of 24 answers equal the uncut model's" in output
    assert re.search(r"first-b [1-9].* last 24", output)


@pytest.mark.timeout(SLOW_TEST_TIMEOUT if VIRTUAL else 300)  # Time on a real GPU is scarce.
def test_a_transformer_learns_as_without_a_kill_a_freeze_and_a_join(gpu_count, tmp_path):
    require("matplotlib")
    (tmp_path / "text").write_bytes((ROOT / "LICENSE").read_bytes()[:2000])
    files = f"--text={tmp_path / 'text'}", f"--plot={tmp_path / 'loss.png'}"
    options = ["--device=cuda", "--replicas=2", "--epochs=32", "--compare"]
    # If the survivor overlooks a newcomer, this pause makes the test exceed its time limit.
    options += [f"--wait={PROGRAM_TIMEOUT}"]
    output = output_of(
        ROOT / "examples/train_with_failures.py", *files, *options, **NO_JOIN_TIMEOUT
    )
    assert ("use NCCL" in output) == (gpu_count >= 2)
    assert re.search(r"32 of 32 steps committed; failures: 2; .* rejoined: [12]", output)
    assert re.search(r"\n(3\d) of \1 fully reported losses equal", output)
