"""Reading a tool call that is written as XML, as Qwen3-Coder and Qwen3.5 do.

<function=NAME> <parameter=KEY> VALUE </parameter> ... </function>, each on a line of its own.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tokenjet.text.json_calls import read_nested
from tokenjet.text.literals import from_json, from_literal, to_json
from tokenjet.text.schemas import definition
from tokenjet.text.stream import (
    MOST_PASSES,
    AnswerWriter,
    Cursor,
    Reading,
    Sink,
    Tools,
    without_stand_ins,
)

FUNCTION, _PARAMETER = "<function=", "<parameter="
# The first is the proper one. Models also leave out its line break, or the tag.
VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>", "\n</tool_call>")
_CONSTANT_TYPES: dict[type, str] = {str: "string", type(None): "null"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them


def read_xml_call(cursor: Cursor, answer: AnswerWriter, tools: Tools, closer: str) -> Reading[bool]:
    """Read a call, and write its arguments as JSON. If none comes next, read nothing and say so."""
    if not (yield from cursor.accept(FUNCTION)):
        return False
    if not (name := (yield from _read_word(cursor))):
        return True
    answer.begin_call(name)
    answer.arguments("{")
    tool, separator = tools.get(name, {}), ""
    while True:
        yield from cursor.skip()
        if not (yield from cursor.accept(_PARAMETER)):
            break
        key = yield from _read_word(cursor)
        answer.arguments(f"{separator}{to_json(key)}: " if key else "")
        separator = ", "
        yield from cursor.accept("\n")
        read_text = partial(_read_text, cursor, tool, closer)
        if not (yield from read_value(cursor, answer, find_parameter(tool, key), read_text)):
            return True
    if (yield from cursor.accept_any(("</function>", closer))) or (yield from cursor.ends_turn()):
        answer.arguments("}")
        answer.end_call()
    return True


def _read_word(cursor: Cursor) -> Reading[str]:
    parts: list[str] = []
    found = yield from cursor.until((">", "\n"), parts.append)
    return without_stand_ins("".join(parts)).strip(" \"'") if found else ""


def _read_text(
    cursor: Cursor, tool: Mapping[str, Any], closer: str, sink: Sink
) -> Reading[str | None]:
    """A value may itself be XML. So an improper end counts only if the call goes on from it."""
    listed = tool.get("properties")
    sequels = {
        "</parameter>": (_PARAMETER, "</function>", closer),
        "\n<parameter=": [f"{key}>" for key in listed] if isinstance(listed, dict) else (),
        "\n</function>": (closer, FUNCTION),
        "\n" + closer: ("<tool_call>",),
    }
    while end := (yield from cursor.until((VALUE_ENDS[0], *sequels), sink)):
        if not sequels.get(end) or (yield from cursor.follows(sequels[end])):
            cursor.unread("" if end.endswith("</parameter>") else end)
            break
        sink(end)
    return end


def read_value(
    cursor: Cursor,
    answer: AnswerWriter,
    schema: Any,
    read_text: Callable[[Sink], Reading[str | None]],
) -> Reading[str | None]:
    """A value has no quotes, so only the tool's schema tells "1" from 1. Returns what ended it."""
    if (types := _types(schema)) == ["string"]:
        answer.arguments('"')
        end = yield from read_text(lambda text: answer.arguments(to_json(text)[1:-1]))
        answer.arguments('"' if end else "")
    else:
        parts = [] if _only_text(types) else [(yield from _read_json(cursor))]
        end = yield from read_text(parts.append)
        answer.arguments(_typed(without_stand_ins("".join(parts)), types) if end else "")
    return end


def _read_json(cursor: Cursor) -> Reading[str]:
    """Its strings may hold any tag. If no string, list or object comes next, read nothing."""
    parts: list[str] = []
    if (yield from cursor.peek()) in ('"', "[", "{") and cursor.passes <= MOST_PASSES / 2:
        yield from read_nested(cursor, parts.append, "<")
    if not from_json(text := "".join(parts)):
        cursor.unread(text)
        return ""
    return text


def find_parameter(tool: Mapping[str, Any], key: str) -> Any:
    """A parameter's schema. Where it or an alternative refers to a string's, it is that one."""
    properties = tool.get("properties")
    match schema := _follow(tool, properties.get(key) if isinstance(properties, dict) else None):
        case {"anyOf": list(options)}:
            return schema | {"anyOf": [_follow(tool, option) for option in options]}
    return schema


def _follow(tool: Mapping[str, Any], schema: Any) -> Any:
    target = definition(tool, schema)
    return target if is_bare(target) else schema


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
    if _only_text(types) and not (literal == "null" and "null" in types):
        return to_json(text)
    may_be_text = not types or "string" in types
    return (from_json if may_be_text else from_literal)(literal) or to_json(text)
