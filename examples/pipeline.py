"""Streams text from GPT-2 over HTTP, while the workers of its three stages are killed and replaced.

    python examples/pipeline.py [--model NAME] [--tokens N] [--device cuda]
    python examples/pipeline.py --port 8000   # Only serves, until Ctrl-C.
    curl -N -d 'Once upon a time' '127.0.0.1:8000/generate?tokens=20'

Each text is a session, for which every stage keeps the KV cache of its own layers. If the session
is lost with a worker, the HTTP server repeats its calls in a new one, and the response goes on. At
the end, every token and its logit are compared with those of the uncut model. It needs aiohttp.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp
import torch
import transformers
from aiohttp import web
from devices import add_device_option, choose_devices, use_device

from multiworld.serving import Client, ServingError, SessionLostError, serve, session_state

PROMPTS = [
    "The best way to keep a server running is",
    "Once upon a time, in a data center far away,",
    "When the first worker died,",
    "Nobody noticed that",
]
STAGES = 3
WORKERS = {"first-a": 0, "first-b": 0, "middle-a": 1, "middle-b": 1, "middle-c": 1, "last": 2}
MAX_REPLAYS = 5

Answer = dict[str, Any]  # A token, its logit, and the workers that computed it.


def run_stage(model: Any, stage: int, tensor: torch.Tensor) -> torch.Tensor:
    """The first stage has the embeddings and a block, the last a block and the head."""
    body, state = model.transformer, session_state()
    if not state:
        state.update(cache=transformers.DynamicCache(), length=0)
    start = state["length"]
    state["length"] += tensor.shape[1]
    if stage == 0:
        positions = torch.arange(start, state["length"], device=tensor.device)
        tensor = body.wte(tensor) + body.wpe(positions)
    for block in (body.h[:1], body.h[1:-1], body.h[-1:])[stage]:
        tensor = block(tensor, state["cache"])
    return model.lm_head(body.ln_f(tensor)[:, -1:]) if stage == STAGES - 1 else tensor


def choose_token(logits: torch.Tensor) -> Answer:
    logit, token = logits.flatten().max(0)
    return {"token": token.item(), "logit": logit.item()}


class Worker:
    """A process that serves one stage. It is forked early, to share the parent's weights."""

    def __init__(self, name: str, model: Any, store: str, device: torch.device) -> None:
        stage = WORKERS[name]
        context = multiprocessing.get_context("fork")
        self.wanted = context.Event()

        def step(request: dict[str, Any]) -> dict[str, Any]:
            tensor = torch.as_tensor(request["input"], device=device)
            tensor = run_stage(model, stage, tensor)
            output = choose_token(tensor) if stage == STAGES - 1 else {"input": tensor}
            return output | {"path": [*request["path"], name]}

        def main() -> None:
            use_device(device)
            model.to(device)
            with contextlib.suppress(KeyboardInterrupt):
                self.wanted.wait()
                serve("gpt2", step, store, stage=stage, stages=STAGES)

        self.process = context.Process(target=main, daemon=True)
        self.process.start()


async def generate(client: Client, prompt: list[int], count: int) -> AsyncGenerator[Answer, None]:
    """Yields `count` tokens. A new session first repeats the calls of the lost one, unchanged."""
    inputs = [prompt]
    for replays in range(MAX_REPLAYS + 1):
        try:
            async with client.session() as session:
                for tokens in inputs[:-1]:
                    await session.call({"input": [tokens], "path": []})
                while len(inputs) <= count:
                    answer = await session.call({"input": [inputs[-1]], "path": []})
                    inputs.append([answer["token"]])
                    yield answer
                return
        except SessionLostError as error:
            if replays == MAX_REPLAYS:
                raise
            print(f"replaying a session that was lost in stage {error.stage}", flush=True)


@contextlib.asynccontextmanager
async def http_server(store: str, tokenizer: Any, longest: int, port: int) -> AsyncIterator[str]:
    """Yields the URL to which a prompt is posted. The response has a line of JSON per token."""

    async def respond(request: web.Request) -> web.StreamResponse:
        try:
            prompt = tokenizer.encode(await request.text())
            count = int(request.query.get("tokens", "24"))
        except (ValueError, LookupError):
            raise web.HTTPBadRequest(text="give a prompt in UTF-8, and tokens=NUMBER\n") from None
        if not (prompt and 0 <= count <= longest - len(prompt)):
            raise web.HTTPBadRequest(text=f"give a prompt, and at most {longest} tokens in all\n")
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        unwritten: list[int] = []

        def text_of(token: int) -> str:
            """Returns the text that the token completes. A character may take several tokens."""
            unwritten.append(token)
            text: str = tokenizer.decode(unwritten)
            if text.endswith("\N{REPLACEMENT CHARACTER}"):
                return ""
            unwritten.clear()
            return text

        async def write(line: dict[str, Any]) -> None:
            await response.write(json.dumps(line).encode() + b"\n")

        # If the reader goes away, closing the generator ends the session and frees its caches.
        with contextlib.suppress(ConnectionError):
            try:
                async with contextlib.aclosing(generate(client, prompt, count)) as answers:
                    async for answer in answers:
                        await write({"text": text_of(answer["token"])} | answer)
            except ServingError as error:
                await write({"error": str(error)})
        return response

    application = web.Application()
    application.router.add_post("/generate", respond)
    runner = web.AppRunner(application)
    async with Client("gpt2", store) as client:
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/generate"
        finally:
            await runner.cleanup()


async def read_through_faults(
    url: str, count: int, workers: dict[str, Worker]
) -> list[list[Answer]]:
    served: Counter[str] = Counter()
    events = [
        ("killing middle-a", workers["middle-a"].process.kill),
        ("adding middle-c", workers["middle-c"].wanted.set),
        ("draining middle-b, which waits for its sessions", workers["middle-b"].process.terminate),
        ("killing first-a, the only one of its stage", workers["first-a"].process.kill),
        ("adding first-b", workers["first-b"].wanted.set),
    ]
    moments = [count * len(PROMPTS) * eighths // 8 for eighths in (1, 2, 2, 4, 4)]

    async def read(http: aiohttp.ClientSession, prompt: str) -> list[Answer]:
        answers: list[Answer] = []
        async with http.post(url, data=prompt, params={"tokens": count}) as response:
            async for line in response.content:
                if "error" in (answer := json.loads(line)):
                    raise RuntimeError(answer["error"])
                answers.append(answer)
                served.update(answer["path"])
                for moment, (title, action) in zip(moments, events, strict=True):
                    if moment == served["last"]:
                        print(f"after {moment} tokens: {title}", flush=True)
                        action()
        return answers

    async with aiohttp.ClientSession(raise_for_status=True) as http:
        texts = await asyncio.gather(*(read(http, prompt) for prompt in PROMPTS))
    print("tokens served:", ", ".join(f"{name} {served[name]}" for name in workers))
    return texts


def count_equal(model: Any, tokens: list[int], answers: list[Answer]) -> int:
    """How many of the answers the uncut model gives too."""
    cache, equal = transformers.DynamicCache(), 0
    for answer in answers:
        tensor = torch.tensor([tokens], device=model.device)
        expected = choose_token(model(tensor, cache, logits_to_keep=1, use_cache=True).logits)
        equal += expected.items() <= answer.items()
        tokens = [expected["token"]]
    return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add to each prompt")
    parser.add_argument("--port", type=int, default=0, help="serve there, and inject no faults")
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

    async def run() -> list[list[Answer]]:
        async with http_server(store, tokenizer, model.config.n_positions, arguments.port) as url:
            print(f"listening at {url}", flush=True)
            if arguments.port:
                await asyncio.Event().wait()
            return await read_through_faults(url, arguments.tokens, workers)

    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        assignments = zip(WORKERS, devices, strict=True)
        workers = {name: Worker(name, model, store, device) for name, device in assignments}
        for name in ("first-a", "middle-a", "middle-b", "last"):
            workers[name].wanted.set()

        use_device(own)  # After the forks, since it starts CUDA.
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        try:
            texts = asyncio.run(run())
        except KeyboardInterrupt:
            return
        finally:
            for worker in workers.values():
                worker.process.terminate()
            for worker in workers.values():
                worker.process.join()

    model.to(own)
    equal, total = 0, arguments.tokens * len(PROMPTS)
    for prompt, answers in zip(PROMPTS, texts, strict=True):
        print(repr(prompt + "".join(answer["text"] for answer in answers)))
        equal += count_equal(model, tokenizer.encode(prompt), answers)
    print(f"{equal} of {total} answers equal the uncut model's, bit for bit")
    sys.exit(equal != total)


if __name__ == "__main__":
    main()
