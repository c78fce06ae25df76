"""`AsyncLLM`: streams answers to asyncio tasks, with the step loop on a thread."""

import asyncio
import os
import threading
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterable
from queue import SimpleQueue
from typing import Any, Self

from tokenjet.core.errors import EngineError
from tokenjet.core.outputs import RequestOutput
from tokenjet.core.params import SamplingParams
from tokenjet.engine.inbox import Command, serve
from tokenjet.engine.intake import Prompt
from tokenjet.engine.loop import StepLoop
from tokenjet.engine.start import read_settings, start
from tokenjet.engine.streams import Streams
from tokenjet.engine.vllm_settings import without_vllm_settings

_LONG_PROMPT_CHARS = 4096  # tokenizing more would hold the event loop up for a millisecond


class AsyncLLM:
    """Takes the same arguments as `LLM`. Requests from all tasks share its steps."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._intake, loop = start(read_settings(model, without_vllm_settings(settings)))
        inbox: SimpleQueue[Command] = SimpleQueue()
        self._streams = Streams(self._intake.tokenizer, inbox.put)
        thread = threading.Thread(
            target=_run, args=(loop, inbox, self._streams), name="tokenjet-steps", daemon=True
        )
        thread.start()
        # Also at exit, where a thread left inside torch would abort the interpreter.
        self._stop = weakref.finalize(self, _stop, inbox, thread)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        delta: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the output so far as it grows, or with `delta` only what is new.

        A slow reader gets several steps' tokens at once. Cancelling the reader, or closing the
        generator, aborts the request.
        """
        params = self._intake.default_params if sampling_params is None else sampling_params
        stream = self._streams.open(uuid.uuid4().hex if request_id is None else request_id)
        try:
            text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
            if isinstance(text, str) and len(text) > _LONG_PROMPT_CHARS:
                job = await asyncio.to_thread(self._intake.prompt, prompt, params, True)
            else:
                job = self._intake.prompt(prompt, params, stream=True)
            answer = self._streams.submit(stream, job)
            while True:
                await stream.changed.wait()
                stream.changed.clear()
                output = answer.output(delta)
                yield output
                if output.finished:
                    return
        finally:
            self._streams.release(stream)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests with the finish reason "abort". Unknown ids are ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            self._streams.abort(name)

    def close(self) -> None:
        """Frees the weights and the KV cache. Unfinished requests raise `EngineError`."""
        self._stop()

    shutdown = close  # vLLM's name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def _run(loop: StepLoop, inbox: SimpleQueue[Command], streams: Streams) -> None:
    failure = EngineError("This AsyncLLM is closed. Make a new one.")
    try:
        serve(loop, inbox, streams.post)
    except Exception as error:
        failure = EngineError(f"The engine stopped on {error!r}. Make a new AsyncLLM.")
        failure.__cause__ = error
    finally:
        streams.fail(failure)
        loop.close()


def _stop(inbox: SimpleQueue[Command], thread: threading.Thread) -> None:
    inbox.put(None)
    if thread is not threading.current_thread():  # the garbage collector may run on any thread
        thread.join()
