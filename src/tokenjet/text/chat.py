"""A chat request to a prompt, its sampling settings, and a parser for each of its outputs."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

from tokenjet.core.errors import RequestError, SettingError
from tokenjet.core.params import SamplingParams, StructuredOutputsParams
from tokenjet.text import lark
from tokenjet.text.controls import ControlTokens, EncodedPrompt, Quoter
from tokenjet.text.deepseek_calls import DeepSeekV3, DeepSeekV31
from tokenjet.text.dialect import Dialect, Opening
from tokenjet.text.glm_calls import Glm45, Glm47
from tokenjet.text.harmony import Harmony
from tokenjet.text.harmony_prompt import HarmonyPrompt
from tokenjet.text.history import Chat, fit
from tokenjet.text.keyword_calls import Gemma4, Pythonic
from tokenjet.text.messages import normalize_messages, normalize_tools
from tokenjet.text.parser import OutputParser
from tokenjet.text.strict import compile_inputs, compile_schemas
from tokenjet.text.tagged import Tagged
from tokenjet.text.template import ChatTemplate, TemplateRefusedError, check_variables
from tokenjet.text.tokenizer import Tokenizer
from tokenjet.text.tool_choice import ToolChoice
from tokenjet.text.tool_formats import Hermes, Llama3, Mistral, ToolFormat
from tokenjet.text.xml_format import QwenXml

T = TypeVar("T")

_CACHED_TOOL_SETS = 32
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_PROBE = [{"role": "user", "content": "Hi"}]
_THINK = ("<think>", "</think>")
_MISTRAL_THINK = ("[THINK]", "[/THINK]")
_GEMMA_THINK = ("<|channel>", "<channel|>", "thought")
# By vLLM's names. None is Harmony, which covers both reasoning and tools.
_TOOL_FORMATS: dict[str, type[ToolFormat] | None] = {
    "hermes": Hermes,
    "qwen3_coder": QwenXml,
    "qwen3_xml": QwenXml,
    "glm45": Glm45,
    "glm47": Glm47,
    "deepseek_v3": DeepSeekV3,
    "deepseek_v31": DeepSeekV31,
    "llama3_json": Llama3,
    "llama4_json": Llama3,
    "mistral": Mistral,
    "gemma4": Gemma4,
    "pythonic": Pythonic,
    "llama4_pythonic": Pythonic,
    "openai": None,
}
_THINK_TAGS: dict[str, tuple[str, ...] | None] = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "glm45": _THINK,
    "glm47": _THINK,
    "mistral": _MISTRAL_THINK,
    "gemma4": _GEMMA_THINK,
    "openai_gptoss": None,
}
TOOL_CALL_PARSERS = tuple(_TOOL_FORMATS)
REASONING_PARSERS = tuple(_THINK_TAGS)


@dataclass(frozen=True, slots=True)
class ChatTurn:
    """Generate from `prompt_token_ids` with `params`, and give each output a new `parser()`."""

    prompt: str
    prompt_token_ids: list[int]
    params: SamplingParams  # the request's, with the format's grammar and end tokens
    parser: Callable[[], OutputParser]


class ChatFormat:
    """How one model chats. The template decides, unless a parser is named. Threads may share it.

    `chat_template` is a template's text or path, in place of the model's own.
    `default_variables` are its variables where a request does not set them.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_template: str | os.PathLike[str] | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        default_variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, chat_template)
        self._default_variables = self._with_aliases(check_variables(default_variables))
        self._dialect = _choose_dialect(
            tokenizer, self.template, tool_call_parser, reasoning_parser
        )
        self._compile_schemas = lru_cache(_CACHED_TOOL_SETS)(compile_schemas)
        self._compile_inputs = lru_cache(_CACHED_TOOL_SETS)(compile_inputs)

    def prepare(
        self,
        messages: Any,
        params: SamplingParams,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        input_grammars: Mapping[str, str] | None = None,
        reasoning_effort: str | None = None,
        thinking_budget: int | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> ChatTurn:
        """Take the fields of OpenAI's request as JSON gives them. A bad one is a `RequestError`.

        `input_grammars` has, by a tool's name, the Lark grammar that its argument `input` must fit.
        """
        choice = ToolChoice.read(tool_choice, normalize_tools(tools))
        if choice.required and continue_final_message:
            raise RequestError(
                "A tool call cannot be forced in a message that is being continued. Leave out "
                "tool_choice or continue_final_message.",
                "tool_choice",
            )
        variables = self._with_aliases(check_variables(chat_template_kwargs))
        if reasoning_effort is not None:
            variables = self._effort_variables(str(reasoning_effort)) | variables
        generates = add_generation_prompt and not continue_final_message
        variables = self._default_variables | {"add_generation_prompt": generates} | variables
        if variables.get("reasoning_effort") in _EFFORTS:
            variables["reasoning_effort"] = self._nearest_effort(variables)
        history = normalize_messages(messages, self._takes_text_arguments)
        encoded = self._encode(Chat(history, choice.offered), variables, continue_final_message)
        prompt, token_ids = encoded.text, encoded.token_ids

        if thinking_budget and params.max_tokens and thinking_budget >= params.max_tokens - 1:
            thinking_budget = None  # no answer could follow it, so spare each token its mask
        continued = history[-1]["content"] if continue_final_message else None
        opening = Opening(prompt, continued, thinking_budget)
        # A model that never learnt tools would not know when to stop calling.
        form = self._dialect.tool_text
        learnt = self.template.mentions("tools") or bool(form and form.native)
        several = parallel_tool_calls and not choice.named and learnt
        structured, arguments = params.structured_outputs, {}
        binds = structured is not None or choice.required or choice.binds
        if binds or thinking_budget:
            content = None if choice.required else _content(structured)
            free = dict.fromkeys(choice.parameters(), lark.ANY_TEXT)
            arguments = choice.argument_expressions() if binds else free
            if grammar := self._dialect.grammar(opening, content, arguments, several):
                structured = StructuredOutputsParams(grammar=grammar)
                params = replace(params, structured_outputs=structured)
        # Where a call is required, the grammar leaves no other text in which to find one.
        strict = tuple((n, arguments.get(n)) for n in choice.strict_names if not choice.required)
        checks = self._compile_schemas(strict) if strict else {}
        if input_grammars:
            checks = {**checks, **self._compile_inputs(tuple(input_grammars.items()))}
        if self._dialect.end_token_ids and not params.ignore_eos:
            ends = (*params.stop_token_ids, *self._dialect.end_token_ids)
            params = replace(params, stop_token_ids=ends)
        parser = partial(
            OutputParser,
            self._tokenizer,
            self._dialect,
            params,
            token_ids,
            opening,
            choice.parameters(),
            checks,
            parallel_tool_calls,
        )
        return ChatTurn(prompt, token_ids, params, parser)

    def _with_aliases(self, variables: dict[str, Any]) -> dict[str, Any]:
        """DeepSeek-V3.1's template has another name for `enable_thinking`."""
        if "enable_thinking" in variables and self.template.mentions("not thinking is defined"):
            return {"thinking": variables["enable_thinking"]} | variables
        return variables

    def _effort_variables(self, effort: str) -> dict[str, Any]:
        variables = self._with_aliases(self._dialect.effort_variables(effort))
        reasons = any(map(self.template.mentions, (*_THINK, *_MISTRAL_THINK)))
        if any(map(self.template.mentions, variables)) or (effort == "none" and not reasons):
            return variables
        raise RequestError(
            "This model's chat template has no setting for reasoning_effort. Leave it out.",
            "reasoning_effort",
        )

    def _nearest_effort(self, variables: dict[str, Any]) -> str:
        """Templates refuse all but their own few efforts, and agents do not know which."""
        asked = _EFFORTS.index(effort := variables["reasoning_effort"])
        if not self.template.mentions("reasoning_effort"):
            return effort
        efforts = sorted(_EFFORTS[::-1], key=lambda other: abs(_EFFORTS.index(other) - asked))
        if variables.get("enable_thinking") is False:
            efforts.insert(1, "none")
        for other in efforts:
            with suppress(TemplateRefusedError):
                self.template.fill(_PROBE, [], variables | {"reasoning_effort": other}, False)
                return other
        return effort

    @cached_property
    def _takes_text_arguments(self) -> bool:
        """DeepSeek's templates refuse an object. The first ones also garble a second call."""
        if not ((form := self._dialect.tool_text) and form.native):
            return False
        call = {"function": {"name": "f", "arguments": {}}}
        turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
        with suppress(RequestError):
            prompt = self.template.fill(normalize_messages(_PROBE + turn * 2, True), [], {}, False)
            return prompt.count(form.calls([call])) == 2
        return False

    @cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, self.template.mentions)

    def _encode(self, chat: Chat, variables: dict[str, Any], continued: bool) -> EncodedPrompt:
        """A prompt that holds all of the chat, and no control token but the template's."""
        if variables.get("documents") and not self.template.mentions("documents"):
            raise RequestError(
                "The chat template never shows documents. Put their text in a message.", "documents"
            )
        quoter, harmony = Quoter(self._controls), HarmonyPrompt()
        variables = quoter.data(variables)
        chat = Chat([quoter.message(message) for message in chat.messages], quoter.data(chat.tools))
        if isinstance(self._dialect, Harmony):
            chat = harmony.prepare(chat)
        chat = Chat(self._dialect.adapt(chat.messages, chat.tools), chat.tools)

        def render(chat: Chat) -> str:
            return self.template.fill(chat.messages, chat.tools, variables, continued)

        chat = fit(chat, render, self._dialect.tool_text, bool(variables["add_generation_prompt"]))
        return quoter.encode(harmony.finish(render(chat)))


def _content(structured: StructuredOutputsParams | None) -> str:
    return lark.ANY_TEXT if structured is None else lark.constraint(structured)


def _choose_dialect(
    tokenizer: Tokenizer, template: ChatTemplate, tool_parser: str | None, think_parser: str | None
) -> Dialect:
    if template.mentions("<|channel|>") and tokenizer.added_token_id("<|channel|>") is not None:
        tool_parser, think_parser = tool_parser or "openai", think_parser or "openai_gptoss"
    if not tool_parser:
        if template.mentions("[TOOL_CALLS]"):
            tool_parser = "mistral"
        elif template.mentions("<parameter="):
            tool_parser = "qwen3_coder"
        elif template.mentions("<arg_key>"):
            tool_parser = "glm47" if template.mentions("</arg_key><arg_value>") else "glm45"
        elif template.mentions("<|tool_call>"):
            tool_parser = "gemma4"
        elif template.mentions("[func_name1("):  # the example in Meta's prompt for this form
            tool_parser = "pythonic"
        elif template.mentions("tool▁calls▁begin"):
            tool_parser = "deepseek_v3" if template.mentions("```json") else "deepseek_v31"
        elif template.mentions("<|start_header_id|>") and not template.mentions("<tool_call>"):
            tool_parser = "llama3_json"
        else:
            tool_parser = "hermes"
    tool_format = _look_up(_TOOL_FORMATS, tool_parser, "tool_call_parser")

    tags: tuple[str, ...] | None
    if think_parser:
        tags = _look_up(_THINK_TAGS, think_parser, "reasoning_parser")
    else:
        every = _THINK, _MISTRAL_THINK, _GEMMA_THINK
        known = [own for own in every if any(map(template.mentions, own[:2]))]
        tags = known[0] if known else ()
    if tool_format is None or tags is None:
        return Harmony(tokenizer)
    return Tagged(tokenizer, tags, tool_format)


def _look_up(table: Mapping[str, T], name: str, setting: str) -> T:
    if name not in table:
        raise SettingError(
            f"{setting}={name!r} is not supported. Use one of {', '.join(table)}, or leave it "
            "out to follow the chat template."
        )
    return table[name]
