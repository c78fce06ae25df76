"""The requests' fields. Null means absent, and a field that is not listed is ignored."""

from typing import Any

from msgspec import Struct

from tokenjet.core.errors import RequestError


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(Struct):
    schema: dict[str, Any] | bool | None = None


class ResponseFormat(Struct):
    type: str
    json_schema: JsonSchemaFormat | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put it


class StructuredOutputs(Struct):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: Any = None
    disable_additional_properties: Any = None


class Fields(Struct):
    model: str | None = None


class GenerationFields(Fields):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    cache_salt: str | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    # Known only to be refused.
    best_of: int | None = None
    use_beam_search: Any = None
    length_penalty: Any = None
    bad_words: Any = None
    allowed_token_ids: Any = None
    logits_processors: Any = None
    guided_whitespace_pattern: Any = None
    structural_tag: Any = None
    priority: Any = None
    kv_transfer_params: Any = None


class CompletionFields(GenerationFields):
    prompt: str | list[int | str | list[int]] | None = None
    logprobs: int | bool | None = None
    suffix: Any = None
    prompt_embeds: Any = None


class ChatFields(GenerationFields):
    messages: Any = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[Any] | None = None
    chat_template: Any = None
    functions: Any = None
    function_call: Any = None
    modalities: Any = None
    audio: Any = None
    web_search_options: Any = None


class TokenizeFields(ChatFields):
    prompt: str | None = None
    return_token_strs: bool | None = None


class DetokenizeFields(Fields):
    tokens: list[int] | None = None


_LEAVE_OUT = "Leave it out."
# For each field: the values that ask for nothing, and what to do in its place.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "use_beam_search": ((False,), "Sample with n."),
    "length_penalty": ((1,), _LEAVE_OUT),
    "bad_words": (([],), "Ban tokens with a logit_bias of -100."),
    "allowed_token_ids": ((), "Use structured_outputs, or a logit_bias of 100."),
    "logits_processors": (([],), _LEAVE_OUT),
    "guided_whitespace_pattern": ((), _LEAVE_OUT),
    "whitespace_pattern": ((), _LEAVE_OUT),
    "disable_any_whitespace": ((False,), _LEAVE_OUT),
    "disable_additional_properties": ((False,), "Set additionalProperties in the schema."),
    "structural_tag": ((), "Use tools, or a grammar."),
    "priority": ((0,), "Requests run in order of arrival. Leave it out."),
    "kv_transfer_params": (({},), _LEAVE_OUT),
    "suffix": (("",), "Write the model's fill-in-the-middle tokens in the prompt."),
    "prompt_embeds": ((), "Send text or token ids."),
    "chat_template": ((), "Start the server with --chat-template."),
    "functions": (([],), "Use tools."),
    "function_call": (("none",), "Use tool_choice."),
    "modalities": (([], ["text"]), "This server writes only text."),
    "audio": ((), "This server writes only text."),
    "web_search_options": ((), "Offer a search function in tools."),
}


def refuse_unsupported(fields: Struct, path: str = "") -> None:
    for name, (harmless, remedy) in _UNSUPPORTED.items():
        if (value := getattr(fields, name, None)) is not None and value not in harmless:
            raise RequestError(f"{path}{name} is not supported. {remedy}", path + name)
