"""A protocol's request to the engine's, within the server's limits. It runs on threads."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tokenjet.core.errors import RequestError
from tokenjet.core.messages import Adapter
from tokenjet.core.params import SamplingParams, StructuredOutputsParams
from tokenjet.core.settings import EngineSettings
from tokenjet.core.step import Limits
from tokenjet.engine.wire import frame
from tokenjet.frontend.inputs import InputProcessor, ProcessedPrompt, truncate
from tokenjet.server import limits
from tokenjet.server.limits import RequestLimits, check_limit
from tokenjet.server.protocols.base import GenerationRequest, ReplyContext
from tokenjet.server.store import KeyStore
from tokenjet.server.tokenizer import BoundedTokenizer
from tokenjet.source import ModelSource, source_of
from tokenjet.text import ChatFormat, ChatTurn, lark


@dataclass(frozen=True, slots=True)
class ModelText:
    """What can be loaded while the engine starts. Only `source` with skip_tokenizer_init."""

    source: ModelSource
    tokenizer: BoundedTokenizer | None = None
    chat_format: ChatFormat | None = None

    @classmethod
    def load(cls, settings: EngineSettings, *chat_options: Any) -> "ModelText":
        source = source_of(settings)
        if settings.skip_tokenizer_init:
            return cls(source)
        tokenizer = BoundedTokenizer(source.tokenizer_folder)
        chat_format = ChatFormat(tokenizer, *chat_options)
        with suppress(RequestError):  # or the first chat would wait for the template to compile
            chat_format.prepare([{"role": "user", "content": "Hi"}], SamplingParams())
        return cls(source, tokenizer, chat_format)


@dataclass(frozen=True, slots=True)
class Accepted:
    """A request's prompts, and their sequences ready to send."""

    prompts: list[ProcessedPrompt]
    frames: list[bytes]


class Inputs:
    """Threads may share it."""

    def __init__(
        self, text: ModelText, engine_limits: Limits, settings: EngineSettings, most: RequestLimits
    ) -> None:
        self.engine_limits = engine_limits
        self._text = text
        self._most = most
        self._defaults = text.source.sampling_defaults
        self._processor = InputProcessor(text.source, engine_limits, text.tokenizer, settings.seed)
        self._policy = settings.scheduling_policy
        if text.tokenizer is not None:
            text.tokenizer.max_model_len = engine_limits.max_model_len

    def accept(self, request: GenerationRequest, adapter: Adapter | None = None) -> Accepted:
        prompts, frames, size = [], [], limits.RequestSize(request.echo)
        for prompt in self._prompts(request, self._params(request)):
            prompt.prioritize(request.priority, self._policy)
            prompt.adapt(adapter)
            prompts.append(prompt)
            size.add_reply(
                prompt.params, len(prompt.prompt_token_ids), prompt.requests[0].max_tokens
            )
            for sequence in prompt.requests:
                if len(request.prompts) > 1:  # so that together they cannot crowd others out
                    sequence = msgspec.structs.replace(sequence, group=prompts[0].requests[0].id)
                frames.append(frame(sequence))
                size.add_bytes(len(frames[-1]), prompt.params.n)
        return Accepted(prompts, frames)

    def context(
        self,
        prompts: list[ProcessedPrompt],
        model: str,
        shows_cached_tokens: bool,
        store: KeyStore | None = None,
    ) -> ReplyContext:
        tokens = sum(len(prompt.prompt_token_ids) for prompt in prompts)
        return ReplyContext(
            model, self._text.tokenizer, prompts[0].params, tokens, shows_cached_tokens, store
        )

    def render(self, chat: Mapping[str, Any], params: SamplingParams) -> ChatTurn:
        self.need_tokenizer("messages")
        assert self._text.chat_format is not None
        tools_bytes = len(msgspec.json.encode(chat.get("tools")))
        check_limit("tools", tools_bytes, limits.TOOLS_BYTES, "bytes")
        return self._text.chat_format.prepare(params=params, **chat)

    def need_tokenizer(self, param: str) -> BoundedTokenizer:
        if self._text.tokenizer is None:
            raise RequestError(
                f"{param} needs the tokenizer, which --skip-tokenizer-init left out. Send token "
                "ids to /v1/completions, or start the server without that flag.",
                param,
            )
        return self._text.tokenizer

    def _params(self, request: GenerationRequest) -> SamplingParams:
        """Its `max_tokens` is None unless the request gave one: a default must fit the prompt."""
        self._most.check(request.sampling, len(request.prompts))
        given = {**self._defaults, "max_tokens": None, **request.sampling}
        if most := self._text.source.most_new_tokens:
            check_limit("min_tokens", given.get("min_tokens", 0), most, "tokens")
            given["max_tokens"] = given["max_tokens"] and min(given["max_tokens"], most)
        return SamplingParams(
            **given,
            structured_outputs=None
            if request.constraint is None
            else _structured(request.constraint),
        )

    def _prompts(
        self, request: GenerationRequest, params: SamplingParams
    ) -> Iterator[ProcessedPrompt]:
        if request.chat is not None:
            turn = self.render(request.chat, params)
            token_ids, params = self._fit(turn.prompt_token_ids, turn.params, request)
            turn = replace(turn, prompt_token_ids=token_ids, params=params)
            yield self._processor.turn(turn, True, request.cache_salt)
        for index, prompt in enumerate(request.prompts):
            try:
                yield self._prompt(prompt, params, request)
            except RequestError as error:
                name = request.field_names.get("prompt", "prompt")
                where = f"{name}[{index}]: " if len(request.prompts) > 1 else ""
                raise type(error)(f"{where}{error}", error.param) from None

    def _prompt(
        self, prompt: str | list[int], params: SamplingParams, request: GenerationRequest
    ) -> ProcessedPrompt:
        if request.pooling is not None:
            kind = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            salted = {kind: prompt, "cache_salt": request.cache_salt}
            return self._processor.embedding(salted, request.pooling, request.add_special_tokens)
        if isinstance(prompt, str):
            special = request.add_special_tokens
            whole = self.need_tokenizer("prompt").encode(prompt, special) if prompt else []
        else:
            whole = prompt
        token_ids, params = self._fit(whole, params, request)
        given = {
            "prompt": prompt if isinstance(prompt, str) and token_ids is whole else None,
            "prompt_token_ids": token_ids,
            "cache_salt": request.cache_salt,
        }
        return self._processor.prompt(given, params, stream=True)

    def _fit(
        self, token_ids: list[int], params: SamplingParams, request: GenerationRequest
    ) -> tuple[list[int], SamplingParams]:
        """Truncates the prompt if asked to, and gives `max_tokens` a default that fits."""
        context, kept = self.engine_limits.max_model_len, request.truncate_prompt_tokens
        if kept is not None and kept < 1 and kept != -1:
            raise RequestError(
                f"truncate_prompt_tokens must be positive, or -1 for as many as fit, not {kept}.",
                "truncate_prompt_tokens",
            )
        if kept is not None:
            token_ids = truncate(token_ids, kept, params, context)
        room = context - len(token_ids)
        if params.max_tokens is not None:
            overruns = request.stop_at_context and params.max_tokens > room
            return token_ids, replace(params, max_tokens=None) if overruns else params
        wanted = self._defaults.get("max_tokens", request.default_max_tokens) or room
        if params.logprobs is not None:
            prompts = len(request.prompts) or 1
            wanted = min(wanted, limits.most_scored_tokens(params, len(token_ids), prompts))
        wanted = max(wanted, params.min_tokens, 1)
        return token_ids, replace(params, max_tokens=wanted) if wanted < room else params


def _structured(given: Mapping[str, Any]) -> StructuredOutputsParams:
    constraint = dict(given)
    size = sum(len(msgspec.json.encode(value)) for value in given.values() if value is not None)
    check_limit("structured_outputs", size, limits.SCHEMA_BYTES, "bytes")
    if isinstance(constraint.get("json"), dict | bool):
        # As text, since MessagePack cannot carry every number that a schema may hold.
        constraint["json"] = msgspec.json.encode(constraint["json"]).decode()
    if isinstance(constraint.get("grammar"), str) and constraint["grammar"]:
        # Converting GBNF is Python, which in the engine's process would slow every step.
        constraint["grammar"] = lark.user_grammar(constraint["grammar"])
    return StructuredOutputsParams(**constraint)
