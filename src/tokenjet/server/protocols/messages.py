"""Anthropic's /v1/messages."""

import uuid
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from tokenjet.core.errors import RequestError
from tokenjet.server.errors import ApiError
from tokenjet.server.protocols.base import GenerationRequest, Json, ReplyContext
from tokenjet.server.protocols.parts import (
    NOT_TEXT,
    Conversation,
    OpenPart,
    PartsBody,
    PartsProtocol,
    check_runnable,
    function_tool,
    paragraphs,
    reasoning_variables,
    required,
    unsupported,
)

# Claude Code's first system block. It differs between requests, so no prefix would ever be shared.
_BILLING_HEADER = "x-anthropic-billing-header:"
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Block(Struct):
    """The fields of all the types that are read."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Tool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None

    @property
    def about(self) -> str:
        examples = (msgspec.json.encode(each).decode() for each in self.input_examples or ())
        return paragraphs([self.description, *(f"Example input: {each}" for each in examples)])


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: Format | None = None
    task_budget: Any = None


class Typed(Struct):
    type: str


class ContextManagement(Struct):
    edits: list[Typed] | None = None


class MessagesBody(PartsBody):
    messages: list[Message] | None = None
    system: str | list[Block] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # where the beta had it
    mcp_servers: list[Any] | None = None
    context_management: ContextManagement | None = None
    thread: Typed | None = None

    @property
    def thinks(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    def chat(self) -> Json:
        if not self.messages:
            raise RequestError("messages must be a non-empty list.", "messages")
        self._refuse_unsupported()
        conversation = Conversation()
        for index, block in enumerate(_blocks(self.system)):
            _add(conversation, "system", block, f"system[{index}]")
        for place, given in enumerate(self.messages):
            for index, block in enumerate(_blocks(given.content)):
                _add(conversation, given.role, block, f"messages[{place}].content[{index}]")
        messages, choice = conversation.messages(), self.tool_choice or ToolChoice()
        last = messages[-1] if messages and self.messages[-1].role == "assistant" else {}
        effort = (self.output_config or OutputConfig()).effort
        variables = reasoning_variables(effort if self.thinks else "none", "output_config.effort")
        forms = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        budget = self.thinking and self.thinking.budget_tokens
        return {
            "messages": messages,
            "tools": _tools(self.tools or []),
            "tool_choice": forms.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking_budget": budget if self.thinks else None,
            "continue_final_message": bool(last.get("content")) and "tool_calls" not in last,
            "chat_template_kwargs": {"enable_thinking": self.thinks} | variables,
        }

    def _refuse_unsupported(self) -> None:
        budget = self.output_config and self.output_config.task_budget
        continues = self.thread and self.thread.type != "create"
        for name, asked, remedy in (
            ("mcp_servers", self.mcp_servers, "Connect to them in the client, and use tools."),
            ("output_config.task_budget", budget, "Use max_tokens."),
            ("thread", continues, "Send the whole conversation in messages."),
        ):
            if asked:
                raise RequestError(f"{name} is not supported. {remedy}", name)
        for edit in (self.context_management or ContextManagement()).edits or ():
            # The template decides which reasoning is shown. Claude Code knows the error's words.
            if not edit.type.startswith("clear_thinking"):
                raise RequestError(
                    f"tokenjet does not support the {edit.type[:40]!r} context management "
                    "strategy. Shorten the conversation in the client.",
                    "context_management",
                )


def _blocks(content: str | list[Block] | None) -> list[Block]:
    return content if isinstance(content, list) else [Block("text", content or "")]


def _add(conversation: Conversation, role: str, block: Block, where: str) -> None:
    match role, block.type:
        case "system", "text" if (text := block.text or "").startswith(_BILLING_HEADER):
            conversation.text(role, text.partition("\n")[2].lstrip())
        case _, "text":
            conversation.text(role, block.text or "")
        case "assistant", "thinking" | "redacted_thinking":
            conversation.reasoning(block.thinking or "")
        case "assistant", "tool_use":
            id_, name = required(block.id, f"{where}.id"), required(block.name, f"{where}.name")
            conversation.call(id_, name, block.input or {})
        case "user", "tool_result":
            texts = [_result_text(part) for part in _blocks(block.content)]
            text = "Error: " * bool(block.is_error) + paragraphs(texts)
            conversation.result(required(block.tool_use_id, f"{where}.tool_use_id"), text)
        case _:
            raise unsupported(where, block.type)


def _result_text(block: Block) -> str | None:
    if block.type == "search_result":
        return paragraphs([part.text for part in _blocks(block.content)])
    return {"text": block.text, "tool_reference": block.tool_name}.get(block.type, NOT_TEXT)


def _tools(given: list[Tool]) -> list[Json]:
    tools = [
        function_tool(
            required(tool.name, f"tools[{index}].name"),
            tool.about,
            tool.input_schema,
            tool.strict,
        )
        for index, tool in enumerate(given)
        if tool.type in (None, "custom") or tool.input_schema
    ]
    check_runnable(tools, [tool.type for tool in given])
    return tools


class Messages(PartsProtocol[MessagesBody]):
    body_type = MessagesBody

    def __init__(self, body: MessagesBody, context: ReplyContext) -> None:
        super().__init__(body, context)
        self.shows_reasoning = body.thinks  # otherwise clients take the first block for the text
        self._id = f"msg_{uuid.uuid4().hex}"
        self._called = False
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    @classmethod
    def api_key(cls, headers: Mapping[str, str]) -> str:
        return super().api_key(headers) or headers.get("x-api-key", "").strip()

    @classmethod
    def request(cls, body: MessagesBody) -> GenerationRequest:
        if body.tool_choice and body.tool_choice.type == "tool":
            required(body.tool_choice.name, "tool_choice.name")
        shape = (body.output_config or OutputConfig()).format or body.output_format
        names = {"prompt": "messages", "structured_outputs": "output_config" if shape else "tools"}
        names["thinking_budget"], sampling = "thinking.budget_tokens", {}
        if body.stop_sequences:
            sampling["stop"], names["stop"] = body.stop_sequences, "stop_sequences"
        constraint = {"json": shape.schema} if shape else None
        return body.chat_request(body.chat(), sampling, constraint, names)

    @classmethod
    def error_body(cls, error: ApiError) -> bytes:
        other = "api_error" if error.status >= 500 else "invalid_request_error"
        # The words by which clients know to compact a conversation.
        opening = "prompt is too long. " * (error.code == "context_length_exceeded")
        fields = {"type": _ERROR_TYPES.get(error.status, other), "message": f"{opening}{error}"}
        return msgspec.json.encode({"type": "error", "error": fields})

    def _begin(self) -> None:
        self._send("message_start", message=self._reply())

    def _open(self, part: OpenPart) -> None:
        self._send("content_block_start", index=part.index, content_block=_block(part))

    def _extend(self, part: OpenPart, text: str) -> None:
        kind, key = _DELTAS[part.kind]
        self._send("content_block_delta", index=part.index, delta={"type": kind, key: text})

    def _close(self, part: OpenPart) -> Json:
        block = _block(part)
        if part.kind == "call":
            self._called = part.complete
        elif part.kind == "reasoning":  # clients drop thinking that has no signature
            block["signature"] = signature = uuid.uuid4().hex
            delta = {"type": "signature_delta", "signature": signature}
            self._send("content_block_delta", index=part.index, delta=delta)
        self._send("content_block_stop", index=part.index)
        return block

    def _end(self) -> None:
        assert self.last is not None
        if self.last.finish_reason == "abort":
            self._stop["stop_reason"] = "pause_turn"
        elif self.last.finish_reason != "stop":
            self._stop["stop_reason"] = "max_tokens"
        elif isinstance(self.last.stop_reason, str):
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_reason}
        else:
            self._stop["stop_reason"] = "tool_use" if self._called else "end_turn"
        self._send("message_delta", delta=self._stop, usage=self._usage())
        self._send("message_stop")

    def _reply(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.context.model,
            "content": self.parts,
            **self._stop,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        cached = self.cached_tokens or 0
        return {
            "input_tokens": self.context.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self.completion_tokens,
        }


def _block(part: OpenPart) -> Json:
    if part.kind == "content":
        return {"type": "text", "text": part.text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    try:
        arguments = msgspec.json.decode(part.text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):  # none yet, or cut short
        arguments = {}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}
