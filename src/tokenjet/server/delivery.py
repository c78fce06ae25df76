"""Sends one request's answers to its client: whole, or as server-sent events."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from aiohttp import HttpVersion11, web

from tokenjet.core.outputs import RequestOutput
from tokenjet.engine.answers import Answer
from tokenjet.server.errors import HttpError, renamed
from tokenjet.server.lanes import Lane
from tokenjet.server.reply import DONE, Reply

_BACKLOG_BYTES = 1 << 16
_FEW_LOGPROBS = 16  # tokens
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Delivery:
    """`changed` is the dispatcher's listener. `lane` is for writing long prompts and logprobs out.

    While a client keeps up with its stream, `changed` writes each token straight to the socket,
    and the request's task sleeps. Otherwise tokens gather in their answers, and nowhere else,
    until the task has seen the socket drain.
    """

    def __init__(
        self, request: web.Request, reply: Reply, lane: Lane, names: Mapping[str, str]
    ) -> None:
        self._request = request
        self._reply = reply
        self._lane = lane
        self._names = names
        self._chunked = request.version >= HttpVersion11
        self._direct: asyncio.Transport | None = None
        self._unsent: dict[int, Answer] = {}  # by prompt
        self._wake = asyncio.Event()

    def changed(self, prompt: int, answer: Answer) -> None:
        transport = self._direct
        if transport is None or not answer.unfinished or transport.is_closing():
            self._direct = None
            self._unsent[prompt] = answer
            if self._reply.streams or not answer.unfinished:
                self._wake.set()
        elif data := self._reply.events(prompt, answer.output(True)):
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
            if transport.get_write_buffer_size() > _BACKLOG_BYTES:
                self._direct = None

    async def send(self, answers: list[Answer]) -> web.StreamResponse:
        return await (self._stream(answers) if self._reply.streams else self._whole(answers))

    async def _whole(self, answers: list[Answer]) -> web.StreamResponse:
        finished = 0
        while finished < len(answers):
            finished += sum(not answer.unfinished for answer in (await self._take()).values())

        def write() -> bytes:
            return self._reply.whole([answer.output() for answer in answers])

        heavy = self._reply.scores_tokens or self._reply.repeats_prompt
        body = await self._lane(write) if heavy else write()
        response = web.Response(body=body, content_type="application/json")
        # Sent here, so that the request counts against the server's capacity until it is read.
        with suppress(ConnectionError):
            await response.prepare(self._request)
            await response.write_eof()
        return response

    async def _stream(self, answers: list[Answer]) -> web.StreamResponse:
        # The status waits for the first token, since the engine may yet refuse a grammar.
        changes = await self._take()
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        with suppress(ConnectionError):
            await response.prepare(self._request)
            try:
                last = await self._follow(response, changes, len(answers))
            except ConnectionError:
                raise
            except Exception as error:
                last = b"data: %b\n\n%b" % (HttpError.of(error).body(), DONE)
            finally:
                self._direct = None
            await response.write_eof(last)
        return response

    async def _follow(
        self, response: web.StreamResponse, changes: dict[int, Answer], unfinished: int
    ) -> bytes:
        """Returns the stream's last events."""
        begun = False  # aiohttp may hold the headers back until its own first write
        while True:
            if self._reply.scores_prompt:
                for answer in changes.values():
                    await self._lane(answer.convert_prompt_scores)
                changes |= self._take_now()
            outputs = {prompt: answer.output(True) for prompt, answer in changes.items()}
            unfinished -= sum(output.finished for output in outputs.values())
            if self._is_heavy(outputs):
                data = await self._lane(self._events, outputs)
            else:
                data = self._events(outputs)
            if not unfinished:
                return data + self._reply.last_events()
            if data:
                begun = True
                await response.write(data)
                await self._request.writer.drain()
            if begun and not self._unsent and not self._reply.repeats_prompt:
                self._direct = self._request.transport
            changes = await self._take()

    def _is_heavy(self, outputs: dict[int, RequestOutput]) -> bool:
        pieces = (piece for output in outputs.values() for piece in output.outputs)
        scored = sum(len(piece.logprobs or ()) for piece in pieces)
        return self._reply.repeats_prompt or scored > _FEW_LOGPROBS

    def _events(self, outputs: dict[int, RequestOutput]) -> bytes:
        return b"".join([self._reply.events(prompt, output) for prompt, output in outputs.items()])

    async def _take(self) -> dict[int, Answer]:
        await self._wake.wait()
        return self._take_now()

    def _take_now(self) -> dict[int, Answer]:
        self._wake.clear()
        changes, self._unsent = self._unsent, {}
        for answer in changes.values():
            if answer.error is not None:
                raise renamed(answer.error, self._names)
        return changes
