"""The routes behind another web framework, an API that is added to them, and their memory."""

import asyncio
import json
import tracemalloc
from contextlib import asynccontextmanager

import msgspec

from tests.server.harness import CHAT, COMPLETIONS, user
from tests.server.toy import say
from tokenjet.core.messages import TokenScores
from tokenjet.core.outputs import Logprob, TextPart
from tokenjet.core.settings import EngineSettings
from tokenjet.engine import process
from tokenjet.frontend.logprobs import Logprobs
from tokenjet.server import limits
from tokenjet.server.api import Api
from tokenjet.server.inputs import ModelText
from tokenjet.server.protocols import PROTOCOLS, ApiProtocol
from tokenjet.server.protocols.base import GenerationRequest
from tokenjet.server.settings import ServerSettings

TOOLS = [{"type": "function", "function": {"name": "f"}}]


class PartsBody(msgspec.Struct):
    text: str
    most: int = 400
    stream: bool = False


class Parts(ApiProtocol):
    """Writes a line for each part, and has its own key header and errors."""

    body_type = PartsBody

    @classmethod
    def api_key(cls, headers):
        return headers.get("x-key", "")

    @classmethod
    def request(cls, body):
        return GenerationRequest(
            chat={"messages": user(body.text), "tools": TOOLS},
            sampling={"max_tokens": body.most},
            stream=body.stream,
            field_names={"max_tokens": "most"},
        )

    def events(self, prompt, delta):
        parts = [part for answer in delta.outputs for part in answer.parts]
        return b"".join(f"{getattr(part, 'kind', 'call')}\n".encode() for part in parts)

    def last_events(self):
        return b"end\n"

    def whole(self, outputs):
        parts = outputs[0].outputs[0].parts
        return json.dumps([p.text.strip() if type(p) is TextPart else p.name for p in parts])

    @classmethod
    def error_body(cls, error):
        return f"wrong {error.param}".encode()

    def error_events(self, error):
        return self.error_body(error)


class MemoryExchange:
    method = "POST"

    def __init__(self, path, body, headers):
        self.path, self.headers, self._unread = path, headers, json.dumps(body).encode()
        self.status, self.data, self.writes = None, b"", []

    async def read(self):
        piece, self._unread = self._unread, b""
        return piece

    async def respond(self, status, headers, body):
        self.status, self.data = status, body

    async def start_stream(self, headers):
        self.status = 200

    async def write(self, data):
        self.data += data
        self.writes.append(data)

    def can_write_now(self):
        return False


@asynccontextmanager
async def serving(model, monkeypatch):
    monkeypatch.setattr(process, "MAIN_MODULE", "tests.server.toy")
    monkeypatch.setitem(PROTOCOLS, "/parts", Parts)
    engine = process.ProcessClient(settings := EngineSettings(model), step_timeout=120)
    try:
        text, engine_limits = ModelText.load(settings), await engine.ready()
        api = Api(ServerSettings(api_key=("k",)), settings, engine, engine_limits, text)

        async def post(path, key="k", **body):
            http = MemoryExchange(path, body, {"x-key": key, "authorization": "Bearer k"})
            await api.handle(http)
            return http.status, http.data

        yield api, post
        api.threads.close()
    finally:
        await engine.close()


def test_an_added_api_gets_parts_in_order_and_keeps_its_own_keys_and_errors(toy_model, monkeypatch):
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    text = say("<think>", "Hm", "</think>", "Before", call, "After")

    async def main():
        async with serving(toy_model, monkeypatch) as (_, post):
            assert json.loads((await post("/parts", text=text))[1]) == [
                "Hm",
                "Before",
                "f",
                "After",
            ]
            lines = (await post("/parts", text=text, stream=True))[1].decode().split()
            runs = [line for line, last in zip(lines, ["", *lines], strict=False) if line != last]
            assert runs == ["reasoning", "content", "call", "content", "end"]
            assert await post("/parts", text=text, most=10**6) == (400, b"wrong most")
            assert await post("/parts", "other", text=text) == (401, b"wrong None")

    asyncio.run(main())


def test_the_last_token_and_the_end_of_a_stream_go_in_one_write(toy_model, monkeypatch):
    body = dict(prompt="Hi", max_tokens=3, ignore_eos=True, stream=True)

    async def main():
        async with serving(toy_model, monkeypatch) as (api, _):
            await api.handle(
                http := MemoryExchange(COMPLETIONS, body, {"authorization": "Bearer k"})
            )
            assert b'"length"' in http.writes[-1] and http.writes[-1].endswith(b"[DONE]\n\n")

    asyncio.run(main())


def test_output_that_fills_the_memory_fails_only_the_request_that_holds_it(toy_model, monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", 1 << 20)
    long = dict(max_tokens=2000, ignore_eos=True)

    async def main():
        async with serving(toy_model, monkeypatch) as (api, post):
            replies = await asyncio.gather(
                post(CHAT, messages=user("Hi"), n=2, logprobs=True, top_logprobs=20, **long),
                post(COMPLETIONS, prompt="Hi", **long),
                post(COMPLETIONS, prompt="Hi", stream=True, **long),
            )
            assert [status for status, _ in replies] == [429, 200, 200]
            assert replies[2][1].count(b'"length"') == 1
            assert not api.outputs and api.capacity.num_bytes == 0

    asyncio.run(main())


def test_logprobs_wait_packed_and_come_out_whole():
    tracemalloc.start()
    kept = Logprobs(None, packed=True)
    for _ in range(200):
        kept.append(TokenScores(list(range(70000, 70021)), [-n / 7 for n in range(21)], 30))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 500 * 200
    *_, last = kept.take(clear=True)
    assert last == {70000 + n: Logprob(-n / 7, n or 30, None) for n in range(21)} and not kept
