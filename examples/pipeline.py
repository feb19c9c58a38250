"""Generates text with GPT-2 cut into three stages, while workers are killed, added and drained.

    python examples/pipeline.py [--model NAME] [--tokens N] [--device cuda]

Each token is one call through the pipeline. At the end, the logits of every call are compared with
those of the uncut model.
"""

import argparse
import asyncio
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from typing import Any

import torch
import transformers
from devices import add_device_option, choose_devices, use_device

from multiworld.serving import Client, serve

PROMPTS = [
    "The best way to keep a server running is",
    "Once upon a time, in a data center far away,",
    "When the first worker died,",
    "Nobody noticed that",
]
STAGES = 3
WORKERS = {"first-a": 0, "first-b": 0, "middle-a": 1, "middle-b": 1, "middle-c": 1, "last": 2}

Answers = list[tuple[torch.Tensor, torch.Tensor]]  # The tokens of each call, and their logits.


def run_stage(model: Any, stage: int, tensor: torch.Tensor) -> torch.Tensor:
    """The first stage has the embeddings and a block, the last a block and the head."""
    body = model.transformer
    if stage == 0:
        tensor = body.wte(tensor) + body.wpe(torch.arange(tensor.shape[1], device=tensor.device))
    for block in (body.h[:1], body.h[1:-1], body.h[-1:])[stage]:
        tensor = block(tensor)
    return model.lm_head(body.ln_f(tensor)[:, -1:]) if stage == STAGES - 1 else tensor


class Worker:
    """A process that serves one stage. It is forked early, to share the parent's weights."""

    def __init__(self, name: str, model: Any, store: str, device: torch.device) -> None:
        stage = WORKERS[name]
        context = multiprocessing.get_context("fork")
        self.wanted = context.Event()

        def step(request: dict[str, Any]) -> dict[str, Any]:
            tensor = run_stage(model, stage, request["tensor"])
            return {"tensor": tensor, "path": [*request["path"], name]}

        def main() -> None:
            use_device(device)
            model.to(device)
            self.wanted.wait()
            serve("gpt2", step, store, stage=stage, stages=STAGES)

        self.process = context.Process(target=main, daemon=True)
        self.process.start()


async def generate(
    store: str, prompts: list[torch.Tensor], count: int, workers: dict[str, Worker]
) -> tuple[list[torch.Tensor], Answers]:
    answers: Answers = []
    served: Counter[str] = Counter()
    events = [
        ("killing middle-a", workers["middle-a"].process.kill),
        ("adding middle-c", workers["middle-c"].wanted.set),
        ("killing first-a, the only one of its stage", workers["first-a"].process.kill),
        ("adding first-b", workers["first-b"].wanted.set),
        ("draining middle-b", workers["middle-b"].process.terminate),
    ]
    total = count * len(prompts)
    moments = [total * sixths // 6 for sixths in (1, 2, 3, 3, 5)]

    async def continue_text(client: Client, tokens: torch.Tensor) -> torch.Tensor:
        for _ in range(count):
            answer = await client.call({"tensor": tokens, "path": []})
            answers.append((tokens, answer["tensor"]))
            served.update(answer["path"])
            tokens = torch.cat([tokens, answer["tensor"].argmax(-1)], dim=1)
            for moment, (title, action) in zip(moments, events, strict=True):
                if moment == len(answers):
                    print(f"after {moment} calls: {title}", flush=True)
                    action()
        return tokens

    async with Client("gpt2", store) as client:
        texts = await asyncio.gather(*(continue_text(client, tokens) for tokens in prompts))
    print("calls served:", ", ".join(f"{name} {served[name]}" for name in workers))
    return texts, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add to each prompt")
    add_device_option(parser)
    arguments = parser.parse_args()
    own, *devices = choose_devices(arguments.device, ["client", *WORKERS.values()])

    os.environ.setdefault("MULTIWORLD_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # With SDPA attention, a block is causal without being given a mask.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, attn_implementation="sdpa"
    )
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        assignments = zip(WORKERS, devices, strict=True)
        workers = {name: Worker(name, model, store, device) for name, device in assignments}
        for name in ("first-a", "middle-a", "middle-b", "last"):
            workers[name].wanted.set()

        use_device(own)  # After the forks, since it starts CUDA.
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        prompts = [torch.tensor([tokenizer.encode(prompt)], device=own) for prompt in PROMPTS]
        texts, answers = asyncio.run(generate(store, prompts, arguments.tokens, workers))
        for worker in workers.values():
            worker.process.terminate()
        for worker in workers.values():
            worker.process.join()

    for tokens in texts:
        print(repr(tokenizer.decode(tokens[0].tolist())))
    model.to(own)
    equal = sum(torch.equal(model(x, logits_to_keep=1).logits, logits) for x, logits in answers)
    print(f"{equal} of {len(answers)} answers equal the uncut model's, bit for bit")
    sys.exit(equal != len(answers))


if __name__ == "__main__":
    main()
