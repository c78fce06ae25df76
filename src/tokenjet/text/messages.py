"""OpenAI-style messages and tools, checked and put in the form that chat templates expect."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokenjet.core.errors import RequestError

Message = dict[str, Any]
Tool = dict[str, Any]

MAX_TOOLS = 1024
MAX_ARGUMENT_CHARS = 1 << 22  # parsed JSON takes some twenty times its length in memory
SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MAX_DEPTH = 200
# Fields of other APIs' messages and tools that would change the answer, with what to do instead.
_UNSUPPORTED = {
    "audio": "Send text only",
    "images": "Send text only",
    "prefix": "Set continue_final_message",
    "partial": "Set continue_final_message",
    "defer_loading": "Send only the tools that the model should see",
}


def plain_data(value: Any, param: str, depth: int = 0) -> Any:
    """A copy made of JSON's types, so that a template can reach no object's methods."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > _MAX_DEPTH:
        raise RequestError(f"{param} nests more than {_MAX_DEPTH} levels. Flatten it.", param)
    if isinstance(value, str):  # an enum, say
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {plain_data(k, param): plain_data(v, param, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item, param, depth + 1) for item in value]
    if callable(dump := getattr(value, "model_dump", None)):  # the openai package's messages
        return plain_data(dump(), param, depth + 1)
    raise RequestError(f"{param} holds a {type(value).__name__}. Use JSON's types only.", param)


def normalize_messages(messages: Any, text_arguments: bool = False) -> list[Message]:
    """New messages with string content, no null fields, and tool arguments as objects or text."""
    messages = plain_data(messages, "messages")
    if not isinstance(messages, list) or not messages:
        raise _invalid("messages", "a non-empty list of objects with a role and content")
    messages = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if text_arguments:
        for call in calls:
            call["type"], given = "function", call["function"]["arguments"]
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            call["function"]["arguments"] = text or "{}"
    else:
        _parse_arguments([call["function"] for call in calls])
    return list(messages)


def normalize_tools(tools: Any) -> list[Tool]:
    """New tools, each as {"type": "function", "function": {"name": ...}}."""
    tools = [] if tools is None else plain_data(tools, "tools")
    if not isinstance(tools, list):
        raise _invalid("tools", "a list")
    if len(tools) > MAX_TOOLS:
        raise RequestError(
            f"tools has {len(tools):,} tools, and the limit is {MAX_TOOLS:,}. Send fewer.", "tools"
        )
    return [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]


def _message(given: Any, where: str) -> Message:
    message = _without_nulls(given, where)
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise _invalid(f"{where}.role", "a role such as system, user, assistant or tool")
    message["content"] = _text(message.get("content", ""), f"{where}.content")
    if refusal := _text(message.pop("refusal", ""), f"{where}.refusal"):
        message["content"] = "\n".join(filter(None, (message["content"], refusal)))
    _refuse_unsupported(message, where)
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if not isinstance(message.get(key, ""), str):
            raise _invalid(f"{where}.{key}", "a string")
    for key in REASONING_KEYS:
        if key in message:  # templates differ in the name that they read
            message["reasoning_content"] = message.setdefault("thinking", message[key])
            break
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise _invalid(f"{where}.tool_calls", "a list")
    if "function_call" in message:  # OpenAI's older form
        calls.append({"type": "function", "function": message.pop("function_call")})
    if calls:  # templates test whether the key is there
        message["tool_calls"] = [
            _call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)
        ]
    return message


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _invalid(where, "a string or a list of text parts")
    return "\n".join(_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    part = _without_nulls(part, where)
    kind = str(part.get("type", "text"))
    if kind not in _TEXT_PARTS:
        raise RequestError(
            f"{where} has the type {kind[:40]!r}, which is not supported. Send text only.", where
        )
    text = part.get(_TEXT_PARTS[kind])
    if not isinstance(text, str):
        raise _invalid(f"{where}.{_TEXT_PARTS[kind]}", "a string")
    return text


def _call(given: Any, where: str) -> dict[str, Any]:
    call = _without_nulls(given, where)
    if not isinstance(call.get("id", ""), str):
        raise _invalid(f"{where}.id", "a string")
    function = call["function"] = _function(call.get("function"), f"{where}.function")
    function.setdefault("arguments", {})
    return call


def _parse_arguments(functions: list[dict[str, Any]]) -> None:
    unparsed = [function for function in functions if isinstance(function["arguments"], str)]
    if (size := sum(len(function["arguments"]) for function in unparsed)) > MAX_ARGUMENT_CHARS:
        raise RequestError(
            f"The tool calls in messages have {size:,} characters of arguments, and the limit is "
            f"{MAX_ARGUMENT_CHARS:,}. Shorten the chat.",
            "messages",
        )
    for function in unparsed:
        # A call that was cut short must not make the rest of the conversation fail.
        with suppress(ValueError, RecursionError, RequestError):
            parsed = json.loads(function["arguments"].strip() or "{}")
            function["arguments"] = {} if parsed is None else plain_data(parsed, "messages")


def _tool(given: Any, where: str) -> Tool:
    tool = _without_nulls(given, where)
    _refuse_unsupported(tool, where)
    if tool.get("type", "function") != "function":
        raise _invalid(f"{where}.type", "'function', the only kind of tool that is supported")
    if "function" not in tool and "name" in tool:
        tool = {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    function = tool["function"] = _function(tool.get("function"), f"{where}.function")
    if not isinstance(function.get("parameters", {}), dict):
        raise _invalid(f"{where}.function.parameters", "a JSON schema object")
    return tool


def _function(given: Any, where: str) -> dict[str, Any]:
    function = _without_nulls(given, where)
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise _invalid(f"{where}.name", "a non-empty string")
    return function


def _refuse_unsupported(fields: dict[str, Any], where: str) -> None:
    for key, remedy in _UNSUPPORTED.items():
        if fields.get(key):
            raise RequestError(f"{where}.{key} is not supported. {remedy}.", f"{where}.{key}")


def _without_nulls(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise _invalid(where, "an object")
    return {key: value for key, value in given.items() if value is not None}


def _invalid(where: str, expected: str) -> RequestError:
    return RequestError(f"{where} must be {expected}.", where)
