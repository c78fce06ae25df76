"""Reading a tool call that is written as JSON, streaming its arguments as the model wrote them."""

import json
from collections.abc import Container

from tokenjet.text.stream import AnswerWriter, Cursor, Reading, Sink

_ARGUMENT_KEYS = ("arguments", "parameters")


def read_call(
    cursor: Cursor, answer: AnswerWriter, names: Container[str] | None = None, closer: str = ""
) -> Reading[bool]:
    """Read {"name": ..., "arguments": ...}. If no call comes next, read nothing and say so.

    `names` limits what counts as a call. `closer` is the tag that follows one, if any.
    """
    seen: list[str] = []
    fields: dict[str | None, str] = {}
    name = None
    opener = "{"
    while (yield from _punctuation(cursor, opener, seen)):
        opener = ","
        key = _string((yield from _whole_value(cursor, seen, closer)))
        if key is None or not (yield from _punctuation(cursor, ":", seen)):
            break
        if key in _ARGUMENT_KEYS and name is not None:
            answer.begin_call(name)
            yield from read_arguments(cursor, answer, closer)
            yield from _read_nested(cursor, lambda _: None, closer, depth=1)
            return True
        fields[key] = yield from _whole_value(cursor, seen, closer)
        if key == "name":
            name = _string(fields[key])
            if not name or (names is not None and name not in names):
                name = None
                break

    if name is None or not (yield from _punctuation(cursor, "}", seen)):
        cursor.unread("".join(seen))
        return False
    answer.begin_call(name)
    answer.arguments(_as_object(next((fields[k] for k in _ARGUMENT_KEYS if k in fields), "")))
    return True


def read_arguments(cursor: Cursor, answer: AnswerWriter, closer: str = "") -> Reading[None]:
    yield from cursor.skip()
    if (yield from cursor.peek()) == "{":
        yield from _read_nested(cursor, answer.arguments, closer)
    else:
        answer.arguments(_as_object((yield from _whole_value(cursor, [], closer))))


def _as_object(value: str) -> str:
    """Models also write no arguments, null, or the object inside a string."""
    text = _string(value)
    text = value if text is None else text
    return "{}" if text.strip() in ("", "null") else text


def _string(value: str) -> str | None:
    if not value.startswith('"'):
        return None
    try:
        return json.loads(value, strict=False)
    except ValueError:
        return None


def _punctuation(cursor: Cursor, char: str, seen: list[str]) -> Reading[bool]:
    seen.append((yield from cursor.skip()))
    found = yield from cursor.accept(char)
    if found:
        seen.append(char)
    return found


def _whole_value(cursor: Cursor, seen: list[str], closer: str) -> Reading[str]:
    seen.append((yield from cursor.skip()))
    parts: list[str] = []
    if (yield from cursor.peek()) in ('"', "{", "["):
        yield from _read_nested(cursor, parts.append, closer)
    else:
        parts.append((yield from cursor.skip("0123456789+-.Eaeflnrstu")))
    seen += parts
    return "".join(parts)


def _read_nested(cursor: Cursor, sink: Sink, closer: str, depth: int = 0) -> Reading[None]:
    """Pass on a string, object or array. A `closer` outside strings ends an unbalanced one."""
    while char := (yield from cursor.peek()):
        if char == closer[:1] and (yield from cursor.accept(closer)):
            cursor.unread(closer)
            return
        sink((yield from cursor.next()))
        if char == '"':
            while (found := (yield from cursor.until(('"', "\\"), sink))) == "\\":
                sink("\\" + (yield from cursor.next()))
            sink(found or "")
        depth += (char in "{[") - (char in "}]")
        if depth == 0:
            return
