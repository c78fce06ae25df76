"""Reading a tool call that is written as XML, as Qwen3-Coder and Qwen3.5 do.

<function=NAME> <parameter=KEY> VALUE </parameter> ... </function>, each on a line of its own.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenjet.text.stream import AnswerWriter, Cursor, Reading, Tools, without_stand_ins

VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")
NOTES = {"title", "description", "default", "examples", "$schema"}  # keywords that hold nothing
_DEFINITION = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")
_CONSTANT_TYPES: dict[type, str] = {str: "string", type(None): "null"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them


def read_xml_call(cursor: Cursor, answer: AnswerWriter, tools: Tools, closer: str) -> Reading[bool]:
    """Read a call, and write its arguments as JSON. If none comes next, read nothing and say so."""
    if not (yield from cursor.accept("<function=")):
        return False
    if not (name := (yield from _read_word(cursor))):
        return True
    answer.begin_call(name)
    answer.arguments("{")
    separator = ""
    while True:
        yield from cursor.skip()
        if not (yield from cursor.accept("<parameter=")):
            break
        key = yield from _read_word(cursor)
        answer.arguments(f"{separator}{_json(key)}: " if key else "")
        separator = ", "
        schema = find_parameter(tools.get(name, {}), key)
        yield from cursor.accept("\n")
        if not (end := (yield from read_value(cursor, answer, schema, VALUE_ENDS))):
            return True
        if not end.endswith("</parameter>"):  # the model left the closing tag out
            cursor.unread(end)
    if (yield from cursor.accept_any(("</function>", closer))):
        answer.arguments("}")
        answer.end_call()
    return True


def _read_word(cursor: Cursor) -> Reading[str]:
    parts: list[str] = []
    found = yield from cursor.until((">",), parts.append)
    return without_stand_ins("".join(parts)).strip() if found else ""


def read_value(
    cursor: Cursor, answer: AnswerWriter, schema: Any, ends: tuple[str, ...]
) -> Reading[str | None]:
    """A value has no quotes, so only the tool's schema tells "1" from 1. Returns what ended it."""
    if (types := _types(schema)) == ["string"]:
        answer.arguments('"')
        end = yield from cursor.until(ends, lambda text: answer.arguments(_json(text)[1:-1]))
        answer.arguments('"' if end else "")
    else:
        parts: list[str] = []
        end = yield from cursor.until(ends, parts.append)
        answer.arguments(_typed(without_stand_ins("".join(parts)), types) if end else "")
    return end


def find_parameter(tool: Mapping[str, Any], key: str) -> Any:
    """A parameter's schema. Where it or an alternative refers to a string's, it is that one."""
    properties = tool.get("properties")
    match schema := _follow(tool, properties.get(key) if isinstance(properties, dict) else None):
        case {"anyOf": list(options)}:
            return schema | {"anyOf": [_follow(tool, option) for option in options]}
    return schema


def _follow(tool: Mapping[str, Any], schema: Any) -> Any:
    match schema:
        case {"$ref": str(path), **rest} if found := _DEFINITION.fullmatch(path):
            definitions = tool.get(found[1])
            target = definitions.get(found[2]) if isinstance(definitions, dict) else None
            if isinstance(target, dict) and is_bare(target) and rest.keys() <= NOTES:
                return target
    return schema


def is_bare(schema: Any) -> bool:
    """Whether a value of this schema is read as it stands, and not as JSON."""
    return _only_text(_types(schema))


def _only_text(types: list[Any]) -> bool:
    return "string" in types and all(type_ in ("string", "null") for type_ in types)


def _types(schema: Any) -> list[Any]:
    match schema:
        case {"type": list(types)}:
            return types
        case {"type": type_}:
            return [type_]
        case {"enum": list(values)}:
            return [_CONSTANT_TYPES.get(type(value)) for value in values]
        case {"const": value}:
            return [_CONSTANT_TYPES.get(type(value))]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return [type_ for option in options for type_ in _types(option) or [None]]
    return []


def _typed(text: str, types: list[Any]) -> str:
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    if literal != "null" and _only_text(types):
        return _json(text)
    try:
        json.dumps(json.loads(literal), allow_nan=False)
    except (ValueError, RecursionError):
        return _json(text)
    return literal


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
