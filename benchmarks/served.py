"""Race servers over HTTP, with users who keep arriving. Prints one JSON line for each workload.

    python benchmarks/served.py vllm:small vllm:fp8
    python benchmarks/served.py tokenjet:small tokenjet:fp8 [--only chat_64 agent_16]

The named servers start together, which hides vLLM's slow start, and are then loaded one at a time.
They must fit on the card together. Both engines get the same flags and the same requests.
Checkpoints are read from --root, under the names that checkpoints.py gives them.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import shlex
import signal
import socket
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import uvloop
from regret import regret

WORDS = [" " + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=3)]
FIELDS = dict(
    id={"type": "integer", "minimum": 0, "maximum": 99999},
    paid={"type": "boolean"},
    state={"enum": ["open", "packed", "sent"]},
)
ROW = dict(type="object", properties=FIELDS, required=list(FIELDS), additionalProperties=False)
TABLE = dict(
    type="object",
    properties={"rows": dict(type="array", items=ROW, minItems=20)},
    required=["rows"],
    additionalProperties=False,
)
SAMPLED = dict(temperature=0.7, top_p=0.9, ignore_eos=True)
JSON = dict(
    temperature=0.7,
    response_format=dict(type="json_schema", json_schema=dict(name="t", schema=TABLE)),
)


@dataclass(frozen=True)
class Workload:
    """Each user sends a request as soon as the last one ends. Lengths are ranges of tokens."""

    users: int
    requests_each: int
    prompt: tuple[int, int] = (100, 1000)
    answer: tuple[int, int] = (64, 256)
    system: int = 0  # with a shared system prompt, a user's requests are one conversation
    body: dict = field(default_factory=lambda: SAMPLED)


WORKLOADS = {
    "chat_1": Workload(1, 6),
    "chat_8": Workload(8, 6),
    "chat_64": Workload(64, 5),
    "chat_256": Workload(256, 3),
    "agent_16": Workload(16, 8, prompt=(300, 1500), answer=(32, 160), system=4000),
    "json_64": Workload(64, 3, body=JSON),
    "long_4": Workload(4, 2, prompt=(28000, 32000), answer=(100, 156)),
}
CHATS = ("chat_1", "chat_8", "chat_64")


@dataclass(frozen=True)
class Setup:
    checkpoint: str
    kv_gib: int
    workloads: tuple[str, ...] = CHATS
    flags: str = ""
    models: tuple[str, ...] = ("model",)  # users take these in turn
    peer_flags: str = ""  # which of its kernels vLLM is to use
    env: dict = field(default_factory=dict)


DRAFTS = dict(
    method="eagle3",
    model="{root}/llama-8b-eagle3",
    num_speculative_tokens=3,
    rejection_sample_method="synthetic",  # random weights draft nothing useful
    synthetic_acceptance_rates=[0.8, 0.6, 0.4],
)
ADAPTERS = tuple(f"lora{n}" for n in range(8))
LORA_FLAGS = "--enable-lora --max-loras 8 --max-lora-rank 16 --lora-modules " + " ".join(
    f"{name}={{root}}/llama-8b-loras/{n}" for n, name in enumerate(ADAPTERS)
)
AGENTS, TEXT_ONLY = (*CHATS, "agent_16"), "--language-model-only"
# transformers 5.17 moves the full layers' sizes to where vLLM 0.26 does not look. This undoes that.
GEMMA_SIZES = dict(per_layer_config=None, global_head_dim=512, num_global_key_value_heads=2)
# FlashAttention-3 has no heads of 512. With it on the window layers alone, batches come out wrong.
GEMMA_FLAGS = shlex.join(
    ["--hf-overrides", json.dumps(GEMMA_SIZES), "--attention-backend", "TRITON_ATTN"]
)
SETUPS = {
    "small": Setup("qwen3-0.6b", 21, tuple(WORKLOADS)),
    "fp8": Setup("llama-8b-fp8", 14, tuple(WORKLOADS), "--kv-cache-dtype fp8"),
    "moe": Setup("qwen3-30b-a3b-fp8", 7),
    "bf16": Setup("llama-8b", 6),
    "int4": Setup("llama-8b-int4", 7),
    "eagle": Setup("llama-8b", 6, flags="--speculative-config " + shlex.quote(json.dumps(DRAFTS))),
    "lora": Setup("llama-8b", 6, flags=LORA_FLAGS, models=ADAPTERS),
    "invariant": Setup(
        "llama-8b",
        6,
        peer_flags="--attention-backend FLASH_ATTN",
        env=dict(VLLM_BATCH_INVARIANT="1"),  # both engines read it
    ),
    "qwen3.5": Setup(
        "qwen3.5-9b", 15, AGENTS, TEXT_ONLY, peer_flags="--gdn-prefill-backend triton"
    ),
    "gemma4": Setup("gemma-4-26b-a4b", 18, AGENTS, TEXT_ONLY, peer_flags=GEMMA_FLAGS),
    "glm": Setup("glm-4.7-flash", 9, AGENTS),
}
COMMON = """--host 127.0.0.1 --served-model-name model --max-model-len 32768 --max-num-seqs 256
--max-num-batched-tokens 8192 --enable-prefix-caching --gpu-memory-utilization 0.1"""
PROGRAMS = {"tokenjet": "tokenjet", "vllm": "vllm.entrypoints.cli.main"}


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    wait: float  # seconds to the first text
    arrivals: list[float]


async def ask(session: aiohttp.ClientSession, url: str, body: dict) -> Answer:
    body = body | dict(stream=True, stream_options={"include_usage": True})
    sent, pieces, arrivals, tokens = time.perf_counter(), [], [], 0
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                assert "error" not in chunk, chunk
                if chunk.get("usage"):
                    tokens = chunk["usage"]["completion_tokens"]
                if chunk["choices"] and (text := chunk["choices"][0]["delta"].get("content")):
                    pieces.append(text)
                    arrivals.append(time.perf_counter())
    assert tokens == body["max_tokens"], f"{tokens} tokens, not {body['max_tokens']}"
    return Answer("".join(pieces), tokens, arrivals[0] - sent, arrivals)


async def load(url: str, work: Workload, models: tuple[str, ...], seed: str, shrink: int) -> dict:
    def text(rng: random.Random, tokens: int) -> str:
        return "".join(rng.choices(WORDS, k=tokens // shrink))

    def script(user: int) -> list[tuple[str, int]]:
        rng = random.Random(f"{seed}/{user}")
        return [
            (text(rng, rng.randint(*work.prompt)), max(2, rng.randint(*work.answer) // shrink))
            for _ in range(work.requests_each)
        ]

    async def talk(turns: list[tuple[str, int]], model: str) -> list[Answer]:
        answers, history = [], [dict(role="system", content=system)] if work.system else []
        for prompt, length in turns:
            messages = [*history, dict(role="user", content=prompt)]
            body = work.body | dict(model=model, messages=messages, max_tokens=length)
            answers.append(await ask(session, url, body))
            if work.system:
                history = [*messages, dict(role="assistant", content=answers[-1].text)]
        return answers

    system = text(random.Random(seed), work.system)
    scripts = [script(user) for user in range(max(1, work.users // shrink))]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        started, busy = time.perf_counter(), time.process_time()
        talks = await asyncio.gather(*map(talk, scripts, itertools.cycle(models)))
        seconds, busy = time.perf_counter() - started, time.process_time() - busy
    answers = [answer for answers in talks for answer in answers]
    gaps = sorted(b - a for answer in answers for a, b in itertools.pairwise(answer.arrivals))
    paces = [(a.arrivals[-1] - a.arrivals[0]) / (a.tokens - 1) for a in answers]
    return dict(
        out_tok_s=round(sum(answer.tokens for answer in answers) / seconds),
        first_ms=round(statistics.median(answer.wait for answer in answers) * 1e3, 1),
        token_ms=round(statistics.median(paces) * 1e3, 2),
        gap_p99_ms=round(gaps[len(gaps) * 99 // 100] * 1e3, 1),
        client_busy=round(busy / seconds, 2),  # near 1, this script is what limits the rate
    )


def free_port() -> int:
    """On a fixed one, another run's server could answer, and be timed in place of this one's."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launch(name: str, port: int, args: argparse.Namespace) -> subprocess.Popen:
    engine, key = name.split(":")
    setup = SETUPS[key]
    flags = f"{COMMON} --port {port} --kv-cache-memory-bytes {setup.kv_gib * 2**30 // args.shrink}"
    flags += " " + setup.flags.replace("{root}", str(args.root))
    if engine == "vllm":
        flags += " " + setup.peer_flags
    env = os.environ | dict(
        HF_HUB_OFFLINE="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        VLLM_USE_DEEP_GEMM="0",
        **setup.env,
    )
    command = [sys.executable, "-m", PROGRAMS[engine], "serve", str(args.root / setup.checkpoint)]
    with (args.logs / f"{engine}-{key}.log").open("w") as log:
        return subprocess.Popen(
            command + shlex.split(flags), env=env, stdout=log, stderr=log, start_new_session=True
        )


async def ready(server: subprocess.Popen, url: str, deadline: float) -> bool:
    async with aiohttp.ClientSession() as session:
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"{url}/health", timeout=aiohttp.ClientTimeout(2)) as reply:
                    if reply.status == 200:
                        return True
            await asyncio.sleep(0.1)
    end(server)
    return False


def end(server: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


async def meet_lengths(url: str, model: str, shrink: int) -> None:
    """vLLM compiles its experts anew for some sizes of step, and their remainders. Not timed."""
    async with aiohttp.ClientSession() as session:
        for tokens, rest in itertools.product((600, 900, 3000), range(4)):
            prompt = "".join(random.Random(tokens + rest).choices(WORDS, k=tokens // shrink + rest))
            messages = [dict(role="user", content=prompt)]
            await ask(session, url, SAMPLED | dict(model=model, messages=messages, max_tokens=4))


async def race(name: str, url: str, workload: str, args: argparse.Namespace) -> dict:
    models, work = SETUPS[name.split(":")[1]].models, WORKLOADS[workload]
    warm_up = Workload(min(work.users, 64), 3, prompt=(16, 400), answer=(8, 24), body=work.body)
    await load(url, warm_up, models, f"before {workload}", min(args.shrink, 4))
    row = await load(url, work, models, workload, args.shrink)
    return dict(zip(("engine", "setup"), name.split(":"), strict=True), workload=workload) | row


async def report(task: str, label: str, result: Awaitable[dict]) -> None:
    try:
        print(label, json.dumps(await result), flush=True)
    except (AssertionError, aiohttp.ClientError) as error:
        print("FAILED", task, repr(error)[:400], flush=True)


async def main(args: argparse.Namespace) -> None:
    ports = {name: free_port() for name in args.servers}
    urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
    servers = {name: launch(name, port, args) for name, port in ports.items()}
    started = time.monotonic()
    try:
        up = await asyncio.gather(*(ready(servers[n], urls[n], started + args.wait) for n in urls))
        print(
            f"started in {time.monotonic() - started:.1f} s:",
            dict(zip(urls, up, strict=True)),
            flush=True,
        )
        for name in itertools.compress(urls, up):
            setup = SETUPS[name.split(":")[1]]
            await meet_lengths(urls[name], setup.models[0], args.shrink)
            for workload in args.only or setup.workloads:
                await report(f"{name} {workload}", "SERVED", race(name, urls[name], workload, args))
            if args.regret:
                scores = regret(urls[name], name, args.root / setup.checkpoint, args.shrink)
                await report(f"{name} regret", f"REGRET scored by {name}", scores)
            end(servers[name])
    finally:
        for server in servers.values():
            end(server)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="ENGINE:SETUP")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS)
    parser.add_argument("--regret", action="store_true", help="then check the answers")
    parser.add_argument("--root", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--logs", type=Path, default=Path("/tmp"))
    parser.add_argument("--wait", type=float, default=600, help="seconds that a start may take")
    parser.add_argument("--shrink", type=int, default=1, help="divide all sizes, for a dry run")
    uvloop.run(main(parser.parse_args()))
