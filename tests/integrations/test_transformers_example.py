"""The example of `ElasticTrainer` under `multiworld run`, with a tiny model."""

import re

import peft  # noqa: F401  Loaded once here, not in every forked process.
import pytest
import torch
from safetensors.torch import load_file
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

import multiworld._launcher.main  # noqa: F401

from harness import ROOT
from integrations.trainer_runs import OFFLINE
from launcher.launchers import Launcher


@pytest.mark.slow
def test_the_example_ends_with_the_same_adapters_after_a_kill(cluster, tmp_path):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=384, n_positions=32, n_embd=8, n_layer=1, n_head=2)
    config.initializer_range = 0.2  # With smaller weights, the loss falls too little to be seen.
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    ByT5Tokenizer().save_pretrained(tmp_path / "model")

    def run(name, *options):
        words = ["--replicas=2", ROOT / "examples/finetune_lora.py", f"--model={tmp_path}/model"]
        words += [f"--output={tmp_path / name}", "--steps=10", "--max-length=32", *options]
        launcher = Launcher(
            cluster, tmp_path, name, words, OFFLINE | {"CUDA_VISIBLE_DEVICES": ""}, forks=True
        )
        assert launcher.status() == 0, launcher.stderr
        losses = [float(each) for each in re.findall(r"'eval_loss': '(\S+)'", launcher.stdout)]
        return launcher, losses, load_file(tmp_path / name / "adapter_model.safetensors")

    _, expected_losses, expected = run("calm")
    launcher, losses, adapters = run("killed", "--kill-after=3")
    assert launcher.timeline.count("was killed by SIGKILL") == 1
    assert len(losses) == 3
    assert losses == pytest.approx(expected_losses, abs=2e-3)
    assert losses[-1] < losses[0]
    for name, weights in expected.items():
        assert adapters[name].flatten().tolist() == pytest.approx(
            weights.flatten().tolist(), abs=1e-4
        )
