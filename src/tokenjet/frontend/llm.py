"""`LLM` answers a batch of prompts, from an engine that runs in the caller's thread."""

import itertools
import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from tokenjet.core.errors import EngineError, RequestError
from tokenjet.core.lora import LoRARequest
from tokenjet.core.messages import Adapter
from tokenjet.core.outputs import EmbeddingOutput, EmbeddingRequestOutput, RequestOutput
from tokenjet.core.params import PoolingParams, SamplingParams
from tokenjet.engine.client import InprocClient
from tokenjet.frontend.adapters import AdapterRegistry
from tokenjet.frontend.base import BaseLLM
from tokenjet.frontend.inputs import ProcessedPrompt, Prompt
from tokenjet.frontend.outputs import OutputProcessor, RequestState
from tokenjet.frontend.progress import progress_bar
from tokenjet.frontend.training import Control

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Conversation = Sequence[Mapping[str, Any]]

_NOTHING = nullcontext()


class LLM(BaseLLM, Control, AbstractContextManager["LLM"]):
    """Loads `model`, a hub id or a folder, and generates in the caller's process.

    The settings are the fields of `EngineSettings`, which have vLLM's names and meanings.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._client = InprocClient(self._start(model, settings))
        self._adapters = AdapterRegistry(self._client, self.settings)
        self._names = map(str, itertools.count())
        self._lock = threading.RLock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Loras = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: a string, or {"prompt_token_ids": ids}.

        `sampling_params` and `lora_request` are one for all, or one each. The results are in the
        prompts' order. A bad prompt refuses the whole call, with a `ValueError` that names it.
        If one fails while it runs, the others finish, and the error holds their `outputs`.
        """
        batch, prepare = _prompts(prompts), self.input_processor.prompt
        return self._collect(prepare, batch, sampling_params, use_tqdm, lora_request, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        lora_request: Loras = None,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of several, through the model's chat template.

        `chat_template` is another, as text or a file. `continue_final_message` goes on from
        the last message, in place of starting a new one.
        """
        batch = _listed(messages, "messages")
        if not batch or not isinstance(batch[0], list | tuple):
            batch = [batch]
        inputs = self.input_processor
        prepare = partial(
            inputs.chat,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            chat_format=None if chat_template is None else inputs.format_with(chat_template),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self._collect(prepare, batch, sampling_params, use_tqdm, lora_request)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
    ) -> list[EmbeddingRequestOutput]:
        """Each prompt's vector, from a model that was started with `runner="pooling"`."""
        batch = _prompts(prompts)

        def prepare(prompt: Prompt, params: PoolingParams) -> ProcessedPrompt:
            if truncate_prompt_tokens is not None and isinstance(params, PoolingParams):
                params = replace(params, truncate_prompt_tokens=truncate_prompt_tokens)
            return self.input_processor.embedding(prompt, params)

        params = pooling_params or PoolingParams()
        return self._collect(prepare, batch, params, use_tqdm, lora_request, read=_embedding_output)

    def close(self) -> None:
        """Frees the weights and the KV cache."""
        with self._lock:
            self._client.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self, prompts: Iterable[ProcessedPrompt | None], lazily: bool = False
    ) -> Generator[RequestState, None, None]:
        """Yields a prompt's state whenever it changes: once, unless the prompt streams.

        The first step starts as soon as it is full, and `prompts` is read to its end while that
        runs. With `lazily`, it is read only until as many requests wait as a step can admit.
        A None in it means that no prompt is ready yet, and ends the run if none is open.
        If `prompts` raises, or the generator is closed, nothing is left running.
        """
        client, limits = self._client, self.input_processor.limits
        max_waiting = limits.max_num_seqs if lazily else math.inf
        unfilled = math.inf if lazily else limits.max_num_batched_tokens
        unread, indices, waiting = iter(prompts), itertools.count(), 0
        changed: list[RequestState] = []
        with self._lock:
            client.check()
            if obstacle := client.core.readiness.obstacle:
                raise EngineError(obstacle)
            outputs = OutputProcessor(client, self.input_processor.tokenizer)
            try:
                while True:
                    while (waiting < max_waiting or not outputs) and (prompt := next(unread, None)):
                        if unfilled <= 0:
                            client.step()
                            unfilled = math.inf
                        outputs.add(prompt, changed.append, next(indices), next(self._names))
                        client.submit(prompt.requests)
                        unfilled -= len(prompt.prompt_token_ids)
                        waiting += len(prompt.requests)
                    if not changed:
                        if not outputs:
                            return
                        waiting = client.step().stats.waiting
                    yield from changed
                    changed.clear()
            finally:
                try:
                    client.recover()
                finally:
                    outputs.close()

    def _call(self, method: str, *args: Any) -> Any:
        with self._lock:
            try:
                return self._client.call(method, *args).result()
            finally:
                self._client.recover()

    def _collect(
        self,
        prepare: Callable[..., ProcessedPrompt],
        batch: list[Any],
        params: Params | PoolingParams | Sequence[PoolingParams],
        use_tqdm: bool,
        loras: Loras,
        priority: Sequence[int] | None = None,
        read: Callable[[RequestOutput], Any] = lambda output: output,
    ) -> list[Any]:
        if isinstance(params, (list, tuple)):
            each = _one_each([*map(self._snapshot, params)], batch, "sampling_params")
        else:
            each = [self._snapshot(params)] * len(batch)
        priorities = () if priority is None else _one_each(priority, batch, "priority")
        chosen: list[Any] = [loras] * len(batch)
        if isinstance(loras, (list, tuple)):
            chosen = _one_each(loras, batch, "lora_request")
        held = None if loras is None else ExitStack()
        adapters: dict[str, Adapter | None] = {}  # by the request for it, which may be of any type

        def prompts() -> Iterator[ProcessedPrompt]:
            for index, (item, item_params) in enumerate(zip(batch, each, strict=True)):
                try:
                    prompt = prepare(item, item_params)
                    if held and (lora := chosen[index]) is not None:
                        if (key := repr(lora)) not in adapters:
                            adapters[key] = held.enter_context(self._adapters.requested(lora))
                        prompt.adapt(adapters[key])
                    if priorities:
                        prompt.prioritize(priorities[index], self.settings.scheduling_policy)
                    yield prompt
                except RequestError as error:
                    raise _numbered(error, index, len(batch)) from None

        outputs: dict[int, Any] = {}
        errors: dict[int, Exception] = {}
        bar = progress_bar(len(batch)) if use_tqdm and batch else _NOTHING
        with self._lock, held or _NOTHING, bar as advance, closing(self.run(prompts())) as changes:
            for state in changes:
                if state.error is not None:
                    errors[state.index] = _numbered(state.error, state.index, len(batch))
                    refused = isinstance(state.error, RequestError) and not state.unread_tokens
                    if refused and not outputs:
                        break  # a grammar that does not compile, found before any work is lost
                elif not state.unfinished:
                    outputs[state.index] = read(output := state.output())
                    if advance:
                        advance(sum(len(choice.token_ids) for choice in output.outputs))
        if errors:
            error: Any = errors[min(errors)]
            error.outputs = [outputs.get(index) for index in range(len(batch))]
            raise error
        return [outputs[index] for index in range(len(batch))]


def _one_each(items: Any, batch: list[Any], param: str) -> list[Any]:
    if len(listed := _listed(items, param)) != len(batch):
        message = f"There are {len(batch)} prompts and {len(listed)} {param}. Give one for each."
        raise RequestError(message, param)
    return listed


def _embedding_output(output: RequestOutput) -> EmbeddingRequestOutput:
    assert output.embedding is not None
    vector = EmbeddingOutput(output.embedding.tolist())
    return EmbeddingRequestOutput(
        output.request_id, vector, output.prompt_token_ids, output.num_cached_tokens
    )


def _prompts(given: Prompt | Sequence[Prompt]) -> list[Any]:
    alone = type(given) is not list and isinstance(given, str | Mapping)
    return [given] if alone else _listed(given, "prompts")


def _listed(items: Any, param: str) -> list[Any]:
    if type(items) is list:
        return items.copy()
    if isinstance(items, str | bytes | Mapping) or not hasattr(items, "__iter__"):
        raise RequestError(f"{param} must be a list, not a {type(items).__name__}.", param)
    return list(items)


def _numbered(error: Exception, index: int, count: int) -> Exception:
    if count > 1:
        error.args = (f"Prompt at index {index}: {error}",)
    return error
