"""The body of /v1/responses: its items and tools, as a chat's messages and functions."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from tokenjet.core.errors import RequestError
from tokenjet.server.protocols.base import Json
from tokenjet.server.protocols.parts import (
    NOT_TEXT,
    Conversation,
    PartsBody,
    check_runnable,
    function_tool,
    paragraphs,
    reasoning_variables,
    required,
    unsupported,
)

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
# No open model has a setting for it, and Codex asks for "low" under some names of models.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class Content(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Tool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    tools: "list[Tool] | None" = None  # in a namespace

    def grammar(self, syntax: str) -> str | None:
        if not self.format or self.format.type == "text":
            return None
        if required(self.format.syntax, "tools[].format.syntax") != syntax:
            return None
        return required(self.format.definition, "tools[].format.definition")


class Item(Struct, omit_defaults=True):
    """The fields of all the types that are read."""

    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[Content] | None = None
    summary: list[Content] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[Content] | None = None
    tools: list[Tool] | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


class Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class Text(Struct, omit_defaults=True):
    format: Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Struct):
    effort: str | None = None


class Offered(NamedTuple):
    """A tool that the client runs."""

    tool: Tool
    namespace: Tool | None


class ResponsesBody(PartsBody):
    input: str | list[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: int | None = None
    tools: list[Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    metadata: dict[str, Any] | None = None
    include: list[str] | None = None
    truncation: str | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item("message", role="user", content=self.input)]
        return self.input or []

    def offered(self) -> dict[str, Offered]:
        """By the name that the model sees."""
        added = [tool for item in self.items for tool in item.tools or ()]
        given = (self.tools or []) + added
        offered = {
            _flat_name(namespace.name if namespace else None, tool.name): Offered(tool, namespace)
            for tool, namespace in _leaves(given)
            if tool.type in ("function", "custom")
        }
        check_runnable(list(offered), [tool.type for tool in given])
        return offered

    def chat(self) -> Json:
        self._refuse_unsupported()
        if not self.items:
            raise RequestError("input must be a string or a non-empty list of items.", "input")
        effort = (self.reasoning or Reasoning()).effort
        offered, length = self.offered(), _VERBOSITY.get((self.text or Text()).verbosity or "")
        grammars = {name: found.tool.grammar("lark") for name, found in offered.items()}
        return {
            "messages": read_items(self.items, paragraphs([self.instructions, length])),
            "tools": [_function(name, *found) for name, found in offered.items()],
            "input_grammars": {name: text for name, text in grammars.items() if text},
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "chat_template_kwargs": reasoning_variables(effort, "reasoning.effort"),
        }

    def constraint(self) -> Json | None:
        shape = self.text and self.text.format
        if not shape or shape.type == "text":
            return None
        if shape.type == "json_object":
            return {"json_object": True}
        if shape.schema is None:
            param = "text.format.schema"
            raise RequestError(f"{param} is missing. Put the JSON schema there.", param)
        return {"json": shape.schema}

    def _refuse_unsupported(self) -> None:
        scores = "message.output_text.logprobs" in (self.include or ())
        for name, asked, remedy in (
            ("background", self.background, "Wait for the response, or stream it."),
            ("conversation", self.conversation, "Use previous_response_id."),
            ("prompt", self.prompt, "Send instructions and input."),
            ("truncation", self.truncation not in (None, "disabled"), "Shorten the input."),
            ("include", scores, "For logprobs, use /v1/chat/completions."),
        ):
            if asked:
                raise RequestError(f"This value of {name} is not supported. {remedy}", name)


def read_items(items: list[Item], instructions: str | None = None) -> list[Json]:
    conversation = Conversation()
    conversation.text("system", instructions or "")
    for index, item in enumerate(items):
        where = f"input[{index}]"
        match item.kind:
            case "message":
                role = required(item.role, f"{where}.role")
                conversation.text(role, _text(item.content, f"{where}.content"))
            case "reasoning":
                conversation.reasoning(_text(item.content or item.summary, f"{where}.content"))
            case "function_call" | "custom_tool_call":
                name = _flat_name(item.namespace, required(item.name, f"{where}.name"))
                is_custom = item.kind == "custom_tool_call"
                arguments = {"input": item.input or ""} if is_custom else item.arguments or ""
                conversation.call(required(item.call_id, f"{where}.call_id"), name, arguments)
            case "function_call_output" | "custom_tool_call_output":
                text = _text(item.output, f"{where}.output", NOT_TEXT)
                conversation.result(required(item.call_id, f"{where}.call_id"), text)
            case kind if kind != "additional_tools":
                raise unsupported(where, kind)
    return conversation.messages()


def _text(content: str | list[Content] | None, where: str, stand_in: str | None = None) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        if part.type not in _TEXT_TYPES and stand_in is None:
            raise unsupported(f"{where}[{index}]", part.type)
        texts.append(part.text or part.refusal if part.type in _TEXT_TYPES else stand_in)
    return paragraphs(texts)


def _leaves(tools: list[Tool]) -> Iterator[Offered]:
    for tool in tools:
        if tool.type == "namespace":
            yield from (Offered(inner, tool) for inner in tool.tools or ())
        else:
            yield Offered(tool, None)


def _flat_name(namespace: str | None, name: str | None) -> str:
    name = required(name, "tools[].name")
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _function(name: str, tool: Tool, namespace: Tool | None) -> Json:
    """Models know only functions, so a custom tool becomes one of a single string."""
    is_first = namespace and namespace.tools and tool is namespace.tools[0]
    description = paragraphs(
        [namespace.description if namespace and is_first else None, tool.description]
    )
    if tool.type == "function":
        return function_tool(name, description, tool.parameters, tool.strict)
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if grammar := tool.grammar("lark"):
        text["description"] += f" It must match this Lark grammar:\n{grammar}"
    if regex := tool.grammar("regex"):
        text["pattern"] = f"^(?:{regex})$"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function_tool(name, description, schema, bool(regex))


def _tool_choice(choice: Any) -> Any:
    match choice:
        case None | "auto" | "none" | "required":
            return choice
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [_, *_]}:
            allowed = {"mode": mode, "tools": list(map(_reference, choice["tools"]))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _reference(choice)


def _reference(tool: Any) -> Json:
    match tool:
        case {"type": "function" | "custom", "name": str(name)} if name:
            name = _flat_name(str(tool.get("namespace") or ""), name)
            return {"type": "function", "function": {"name": name}}
    raise RequestError(
        'tool_choice must be "auto", "none", "required", a tool as {"type": "function", "name": '
        '...}, or {"type": "allowed_tools", "mode": "auto" or "required", "tools": [such tools]}.',
        "tool_choice",
    )
