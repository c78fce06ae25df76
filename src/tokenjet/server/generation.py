"""Sends one request's outputs to its client: whole, or as server-sent events."""

import asyncio
from typing import Any

from tokenjet.core.outputs import RequestOutput
from tokenjet.frontend.outputs import RequestState
from tokenjet.server.errors import ApiError
from tokenjet.server.exchange import JSON_HEADERS, Exchange
from tokenjet.server.limits import Reservation, output_bytes
from tokenjet.server.protocols.base import ApiProtocol, GenerationRequest
from tokenjet.server.threads import ThreadPool

_POOLED_GROWTH = 8  # a vector's copies and its JSON, over its own size
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Generation:
    """`changed` listens to the engine. `pool` writes long prompts and logprobs out.

    While a client keeps up with its stream, `changed` writes each token straight to the socket,
    and the request's task sleeps. Otherwise tokens gather in their states, and nowhere else,
    until the task has seen the socket drain.
    """

    def __init__(
        self,
        http: Exchange,
        request: GenerationRequest,
        reply: ApiProtocol[Any],
        pool: ThreadPool,
        held: Reservation,
    ) -> None:
        params = reply.context.params
        self._http, self._request, self._reply, self._pool = http, request, reply, pool
        self._repeats_prompt = request.echo or params.prompt_logprobs is not None
        self._heavy = self._repeats_prompt or params.logprobs is not None or bool(request.pooling)
        self._held, self._alternatives = held, params.logprobs
        if self._repeats_prompt:
            tokens = reply.context.prompt_tokens * params.n
            held.grow(num_bytes=output_bytes(params.prompt_logprobs, tokens))
        self._caught_up = False
        self._unsent: dict[RequestState, int] = {}  # with the bytes that each is charged
        self._error: Exception | None = None
        self._wake = asyncio.Event()

    def changed(self, state: RequestState) -> None:
        if self._caught_up and state.unfinished and self._http.can_write_now():
            if data := self._events({state.index: state.output(delta=True)}):
                self._http.write_now(data)
            return
        self._caught_up = False
        self._error = self._error or state.error
        charged = self._unsent.get(state, 0)
        self._unsent[state] = output_bytes(self._alternatives, state.unread_tokens)
        self._unsent[state] += len(state.pooled) * _POOLED_GROWTH
        try:
            self._held.add_output(self._unsent[state] - charged)
        except ApiError as error:
            self._error = error
        if self._request.stream or not state.unfinished or self._error:
            self._wake.set()

    async def send(self, states: list[RequestState]) -> None:
        await (self._stream(states) if self._request.stream else self._whole(states))

    async def _whole(self, states: list[RequestState]) -> None:
        while self._error or any(state.unfinished for state in states):
            await self._news()

        def write() -> bytes:
            return self._reply.finish([state.output() for state in states])

        body = await self._pool.run(write) if self._heavy else write()
        await self._http.respond(200, JSON_HEADERS, body)

    async def _stream(self, states: list[RequestState]) -> None:
        # The status waits for the first token, since the engine may yet refuse a grammar.
        await self._news()
        await self._http.start_stream(_STREAM_HEADERS)
        unfinished, ending = len(states), b""
        try:
            while True:
                await self._news()
                taken, self._unsent = self._unsent, {}
                deltas = {state.index: state.output(delta=True) for state in taken}
                unfinished -= sum(delta.finished for delta in deltas.values())
                if self._heavy:
                    data = await self._pool.run(self._events, deltas)
                else:
                    data = self._events(deltas)
                if not unfinished:
                    ending = data  # it goes out with the last events, in one write
                    break
                if data:
                    await self._http.write(data)
                self._held.add_output(-sum(taken.values()))
                self._caught_up = not self._unsent and not self._repeats_prompt
            data = self._reply.last_events()
        except Exception as error:
            data = self._reply.error_events(ApiError.of(error, self._request.field_names))
        self._caught_up = False
        await self._http.write(ending + data)

    def _events(self, deltas: dict[int, RequestOutput]) -> bytes:
        events = []
        for prompt, delta in deltas.items():
            self._reply.count(prompt, delta)
            events.append(self._reply.events(prompt, delta))
        return b"".join(events)

    async def _news(self) -> None:
        """Waits until there is something to send, and raises the request's error."""
        if not self._error and not (self._request.stream and self._unsent):
            self._wake.clear()
            await self._wake.wait()
        if self._error:
            raise self._error
