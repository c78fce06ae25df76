"""Tools, calls and results as plain text, for a template that has no place for them."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenjet.text.messages import Tool


@dataclass(frozen=True, slots=True)
class ToolText:
    """Writes calls in the form that a parser reads."""

    opener: str
    separator: str
    closer: str
    arguments_key: str = "arguments"
    # The model learnt this form, with tools in the system message and results in their own role.
    native: ClassVar[bool] = False

    def describe(self, tools: list[Tool]) -> str:
        example = self.opener + self._example() + self.closer
        return f"{self._listed(tools)}\n\nTo call a tool, write:\n{example}"

    def calls(self, calls: list[dict[str, Any]]) -> str:
        functions = [call["function"] for call in calls]
        written = [self._call(function["name"], function["arguments"]) for function in functions]
        return self.opener + self.separator.join(written) + self.closer

    def result(self, content: str) -> str:
        return f"<tool_response>\n{content}\n</tool_response>"

    def _listed(self, tools: list[Tool]) -> str:
        listed = "\n".join(as_json(tool["function"]) for tool in tools)
        return f"You can use these tools, whose parameters are JSON schemas:\n{listed}"

    def _example(self) -> str:
        return f'{{"name": the tool\'s name, "{self.arguments_key}": a JSON object}}'

    def _call(self, name: str, arguments: Any) -> str:
        return as_json({"name": name, self.arguments_key: arguments})


@dataclass(frozen=True, slots=True)
class _NamedText(ToolText):
    divider: str = ""  # between the name and the arguments

    def _example(self) -> str:
        return f'tool_name{self.divider}{{"parameter": value}}'

    def _call(self, name: str, arguments: Any) -> str:
        return name + self.divider + as_json(arguments)


class _PythonText(ToolText):
    def _example(self) -> str:
        return 'tool_name(parameter="value", other=1)'

    def _call(self, name: str, arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return f"{name}({arguments})"
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


HERMES = ToolText("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA3 = ToolText("", "; ", "", "parameters")
MISTRAL = ToolText("[TOOL_CALLS] [", ", ", "]")
MISTRAL_NAMED = _NamedText("[TOOL_CALLS]", "[TOOL_CALLS]", "", divider="[ARGS]")
GEMMA4 = _NamedText("<|tool_call>call:", "<tool_call|><|tool_call>call:", "<tool_call|>")
PYTHONIC = _PythonText("[", ", ", "]")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
