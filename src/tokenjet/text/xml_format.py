"""Formats whose calls are held to the XML that a model learnt, such as Qwen3-Coder's.

A string is written bare, where few of JSON Schema's keywords can hold it. A tool that needs others
is called in JSON between the same tags, which the reader takes too.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any

from tokenjet.text import lark
from tokenjet.text.schemas import NOTES, OBJECT, SHARED, options_of, own_json, stays_whole
from tokenjet.text.stream import AnswerWriter, Cursor, Reading, Tools
from tokenjet.text.tool_formats import Hermes, json_call
from tokenjet.text.xml_calls import FUNCTION, VALUE_ENDS, find_parameter, is_bare

_WORD = re.compile(r"[\w.:/-]+")
_PYTHON_WORDS = {"True": "boolean", "False": "boolean", "None": "null"}  # as Qwen3.5 writes them
_BODY_STARTS = ("<parameter=", "</function>")
_END = "\n</parameter>\n"


class XmlFormat(Hermes):
    def call_rules(self, arguments: Mapping[str, str]) -> str:
        choices = []
        for name, expression in arguments.items():
            if (body := self._parameters(expression)) is None or not _WORD.fullmatch(name):
                choices.append(json_call(name, expression, "arguments"))
            else:
                choices.append(self._function(name, body))
        return f"call: {' | '.join(choices)}\n{self._bare_rules()}"

    @abstractmethod
    def _function(self, name: str, parameters: str) -> str: ...

    @abstractmethod
    def _parameter(self, key: str, value: str) -> str: ...

    @abstractmethod
    def _closed(self, value: str) -> str:
        """The expression `value`, and then its closing tag."""

    @abstractmethod
    def _bare_rules(self) -> str:
        """The rule `bare`: any string, closed."""

    def _parameters(self, expression: str) -> str | None:
        """The schema in a `lark.json_value` as XML, or None if that cannot enforce it."""
        schema = json.loads(expression.removeprefix("%json "))
        properties, required = schema.get("properties", {}), schema.get("required", [])
        closed = schema.get("additionalProperties") is False and set(required) <= set(properties)
        if not closed or schema.keys() - OBJECT or stays_whole(expression):
            return None
        parts = []
        for key in properties:
            own = find_parameter(schema, key)
            value = self._value(own, schema) if isinstance(own, dict) else None
            if not (value and _WORD.fullmatch(key)):
                return None
            parts.append(f"({self._parameter(key, value)}){'?' * (key not in required)}")
        return " ".join(parts)

    def _value(self, schema: dict[str, Any], tool: dict[str, Any]) -> str | None:
        """With its closing tag."""
        if not is_bare(schema):
            if schema.keys() & SHARED:
                return None
            value = self._closed(own_json(schema, tool))
            kinds = [each.get("type") for each in options_of(schema) if each.keys() <= NOTES]
            words = [word for word, kind in _PYTHON_WORDS.items() if kind in kinds]
            return f"({' | '.join([value, *map(self._choice, words)])})"
        keywords, choices = schema.keys() - NOTES, schema.get("enum", [schema.get("const")])
        if keywords in ({"enum"}, {"const"}) and schema.get("type", "string") == "string":
            plain = choices and all(isinstance(c, str) and "<" not in c for c in choices)
            return f"({' | '.join(map(self._choice, choices))})" if plain else None
        free = keywords <= {"anyOf"} and all(o.keys() <= NOTES for o in schema.get("anyOf", ()))
        return "bare" if free else None

    def _choice(self, text: str) -> str:
        return self._closed(lark.literal(text) if text else "")


class QwenXml(XmlFormat):
    untagged_marks = (FUNCTION,)

    def _read_untagged(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        """After prose, these models often leave out <tool_call>."""
        if not (start := (yield from cursor.accept_any(f"{FUNCTION}{name}>" for name in tools))):
            return (yield from super()._read_untagged(cursor, answer, tools))
        start += yield from cursor.skip()
        is_call = bool((yield from cursor.peek())) and (yield from cursor.follows(_BODY_STARTS))
        cursor.unread(start)
        read = partial(self._read_xml, cursor, tools=tools)
        return is_call and (yield from answer.checked(cursor, read))

    def _function(self, name: str, parameters: str) -> str:
        opener = lark.literal(f"<function={name}>\n")
        return f'{opener} {parameters} "</function>"'

    def _parameter(self, key: str, value: str) -> str:
        return lark.literal(f"<parameter={key}>\n") + f" {value}"

    def _closed(self, value: str) -> str:
        return f"{value} {lark.literal(_END)}"

    def _choice(self, text: str) -> str:
        return lark.literal(text + _END)  # one lexeme, as a choice may have a line break itself

    def _bare_rules(self) -> str:
        return f"bare: BARE\nBARE: ({lark.text_without(*VALUE_ENDS)}) {lark.literal(_END)}"
