"""Reading a tool call that is written as JSON, streaming its arguments as the model wrote them."""

import json
from collections.abc import Container
from functools import partial

from tokenjet.text.stream import AnswerWriter, Cursor, Reading, Sink

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = (*_ARGUMENT_KEYS, "name", "function", "type", "id")
_FENCE = "```"


def read_calls(
    cursor: Cursor,
    answer: AnswerWriter,
    names: Container[str] | None = None,
    closer: str = "",
    name_suffices: bool = False,
) -> Reading[bool]:
    """Read calls, bare, in a list or in a code fence. If none comes next, read nothing and say so.

    Give `names` where no tag has announced a call. Only an object that has one of them, a call's
    keys and, unless `name_suffices`, arguments, is then one. `closer` is the tag that may follow.
    """
    seen = [(yield from cursor.skip())]
    seen.append(fence := (yield from cursor.accept_any((_FENCE + "json", _FENCE))))
    listed = yield from _punctuation(cursor, "[", seen)
    name_suffices |= names is None

    def read_one() -> Reading[bool]:
        read = partial(_read_call, cursor, names=names, closer=closer, name_suffices=name_suffices)
        return read(answer) if names is None else answer.checked(cursor, read)

    if not (yield from read_one()):
        cursor.unread("".join(seen))
        return False
    while True:
        gap = yield from cursor.skip(" \t\r\n,;}")  # models sometimes close once too often
        if not (yield from read_one()):
            cursor.unread(gap[len(gap.rstrip()) :])
            break
    if listed:
        yield from _punctuation(cursor, "]", [])
    if fence:
        yield from _punctuation(cursor, _FENCE, [])
    return True


def _read_call(
    cursor: Cursor,
    answer: AnswerWriter,
    names: Container[str] | None,
    closer: str,
    name_suffices: bool,
) -> Reading[bool]:
    """Read {"name": ..., "arguments": ...}, which may stand under "function" as in OpenAI's API."""
    seen: list[str] = []
    name = arguments = None
    opener, depth = "{", 1
    while (yield from _punctuation(cursor, opener, seen)):
        opener = ","
        seen.append((yield from cursor.skip()))
        quoted = (yield from cursor.peek()) == '"'
        key = _string((yield from _whole_value(cursor, seen, closer))) if quoted else None
        if key is None or (names is not None and key not in _CALL_KEYS):
            name = None
            break
        if not (yield from _punctuation(cursor, ":", seen)):
            break
        if key in _ARGUMENT_KEYS and name is not None:
            answer.begin_call(name)
            yield from read_arguments(cursor, answer, closer)
            yield from read_nested(cursor, lambda _: None, closer, depth)
            return True
        seen.append((yield from cursor.skip()))
        if key == "function" and (yield from cursor.peek()) == "{":
            opener, depth = "{", depth + 1
            continue
        value = yield from _whole_value(cursor, seen, closer)
        if key in _ARGUMENT_KEYS:
            arguments = value
        elif key in ("name", "function"):
            name = _string(value)
            if not name or (names is not None and name not in names):
                name = None
                break

    is_call = name_suffices or arguments is not None
    if name is None or not is_call or not (yield from _punctuation(cursor, "}", seen)):
        cursor.unread("".join(seen))
        return False
    answer.begin_call(name)
    answer.arguments(_as_object(arguments or ""))
    answer.end_call()
    return True


def read_arguments(cursor: Cursor, answer: AnswerWriter, closer: str = "") -> Reading[None]:
    """Read the arguments of a call that has begun, and end it unless they are cut short."""
    yield from cursor.skip()
    if (yield from cursor.peek()) == "{":
        if (yield from read_nested(cursor, answer.arguments, closer)):
            answer.end_call()
        return
    value = yield from _whole_value(cursor, [], closer)
    if _string(value) is not None or (yield from cursor.peek()):
        answer.arguments(_as_object(value))
        answer.end_call()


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
        yield from read_nested(cursor, parts.append, closer)
    else:
        parts.append((yield from cursor.skip("0123456789+-.Eaeflnrstu")))
    seen += parts
    return "".join(parts)


def read_nested(cursor: Cursor, sink: Sink, closer: str, depth: int = 0) -> Reading[bool]:
    """Pass on a string, object or array, and say whether it ended before the text did.

    A `closer` outside strings ends an unbalanced one.
    """
    while char := (yield from cursor.peek()):
        if char == closer[:1] and (yield from cursor.accept(closer)):
            cursor.unread(closer)
            return True
        sink((yield from cursor.next()))
        if char == '"':
            while (found := (yield from cursor.until(('"', "\\"), sink))) == "\\":
                sink("\\" + (yield from cursor.next()))
            if found is None:
                break
            sink(found)
        depth += (char in "{[") - (char in "}]")
        if depth == 0:
            return True
    return False
