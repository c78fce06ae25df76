"""OpenAI's `tool_choice`, and the grammar of each tool's arguments."""

from dataclasses import dataclass
from typing import Any

from tokenjet.core.errors import RequestError
from tokenjet.text import lark
from tokenjet.text.messages import Tool, plain_data

_PARAM = "tool_choice"
_FORMS = (
    'tool_choice must be "auto", "none", "required", a tool as {"type": "function", "function": '
    '{"name": ...}}, or {"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", '
    '"tools": [one or more tools]}}.'
)
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


@dataclass(frozen=True, slots=True)
class ToolChoice:
    offered: list[Tool]  # shown to the model
    allowed: list[Tool]  # what a grammar lets it call
    required: bool = False
    named: bool = False

    @classmethod
    def read(cls, choice: Any, tools: list[Tool]) -> "ToolChoice":
        match plain_data(choice, "tool_choice"):
            case None | "auto":
                return cls(tools, tools)
            case "none":
                return cls([], [])
            case "required":
                if not tools:
                    raise RequestError("tool_choice asks for a tool. Add it to tools.", _PARAM)
                return cls(tools, tools, required=True)
            case {"function": _} as named:
                return cls(tools, _look_up([named], tools), required=True, named=True)
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as listed},
            }:
                return cls(tools, _look_up(listed, tools), required=mode == "required")
        raise RequestError(_FORMS, _PARAM)

    @property
    def binds(self) -> bool:
        """Whether a call that the model chooses to make needs a grammar."""
        return bool(self.strict_names) or len(self.allowed) < len(self.offered)

    @property
    def strict_names(self) -> list[str]:
        functions = [tool["function"] for tool in self.offered]
        return [function["name"] for function in functions if function.get("strict") is True]

    def parameters(self) -> dict[str, dict[str, Any]]:
        """For each allowed tool's name, the schema of its parameters."""
        functions = [tool["function"] for tool in self.allowed]
        return {function["name"]: function.get("parameters") or {} for function in functions}

    def argument_expressions(self) -> dict[str, str]:
        """For each allowed tool's name, a Lark expression for its arguments."""
        names = self.parameters().keys()
        expressions, by_param = {}, {}
        for index, function in enumerate(tool["function"] for tool in self.offered):
            if function["name"] in names:
                param = f"tools[{index}].function.parameters"
                schema = _arguments_schema(function.get("parameters"))
                lenient = function.get("strict") is not True
                by_param[param] = lark.json_value(schema, param, lenient=lenient)
                expressions[function["name"]] = by_param[param]
        lark.check_expressions(by_param, "tools")
        return expressions


def _look_up(references: list[Any], tools: list[Tool]) -> list[Tool]:
    """The tools that `references` name, each once."""
    by_name, found = {tool["function"]["name"]: tool for tool in tools}, {}
    for reference in references:
        match reference:
            case {"function": {"name": str(name)}} if name in by_name:
                found[name] = by_name[name]
            case {"function": {"name": str(name)}}:
                message = f"tool_choice asks for the tool {name[:80]!r}. Add it to tools."
                raise RequestError(message, _PARAM)
            case _:
                raise RequestError(_FORMS, _PARAM)
    return list(found.values())


def _arguments_schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """A function that lists its parameters takes no others, though JSON Schema would allow them."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return schema
    if schema.keys() <= _PLAIN_KEYWORDS and all(str(key) in properties for key in required):
        schema["additionalProperties"] = False
    return schema
