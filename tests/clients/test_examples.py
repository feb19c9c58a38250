"""The examples for launchers and other clients, run as a user would run them."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Optimizers need it. Importing it here saves time in every forked rank.
from torch.distributed import checkpoint as dcp
from torch.utils import cpp_extension

import multiworld as mw

from clients.isolated_ray import output_under_ray
from harness import ROOT, free_port, run_program

EXAMPLES = ROOT / "examples"


def output_of(*command, **environment):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # Extensions need ninja.
    done = run_program(*command, env={"PATH": path} | environment)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow
def test_a_hugging_face_model_with_fsdp2_under_torchrun(cluster, tmp_path):
    script = EXAMPLES / "fsdp_transformers.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    output = output_of(*launcher, script, "--save", tmp_path, HF_HUB_OFFLINE=1)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    def one_process():
        os.environ["HF_HUB_OFFLINE"] = "1"
        example = runpy.run_path(str(script))
        model, saved = (example["make_model"](None) for _ in range(2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for step, reported in enumerate(losses):
            tokens = example["batch"](step)
            loss = model(input_ids=tokens, labels=tokens).loss
            assert loss.item() == pytest.approx(reported, abs=1e-4)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        dcp.load({"model": saved}, checkpoint_id=tmp_path, no_dist=True)
        torch.testing.assert_close(saved(tokens).logits, model(tokens).logits, atol=1e-3, rtol=0)

    assert len(losses) == 10
    assert losses[-1] < losses[0]
    cluster.start(one_process).result(hang_timeout=180)


@pytest.mark.slow
def test_ray_actors(tmp_path):
    output = output_under_ray(tmp_path, EXAMPLES / "ray_actors.py")
    lines = [line for line in output.splitlines() if line.startswith("['")]
    assert lines == [str(["sum 6"] * 3), str(["exited: [2]"] * 2), str(["sum 6"] * 3)]


@pytest.mark.slow
def test_a_cpp_extension(tmp_path):
    script = EXAMPLES / "cpp_extension" / "run.py"
    variables = {"TORCH_EXTENSIONS_DIR": tmp_path, "MULTIWORLD_LABEL": "job"}
    assert output_of(sys.executable, script, **variables).splitlines()[-3:] == [
        "mean: 15.0",
        "caught in C++: world pair is broken (exited), by rank 1; going on with 10.0",
        "caught in Python: world 'pair' broke in epoch 0: rank 1 exited [rank 1 is 'job']",
    ]


def test_extension_options_for_setuptools():
    extension = cpp_extension.CppExtension("x", ["x.cc"], **mw.extension_options("setuptools"))
    assert mw.get_include() in extension.include_dirs
    assert Path(mw.get_include(), "multiworld", "world.h").is_file()
