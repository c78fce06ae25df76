"""race.py's `regret` over HTTP, for served.py: how far below the best an engine's tokens were.

Each engine saves its greedy answers and scores all that are saved, so the two need not fit on the
card together. An engine whose own answers score badly is broken, and its times mean nothing.
"""

import asyncio
import json
import random
import statistics
from pathlib import Path

import aiohttp

PROMPTS, TOKENS = (128,) * 12 + (512, 1050), 96  # the longest passes Gemma's window


async def complete(session: aiohttp.ClientSession, prompt: list, **fields: object) -> list[dict]:
    body = dict(model="model", prompt=prompt, temperature=0, ignore_eos=True) | fields
    async with session.post("/v1/completions", json=body) as response:
        assert response.status == 200, await response.text()
        return sorted((await response.json())["choices"], key=lambda choice: choice["index"])


async def gaps(session: aiohttp.ClientSession, prompt: list[int], tokens: list[int]) -> list[float]:
    (choice,) = await complete(session, prompt + tokens, max_tokens=1, prompt_logprobs=1)
    rows = zip(tokens, choice["prompt_logprobs"][len(prompt) :], strict=True)
    return [max(e["logprob"] for e in row.values()) - row[str(t)]["logprob"] for t, row in rows]


async def regret(url: str, name: str, folder: Path, shrink: int) -> dict[str, float]:
    """For the server `name`, as ENGINE:SETUP. The scores are by the engine that answered."""
    engine, setup = name.split(":")
    rng, report = random.Random(0), {}
    prompts = [rng.choices(range(10, 10**5 // shrink), k=length // shrink) for length in PROMPTS]
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=2)) as session:
        choices = await complete(
            session, prompts, max_tokens=TOKENS // shrink, return_token_ids=True
        )
        answers = [(p, choice["token_ids"]) for p, choice in zip(prompts, choices, strict=True)]
        (folder / f"{engine}-{setup}.answers").write_text(json.dumps(answers))
        for path in sorted(folder.glob(f"*-{setup}.answers")):
            found = await asyncio.gather(*(gaps(session, *a) for a in json.loads(path.read_text())))
            report[path.stem] = round(statistics.fmean(gap for each in found for gap in each), 4)
    return report
