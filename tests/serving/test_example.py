import asyncio
import json
import re
import runpy
import sys
import types

import pytest

from multiworld.serving import serve

from harness import ROOT, run_program

DOWNLOAD = """
from huggingface_hub import snapshot_download
files = ["*.json", "merges.txt", "model.safetensors"]
print(snapshot_download("distilbert/distilgpt2", allow_patterns=files))
"""


def download_model():
    """Runs in a process of its own, since the tests' processes cannot ask a name server."""
    variables = {"RES_OPTIONS": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = run_program(sys.executable, "-c", DOWNLOAD, env=variables)
    if done.returncode != 0:
        pytest.skip(f"cannot get the model: {done.stderr[-500:]}")
    return done.stdout.strip()


@pytest.mark.slow
def test_distilgpt2_in_three_stages_equals_the_uncut_model_through_kills_and_joins():
    pytest.importorskip("huggingface_hub")
    model = download_model()
    command = [sys.executable, ROOT / "examples" / "pipeline.py", "--model", model, "--tokens=12"]
    done = run_program(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "48 of 48 answers equal the uncut model's" in done.stdout
    served = dict(re.findall(r"(first-b|middle-c|last) (\d+)", done.stdout))
    assert served["last"] == "48"
    assert "0" not in served.values()
    assert "replaying a session that was lost in stage 0" in done.stdout


def test_the_http_server_keeps_characters_whole_and_refuses_bad_input(stored, monkeypatch):
    aiohttp = pytest.importorskip("aiohttp")
    monkeypatch.setitem(sys.modules, "transformers", types.ModuleType("transformers"))
    monkeypatch.syspath_prepend(ROOT / "examples")
    http_server = runpy.run_path(ROOT / "examples" / "pipeline.py")["http_server"]
    byte_tokenizer = types.SimpleNamespace(
        encode=lambda text: list(text.encode()),
        decode=lambda tokens: bytes(tokens).decode(errors="replace"),
    )
    tokens = iter("a\N{EURO SIGN}b".encode())
    stored.cluster.start(serve, "gpt2", lambda _: {"token": next(tokens)}, stored.store)

    async def main():
        async with (
            http_server(stored.store, byte_tokenizer, 8, 0) as url,
            aiohttp.ClientSession() as http,
        ):
            for prompt, count in (b"", "1"), (b"\xff", "1"), (b"a", "8"), (b"a", "9" * 5000):
                async with http.post(url, data=prompt, params={"tokens": count}) as response:
                    assert response.status == 400
            async with http.post(url, data="a", params={"tokens": 5}) as response:
                return [json.loads(line)["text"] async for line in response.content]

    texts = stored.cluster.start(lambda: asyncio.run(main())).result()
    assert texts == ["a", "", "", "\N{EURO SIGN}", "b"]
