"""`AsyncLLM` streams answers to asyncio tasks, from an engine in a thread of its own."""

import asyncio
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

from tokenjet.core.errors import EngineError, RequestError
from tokenjet.core.lora import LoRARequest
from tokenjet.core.outputs import RequestOutput
from tokenjet.core.params import RequestOutputKind, SamplingParams
from tokenjet.engine.client import ThreadClient
from tokenjet.frontend.adapters import AdapterRegistry
from tokenjet.frontend.base import BaseLLM
from tokenjet.frontend.inputs import Prompt
from tokenjet.frontend.outputs import OutputProcessor, RequestState
from tokenjet.frontend.training import AsyncControl

_LONG_PROMPT_CHARS = 4096  # tokenizing more would hold the event loop up for a millisecond


@dataclass(slots=True)
class _Stream:
    """One reader's place."""

    state: RequestState | None = None  # until the prompt is tokenized
    aborted: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class AsyncLLM(
    BaseLLM,
    AsyncControl,
    AbstractContextManager["AsyncLLM"],
    AbstractAsyncContextManager["AsyncLLM"],
):
    """Takes the same arguments as `LLM`. Requests from all tasks share its steps."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._client = client = ThreadClient(self._start(model, settings))
        self._outputs = outputs = OutputProcessor(client, self.input_processor.tokenizer)
        self._adapters = AdapterRegistry(client, self.settings)
        AsyncControl.__init__(self, client, self.settings)
        self._streams: dict[str, _Stream] = {}  # by request_id
        client.failure.add_done_callback(lambda done: client.call_soon(outputs.fail, done.result()))
        # Also at exit, where a thread left inside torch would abort the interpreter.
        self._stop = weakref.finalize(self, client.close)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        delta: bool = False,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the output so far as it grows, or as `output_kind` says. `delta` is DELTA.

        A slow reader gets several steps' tokens at once. Cancelling the reader, or closing the
        generator, aborts the request.
        """
        params = self._snapshot(sampling_params)
        name = uuid.uuid4().hex if request_id is None else request_id
        stream = self._open(name)
        changed, held = stream.changed, ExitStack()
        try:
            text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
            if isinstance(text, str) and len(text) > _LONG_PROMPT_CHARS:
                processed = await asyncio.to_thread(
                    self.input_processor.prompt, prompt, params, True
                )
            else:
                processed = self.input_processor.prompt(prompt, params, stream=True)
            processed.prioritize(priority, self.settings.scheduling_policy)
            if lora_request is not None:
                using = await self._adapters.requested_async(lora_request)
                processed.adapt(held.enter_context(using))
            kind = RequestOutputKind.DELTA if delta else params.output_kind
            state = stream.state = self._outputs.add(processed, lambda _: changed.set(), name=name)
            self._client.submit(processed.requests)
            if stream.aborted:
                await self.abort(name)
            while True:
                await changed.wait()
                changed.clear()
                if kind is RequestOutputKind.FINAL_ONLY and state.unfinished:
                    continue
                output = state.output(kind is RequestOutputKind.DELTA)
                yield output
                if output.finished:
                    return
        finally:
            if self._streams.get(name) is stream:
                self._release(name)
            held.close()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests with the finish reason "abort". Unknown ids are ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if stream := self._streams.get(name):
                stream.aborted = True
                if stream.state is not None:
                    self._outputs.abort(stream.state)
                    stream.changed.set()

    def close(self) -> None:
        """Frees the weights and the KV cache. Unfinished requests raise `EngineError`."""
        self._stop()

    shutdown = close  # vLLM's name

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _open(self, name: str) -> _Stream:
        running, last = asyncio.get_running_loop(), self._client.event_loop
        if running is not last:
            if self._streams and last and not last.is_closed():
                raise EngineError("This AsyncLLM is in use by another event loop. Use it from one.")
            for abandoned in list(self._streams):
                self._release(abandoned)
            self._client.event_loop = running
        if not isinstance(name, str) or name in self._streams:
            message = f"request_id must be a string that no running request has, not {name!r}."
            raise RequestError(message, "request_id")
        stream = self._streams[name] = _Stream()
        return stream

    def _release(self, name: str) -> None:
        if state := self._streams.pop(name).state:
            self._outputs.abort(state)
