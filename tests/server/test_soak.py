"""2,000 requests from 200 clients on a tiny real model, with leavers and bad requests."""

import asyncio
import json
import random
from collections import Counter

import aiohttp

from tests import tiny
from tests.server.harness import CHAT, COMPLETIONS, Server, events, user
from tests.text.generated import family

CLIENTS, REQUESTS_EACH = 200, 10
BAD_FIELDS = [{"n": 0}, {"max_tokens": 9999}, {"guided_regex": "("}, {"logit_bias": {"9999": 1}}]


async def one_request(session, rng):
    text = "One, two, three, four, " * rng.randint(1, 3) + str(rng.random())
    path, prompt = rng.choice([(CHAT, {"messages": user(text)}), (COMPLETIONS, {"prompt": text})])
    stream, n, length = rng.random() < 0.5, rng.choice([1, 1, 1, 2]), rng.randint(1, 6)
    fields = dict(prompt, stream=stream, n=n, max_tokens=length, ignore_eos=True)
    fields["stream_options"] = {"include_usage": True}
    (kind,) = rng.choices(["good", "bad", "leaves"], [7, 1, 2])
    if kind == "bad":
        async with session.post(path, json=fields | rng.choice(BAD_FIELDS)) as response:
            assert response.status == 400 and (await response.json())["error"]["param"]
    elif kind == "leaves":
        sending = asyncio.ensure_future(session.post(path, json=fields | {"max_tokens": 100}))
        await asyncio.wait([sending], timeout=rng.choice([0.001, 0.05, 1]))
        if not sending.cancel():
            assert sending.result().status == 200
            sending.result().close()
    else:
        async with session.post(path, json=fields) as response:
            assert response.status == 200
            data = await response.read()
        reply = events(data)[-1] if stream else json.loads(data)
        assert reply["usage"]["completion_tokens"] == n * length
    return kind


async def crowd(url):
    async def client(rng):
        timeout = aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(url, timeout=timeout) as session:
            return [await one_request(session, rng) for _ in range(REQUESTS_EACH)]

    done = await asyncio.gather(*(client(random.Random(seed)) for seed in range(CLIENTS)))
    return Counter(kind for kinds in done for kind in kinds)


def test_every_good_request_is_answered_and_no_block_stays_in_use(tmp_path):
    folder = tiny.plain(tmp_path, "llama", vocab_size=512, num_hidden_layers=1).folder
    family("qwen", folder)
    flags = ["--device=cpu", "--dtype=float32", "--max-model-len=256", "--max-num-seqs=64"]
    with Server(folder, *flags, module="tokenjet") as server:
        kinds = asyncio.run(crowd(server.url))
        assert kinds.total() == 2000 and min(kinds.values()) > 100
        server.becomes_idle()
        assert server.metric("request_success_total", finished_reason="abort") > 0
        assert server.fetch("/health")[0] == 200
        assert "Traceback" not in server.log and "A request failed" not in server.log
