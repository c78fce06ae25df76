"""OpenAI's `tool_choice`, and the grammar of each tool's arguments."""

from dataclasses import dataclass
from typing import Any

from tokenjet.core.errors import RequestError
from tokenjet.text import lark
from tokenjet.text.messages import Tool, plain_data

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


@dataclass(frozen=True, slots=True)
class ToolChoice:
    offered: list[Tool]  # shown to the model
    allowed: list[Tool]  # what a grammar lets it call
    required: bool = False
    named: bool = False

    @classmethod
    def read(cls, choice: Any, tools: list[Tool]) -> "ToolChoice":
        choice = plain_data(choice, "tool_choice")
        if choice is None or choice == "auto":
            return cls(tools, tools)
        if choice == "none":
            return cls([], [])
        function = choice.get("function") if isinstance(choice, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if choice != "required" and not isinstance(name, str):
            raise RequestError(
                'tool_choice must be "auto", "none", "required" or '
                '{"type": "function", "function": {"name": ...}}.',
                "tool_choice",
            )
        allowed = [tool for tool in tools if name in (None, tool["function"]["name"])]
        if not allowed:
            wanted = "a tool" if name is None else f"the tool {name[:80]!r}"
            raise RequestError(f"tool_choice asks for {wanted}. Add it to tools.", "tool_choice")
        return cls(tools, allowed, required=True, named=name is not None)

    def argument_expressions(self) -> dict[str, str]:
        """For each allowed tool's name, a Lark expression for its arguments."""
        expressions = {}
        for tool in self.allowed:
            function = tool["function"]
            param = f"tools[{self.offered.index(tool)}].function.parameters"
            schema = _arguments_schema(function.get("parameters"))
            expression = lark.json_value(schema, param, lenient=function.get("strict") is not True)
            lark.check_expression(expression, param)
            expressions[function["name"]] = expression
        return expressions


def _arguments_schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """A function that lists its parameters takes no others, though JSON Schema would allow them."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return schema
    if schema.keys() <= _PLAIN_KEYWORDS and all(str(key) in properties for key in required):
        schema["additionalProperties"] = False
    return schema
