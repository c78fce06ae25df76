"""Whether a finished call's arguments fit a strict tool's schema.

Under `auto` the grammar lets prose through, and the readers find calls in prose too. llguidance
judges those, so that a schema means the same here as in a mask.
"""

import json
from typing import Any

from tokenjet.text import lark
from tokenjet.text.deep_stack import on_deep_stack
from tokenjet.text.stream import Checks


class _Number(str):
    """As it was written: a float would round it, or give it an exponent that a range refuses."""


class _Schema:
    """A grammar wants keys in the schema's order. So a second one has them sorted."""

    def __init__(self, expression: str, vocabulary: Any) -> None:
        import llguidance

        self._listed: set[str] = set()
        schema = json.loads(expression.removeprefix("%json "), object_hook=self._note_properties)
        self._own, self._sorted = (
            llguidance.LLMatcher(vocabulary, f"start: {each}", log_level=0)
            for each in (expression, f"%json {json.dumps(schema, sort_keys=True)}")
        )

    def fits(self, arguments: str) -> bool:
        try:
            value = json.loads(arguments, parse_float=_Number, parse_int=_Number)
            as_written = arguments.replace("\x7f", r"\u007f")
            return _matches(self._own, as_written) or _matches(self._sorted, self._tidy(value))
        except (ValueError, RecursionError):
            return False

    def _note_properties(self, schema: dict[str, Any]) -> dict[str, Any]:
        if isinstance(properties := schema.get("properties"), dict):
            self._listed.update(properties)
        return schema

    def _tidy(self, value: Any) -> str:
        """JSON with no spaces and sorted keys, of which the unlisted come last."""
        if isinstance(value, dict):
            keys = sorted(value, key=lambda key: (key not in self._listed, key))
            return "{" + ",".join(f"{lark.literal(k)}:{self._tidy(value[k])}" for k in keys) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._tidy, value)) + "]"
        return value if isinstance(value, _Number) else lark.literal(value)


def _matches(original: Any, text: str) -> bool:
    matcher = original.deep_copy()
    return bool(matcher.consume_tokens(list(text.encode())) and matcher.is_accepting())


def compile_checks(tools: tuple[tuple[str, str | None], ...]) -> Checks:
    """From each name and its `lark.json_value`, or None if it may not be called. This is slow."""
    import llguidance

    vocabulary = llguidance.LLTokenizer("byte")

    def compile_each(_: str) -> Checks:
        return {
            name: _Schema(rule, vocabulary).fits if rule else lambda _: False
            for name, rule in tools
        }

    return on_deep_stack(compile_each, "".join(rule or "" for _, rule in tools), "tools")
