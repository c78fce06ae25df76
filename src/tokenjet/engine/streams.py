"""Hands the updates of a step loop that runs elsewhere to the asyncio tasks that wait for them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from tokenjet.core.errors import EngineError, RequestError
from tokenjet.core.messages import StepUpdate
from tokenjet.engine.answers import Answer, Answers
from tokenjet.engine.inbox import Command
from tokenjet.engine.intake import Job
from tokenjet.text import Tokenizer


class Stream:
    """One reader's place. Its answer gathers the tokens, so nothing queues up behind it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.answer: Answer | None = None  # until the prompt is tokenized
        self.aborted = False
        self.changed = asyncio.Event()


class Streams:
    """`send` reaches the step loop. Only `post` and `fail` may be called from other threads."""

    def __init__(self, tokenizer: Tokenizer | None, send: Callable[[Command], None]) -> None:
        self._send = send
        self._answers = Answers(tokenizer, send)
        self._by_name: dict[str, Stream] = {}
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._failure: EngineError | None = None

    def open(self, name: str) -> Stream:
        event_loop = asyncio.get_running_loop()
        if event_loop is not self._event_loop:
            if self._by_name and self._event_loop and not self._event_loop.is_closed():
                raise EngineError("This AsyncLLM is in use by another event loop. Use it from one.")
            for stream in list(self._by_name.values()):
                self.release(stream)
            self._event_loop = event_loop
        if not isinstance(name, str) or name in self._by_name:
            message = f"request_id must be a string that no running request has, not {name!r}."
            raise RequestError(message, "request_id")
        stream = self._by_name[name] = Stream(name)
        return stream

    def submit(self, stream: Stream, job: Job) -> Answer:
        if self._failure is not None:
            raise self._copy_failure()
        answer = stream.answer = self._answers.open(stream.name, job)
        for request in job.requests:
            self._send(request)
        if stream.aborted:
            self.abort(stream.name)
        return answer

    def abort(self, name: str) -> None:
        if stream := self._by_name.get(name):
            stream.aborted = True
            if stream.answer is not None:
                self._answers.cancel(stream.answer)
                stream.changed.set()

    def release(self, stream: Stream) -> None:
        if self._by_name.get(stream.name) is stream:
            del self._by_name[stream.name]
            if stream.answer is not None:
                self._answers.cancel(stream.answer)

    def post(self, update: StepUpdate) -> None:
        if update.request_ids or update.finished:
            self._call_soon(self._apply, update)

    def fail(self, failure: EngineError) -> None:
        """Ends every unfinished stream, and all later ones, with this error."""
        self._failure = failure
        self._call_soon(self._fail_streams)

    def _call_soon(self, callback: Callable[..., None], *args: object) -> None:
        if self._event_loop is not None:
            with suppress(RuntimeError):  # the event loop is closed, and its readers are gone
                self._event_loop.call_soon_threadsafe(callback, *args)

    def _apply(self, update: StepUpdate) -> None:
        for answer in self._answers.apply(update):
            self._by_name[answer.name].changed.set()

    def _fail_streams(self) -> None:
        for stream in self._by_name.values():
            if stream.answer is not None and stream.answer.unfinished:
                stream.answer.error = self._copy_failure()
                stream.changed.set()

    def _copy_failure(self) -> EngineError:
        """One for each reader, since an exception gathers the frames that it passes through."""
        assert self._failure is not None
        error = EngineError(*self._failure.args)
        error.__cause__ = self._failure.__cause__
        return error
