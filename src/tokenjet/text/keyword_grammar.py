"""A tool's schema as a grammar for arguments that are written with bare keys, and not as JSON.

Only JSON can be held to all of JSON Schema. So whatever has keywords beyond the plain ones is
written as JSON, which the readers of these forms also take.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from tokenjet.text import lark
from tokenjet.text.schemas import NOTES, OBJECT, definition, options_of, own_json, stays_whole

_BARE_KEY = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True, slots=True)
class Syntax:
    assign: str
    comma: str
    booleans: tuple[str, str] = ("true", "false")
    null: str = "null"
    quote: str = ""  # the token around a string, as a grammar names it; or else strings are JSON
    text: str = ""  # a terminal for what may stand between two of them
    nests: bool = False  # inner objects have bare keys too
    sorts_keys: bool = False


class KeywordGrammar:
    """Collects the `rules` that its expressions use."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._root: dict[str, Any] = {}
        self._defined: dict[str, str] = {}  # the rule for each $ref of that schema
        self.rules = [f"QUOTED: {syntax.text}"] if syntax.quote else []

    def arguments(self, expression: str) -> str | None:
        """The members of what `lark.json_value` gave, or None if they have to stay JSON."""
        text = expression.removeprefix("%json ")
        self._root, self._defined = json.loads(text), {}
        count = len(self.rules)
        try:
            return None if stays_whole(text) else self._members(self._root)
        except RecursionError:  # a long chain of definitions
            del self.rules[count:]
            return None

    def _members(self, schema: dict[str, Any]) -> str | None:
        properties, required = schema.get("properties"), schema.get("required", [])
        if not (schema.keys() <= OBJECT and isinstance(properties, dict)):
            return None
        closed = schema.get("additionalProperties", not properties) is False
        listed = all(key in properties for key in required)
        if not (closed and listed and all(map(_BARE_KEY.fullmatch, properties))):
            return None
        if not all(isinstance(value, dict) for value in properties.values()):
            return None
        keys = sorted(properties, key=str.lower) if self._syntax.sorts_keys else list(properties)
        first = rest = ""  # the members from one key on: with none before them, and with some
        for key in reversed(keys):
            start = lark.literal(key + self._syntax.assign)
            member = self._rule(f"{start} {self._value(properties[key])}")
            optional = key not in required
            first = self._rule(f"{member} {rest}" + f" | {first}" * (optional and bool(first)))
            later = f"({lark.literal(self._syntax.comma)} {member})" + "?" * optional
            rest = self._rule(f"{later} {rest}")
        return first + "?" * (bool(first) and not required)

    def _value(self, schema: dict[str, Any]) -> str:
        syntax, kind, own = self._syntax, schema.get("type"), schema.keys() - NOTES
        if (target := definition(self._root, schema)) is not None:
            return self._defined.get(schema["$ref"]) or self._define(schema["$ref"], target)
        options = [each for each in options_of(schema) if not _is_null(each)]
        if len(options) == 1 and options != [schema]:  # as optional parameters are written
            null = f" | {lark.literal(syntax.null)}" * (len(options_of(schema)) > 1)
            return f"({self._value(options[0])}{null})"
        if kind == "boolean" and not own:
            return f"({' | '.join(map(lark.literal, syntax.booleans))})"
        if kind == "string" and syntax.quote and not own:
            return f"{syntax.quote} QUOTED {syntax.quote}"
        words = schema["enum"] if own == {"enum"} else []
        if kind == "string" and syntax.quote and words and all(w and type(w) is str for w in words):
            return f"{syntax.quote} ({' | '.join(map(lark.literal, words))}) {syntax.quote}"
        if kind == "array" and syntax.nests and own == {"items"} and type(schema["items"]) is dict:
            item = self._rule(self._value(schema["items"]))
            return f'"[" ({item} ({lark.literal(syntax.comma)} {item})*)? "]"'
        if kind == "object" and syntax.nests and (members := self._members(schema)) is not None:
            return f'"{{" {members} "}}"'
        return own_json(schema, self._root)

    def _define(self, path: str, schema: dict[str, Any]) -> str:
        """Its name comes first, as it may refer to itself."""
        index, name = len(self.rules), self._rule("")
        self._defined[path] = name
        self.rules[index] += self._value(schema)
        return name

    def _rule(self, expression: str) -> str:
        self.rules.append(f"part{len(self.rules)}: {expression}")
        return f"part{len(self.rules) - 1}"


def _is_null(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "null" and schema.keys() <= NOTES
