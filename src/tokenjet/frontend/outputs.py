"""Turns the step loop's tokens into users' outputs: text, stop strings, parts and logprobs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tokenjet.core.errors import EngineError, ModelError, RequestError
from tokenjet.core.messages import Finished, Started, StepUpdate, TokenScores
from tokenjet.core.outputs import CompletionOutput, RequestOutput
from tokenjet.engine.client import EngineClient
from tokenjet.engine.wire import Stepped
from tokenjet.frontend.embeddings import final_vector
from tokenjet.frontend.inputs import ProcessedPrompt
from tokenjet.frontend.logprobs import Logprobs
from tokenjet.text import Answer, Detokenizer, Tokenizer

# Tokens are cheaper to decode together, but a long backlog would hold a server's event loop up.
_MOST_UNDECODED = 64

Listener = Callable[["RequestState"], None]


class RequestState:
    """What has come of one prompt so far."""

    def __init__(
        self,
        prompt: ProcessedPrompt,
        tokenizer: Tokenizer | None,
        listener: Listener,
        index: int,
        name: str,
        packed: bool,
    ) -> None:
        tokenizer = tokenizer if prompt.params.detokenize else None
        self.index = index
        self.name = name
        self.listener = listener
        self.prompt = prompt
        self.choices = [
            _SequenceState(i, prompt, tokenizer, packed) for i in range(len(prompt.requests))
        ]
        self.unfinished = len(self.choices)
        self.error: Exception | None = None
        self.unread_tokens = 0  # that no delta has returned
        self.pooled = b""
        self._num_cached_tokens = 0
        self._tokenizer, self._packed = tokenizer, packed
        self._prompt_logprobs: Logprobs | None = None

    def output(self, delta: bool = False) -> RequestOutput:
        """All so far. With `delta`, only what no earlier call with `delta` has returned."""
        if self.error is not None:
            raise self.error
        if delta:
            self.unread_tokens = 0
        outputs = [choice.output(delta) for choice in self.choices if choice.changed or not delta]
        pooling = self.prompt.pooling
        return RequestOutput(
            self.name,
            self.prompt.text,
            self.prompt.prompt_token_ids,
            self._prompt_logprobs.take(delta) if self._prompt_logprobs else None,
            outputs,
            not self.unfinished,
            self._num_cached_tokens,
            final_vector(self.pooled, pooling) if pooling else None,
        )

    def start(self, started: Started) -> None:
        self._num_cached_tokens = started.num_cached_tokens
        if started.prompt_scores is not None:
            self._prompt_logprobs = Logprobs(self._tokenizer, self._packed)
            for scores in (None, *started.prompt_scores):
                self._prompt_logprobs.append(scores)


class _SequenceState:
    """One of a prompt's `n` sequences."""

    def __init__(
        self, index: int, prompt: ProcessedPrompt, tokenizer: Tokenizer | None, packed: bool
    ) -> None:
        self.index = index
        self.changed = False
        self.finish_reason: str | None = None
        self.num_tokens = 0
        self._params = prompt.params
        # A chat's parser gives the text too, since it alone knows where stop strings count.
        self._parser = prompt.parser() if prompt.parser and tokenizer else None
        self._detokenizer = None
        if tokenizer and not self._parser:
            self._detokenizer = Detokenizer(tokenizer, prompt.params, prompt.prompt_token_ids)
        self._pieces: list[str] = []
        self._parts: list[Answer] = []
        self._token_ids: list[int] = []
        self._undecoded: list[int] = []
        self._logprobs = None if prompt.params.logprobs is None else Logprobs(tokenizer, packed)
        self._cumulative_logprob = 0.0
        self._stop_reason: str | int | None = None

    def add(self, token_ids: list[int], finish_reason: str | None) -> None:
        self.changed = True
        self.finish_reason = finish_reason
        self._token_ids += token_ids
        self.num_tokens += len(token_ids)
        if finish_reason == "stop" and token_ids[-1] in self._params.stop_token_ids:
            self._stop_reason = token_ids[-1]
        if self._parser or self._detokenizer:
            self._undecoded += token_ids
            if finish_reason or self._params.stop or len(self._undecoded) >= _MOST_UNDECODED:
                self._decode()

    def _decode(self) -> None:
        token_ids, self._undecoded = self._undecoded, []
        if self._parser:
            self._parts.append(self._parser.add(token_ids, self.finish_reason))
            self._pieces.append(self._parts[-1].text)
        elif self._detokenizer:
            self._pieces.append(self._detokenizer.add(token_ids, self.finish_reason))
        if (reader := self._parser or self._detokenizer) and reader.stop_string is not None:
            self.finish_reason, self._stop_reason = "stop", reader.stop_string

    def add_logprobs(self, scores: TokenScores) -> None:
        assert self._logprobs is not None
        self._logprobs.append(scores)
        self._cumulative_logprob += scores.logprobs[0]

    def output(self, delta: bool) -> CompletionOutput:
        if self._undecoded:
            self._decode()
        text = "".join(self._pieces)
        output = CompletionOutput(
            self.index,
            text,
            self._token_ids.copy(),
            None if self._logprobs is None else self._cumulative_logprob,
            None if self._logprobs is None else self._logprobs.take(delta),
            self.finish_reason,
            self._stop_reason,
        )
        self._pieces = [] if delta else [text]
        if self._parser:
            parts = self._parts[0] if len(self._parts) == 1 else Answer.join(self._parts)
            self._parts = [] if delta else [parts]
            output.reasoning, output.content = parts.reasoning or None, parts.content
            output.tool_calls, output.parts = list(parts.tool_calls), list(parts.parts)
        if delta:
            self._token_ids, self.changed = [], False
        return output


class OutputProcessor:
    """Follows a client's steps, and tells each prompt's listener when it has news.

    The tokens gather in their state until they are pulled, so a slow reader queues nothing up.
    `on_end` hears of each prompt that ends, however it does.
    """

    def __init__(
        self,
        client: EngineClient,
        tokenizer: Tokenizer | None,
        on_end: Listener | None = None,
        pack_logprobs: bool = False,
    ) -> None:
        self._client = client
        self._tokenizer = tokenizer
        self._on_end = on_end
        self._pack_logprobs = pack_logprobs
        self._open: dict[int, tuple[RequestState, _SequenceState]] = {}  # by request id
        self._failure: EngineError | None = None
        client.subscribe(self._process)

    def __bool__(self) -> bool:
        return bool(self._open)

    def add(
        self, prompt: ProcessedPrompt, listener: Listener, index: int = 0, name: str = ""
    ) -> RequestState:
        """Call it before the prompt's requests are submitted."""
        if self._failure is not None:
            raise self._failure.copy()
        state = RequestState(prompt, self._tokenizer, listener, index, name, self._pack_logprobs)
        for request, choice in zip(prompt.requests, state.choices, strict=True):
            self._open[request.id] = state, choice
        return state

    @contextmanager
    def tracking(
        self, prompts: Sequence[ProcessedPrompt], listener: Listener
    ) -> Iterator[list[RequestState]]:
        """Adds the prompts. Leaving the block aborts those that are unfinished."""
        states = [self.add(prompt, listener, index) for index, prompt in enumerate(prompts)]
        try:
            yield states
        finally:
            for state in states:
                self.abort(state)

    def abort(self, state: RequestState) -> None:
        """Ends whatever is left of a prompt, with the reason "abort"."""
        for request in state.prompt.requests:
            if request.id in self._open:
                self._client.abort(request.id)
                self._extend(request.id, [], "abort")

    def fail(self, error: EngineError) -> None:
        """Ends every unfinished prompt, and all later ones, with this error."""
        self._failure = error
        for state in dict.fromkeys(state for state, _ in self._open.values()):
            state.error = error.copy()
            self.abort(state)
            state.listener(state)

    def close(self) -> None:
        """Aborts what is unfinished, and tells nobody."""
        self._client.unsubscribe(self._process)
        while self._open:
            self._client.abort(self._open.popitem()[0])

    def _process(self, steps: list[Stepped]) -> None:
        """The further behind this thread is, the more tokens each listener hears of at once."""
        changed: dict[RequestState, None] = {}
        for step in steps:
            update = step.update
            if update.request_ids or update.started or update.finished:
                self._apply(update, changed)
        for state in changed:
            state.listener(state)

    def _apply(self, update: StepUpdate, changed: dict[RequestState, None]) -> None:
        """Requests that have ended here are ignored."""
        open_ = self._open
        for started in update.started:
            if (found := open_.get(started.id)) and found[1].index == 0:
                found[0].start(started)
        ends = {finished.id: finished for finished in update.finished}
        request_ids = update.request_ids
        for index, (id_, token) in enumerate(zip(request_ids, update.token_ids, strict=True)):
            if found := open_.get(id_):
                state, choice = found
                changed[state] = None
                if scores := update.logprobs.get(index):
                    choice.add_logprobs(scores)
                if id_ in ends and request_ids[index + 1 : index + 2] != [id_]:  # its last token
                    self._finish(state, ends[id_], [token])
                else:
                    self._extend(id_, [token], None)
                    if choice.finish_reason and id_ not in ends:  # a stop string
                        self._client.abort(id_)
        for finished in update.finished:
            if found := open_.get(finished.id):
                changed[found[0]] = None
                self._finish(found[0], finished, finished.token_ids)

    def _finish(self, state: RequestState, finished: Finished, token_ids: list[int]) -> None:
        if (message := finished.error) is not None:
            param = finished.param
            state.error = RequestError(message, param) if param else ModelError(message)
        elif finished.reason == "abort" and state.prompt.pooling:  # there is no part of a vector
            state.error = EngineError("The engine was paused, which aborted this request. Retry.")
        state.pooled = finished.pooled or b""
        self._extend(finished.id, token_ids, finished.reason)
        if message is not None:
            self.abort(state)

    def _extend(self, request_id: int, token_ids: list[int], finish_reason: str | None) -> None:
        state, choice = self._open[request_id]
        choice.add(token_ids, finish_reason)
        state.unread_tokens += len(token_ids)
        if choice.finish_reason:
            del self._open[request_id]
            state.unfinished -= 1
            if self._on_end and not state.unfinished:
                self._on_end(state)
