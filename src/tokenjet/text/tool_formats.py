"""How Hermes, Llama 3 and Mistral models write tool calls: a reader and a grammar for each."""

import hashlib
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping

from tokenjet.text import lark
from tokenjet.text.json_calls import read_arguments, read_call
from tokenjet.text.messages import Message
from tokenjet.text.stream import AnswerWriter, Cursor, Reading, without_stand_ins
from tokenjet.text.tags import Tags


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class ToolFormat(ABC):
    tag_names: tuple[str, ...]

    def __init__(self, tags: Tags) -> None:
        self._tags = tags
        self._seen = tuple(map(tags.seen_as, self.tag_names))

    @abstractmethod
    def read(self, cursor: Cursor, answer: AnswerWriter, names: Container[str]) -> Reading[None]:
        """Split the rest of the text into content and calls. `names` are the tools on offer."""

    @abstractmethod
    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        """The rule `calls` and those that it uses. `arguments` has an expression for each name."""

    def new_call_id(self) -> str:
        return new_call_id()

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The history, as the model's template needs it."""
        return messages


class Hermes(ToolFormat):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, as Qwen writes it too."""

    tag_names = ("<tool_call>", "</tool_call>")

    def read(self, cursor: Cursor, answer: AnswerWriter, names: Container[str]) -> Reading[None]:
        opener, closer = self._seen
        while (yield from _content_until(cursor, answer, opener)):
            if (yield from read_call(cursor, answer, closer=closer)):
                yield from cursor.skip(" \t\r\n}")  # models sometimes close once too often
                if not (yield from cursor.accept(closer)):
                    yield from _drop_cut_tag(cursor, closer)
                continue
            space = yield from cursor.skip()
            if (yield from cursor.peek()) in ("{", ""):  # a broken call: its text is all there is
                yield from cursor.until([closer], answer.content)
            else:  # prose about the tag
                answer.content(opener + space)

    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        opener, closer = map(self._tags.in_grammar, self.tag_names)
        more = r' ("\n" tagged)*' if several else ""
        return (
            f"calls: tagged{more}\n"
            f'tagged: {opener} "\\n" call "\\n" {closer}\n{_json_call(arguments, "arguments")}'
        )


class Llama3(ToolFormat):
    """{"name": ..., "parameters": ...}, as the whole answer or after <|python_tag|>."""

    tag_names = ("<|python_tag|>",)

    def read(self, cursor: Cursor, answer: AnswerWriter, names: Container[str]) -> Reading[None]:
        while True:
            # With no tag to go by, only a tool's name tells a call from a JSON answer.
            while (yield from read_call(cursor, answer, names)):
                yield from cursor.skip(" \t\r\n;,")
            if not (yield from _content_until(cursor, answer, *self._seen)):
                return

    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        # Always one call: Llama 3's templates refuse a history with more in one message.
        return f"calls: call\n{_json_call(arguments, 'parameters')}"


class Mistral(ToolFormat):
    """[TOOL_CALLS] and then a JSON list of calls or, in later models, name[ARGS]{...}."""

    tag_names = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")

    def read(self, cursor: Cursor, answer: AnswerWriter, names: Container[str]) -> Reading[None]:
        while (yield from _content_until(cursor, answer, self._seen[0])):
            yield from cursor.skip(" \t\r\n[")
            if (yield from cursor.peek()) != "{":
                yield from self._read_named(cursor, answer)
                continue
            while (yield from read_call(cursor, answer)):
                yield from cursor.skip(" \t\r\n,")
            yield from cursor.accept("]")

    def _read_named(self, cursor: Cursor, answer: AnswerWriter) -> Reading[None]:
        parts: list[str] = []
        _, divider, id_divider = self._seen
        found = yield from cursor.until((divider, id_divider, "{"), parts.append)
        if found == id_divider:
            found = yield from cursor.until((divider, "{"), lambda _: None)
        if found == "{":
            cursor.unread(found)
        name = without_stand_ins("".join(parts))
        if found is None or len(name.split()) != 1:
            answer.content(name)
            return
        answer.begin_call(name.strip())
        yield from read_arguments(cursor, answer)

    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        opener = self._tags.in_grammar("[TOOL_CALLS]")
        if not self._tags.is_token("[ARGS]"):
            more = ' (", " call)*' if several else ""
            return f'calls: {opener} " "? "[" call{more} "]"\n{_json_call(arguments, "arguments")}'
        divider = self._tags.in_grammar("[ARGS]")
        choices = [f"{lark.literal(name)} {divider} {rule}" for name, rule in arguments.items()]
        return f"calls: ({opener} call){'+' if several else ''}\ncall: {' | '.join(choices)}"

    def new_call_id(self) -> str:
        return _short_id(new_call_id())

    def adapt(self, messages: list[Message]) -> list[Message]:
        for message in messages:
            if "tool_call_id" in message:
                message["tool_call_id"] = _short_id(message["tool_call_id"])
            for call in message.get("tool_calls", ()):
                call["id"] = _short_id(call.get("id", ""))
        return messages


def _short_id(call_id: str) -> str:
    """Mistral's templates refuse any id but nine letters and digits."""
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _content_until(cursor: Cursor, answer: AnswerWriter, opener: str) -> Reading[bool]:
    """Pass content on, and say whether `opener` ended it. Space around calls is not content."""
    space = yield from cursor.skip()
    if (yield from cursor.accept(opener)):
        return True
    if not answer.num_calls or (yield from cursor.peek()):
        answer.content(space)
    return (yield from cursor.until([opener], answer.content)) is not None


def _drop_cut_tag(cursor: Cursor, tag: str) -> Reading[None]:
    """Read the start of `tag` if the text ends there."""
    rest = yield from cursor.peek(len(tag))
    if tag.startswith(rest):
        yield from cursor.accept(rest)


def _json_call(arguments: Mapping[str, str], key: str) -> str:
    choices = [
        lark.literal(f'{{"name": {lark.literal(name)}, "{key}": ') + f' {rule} "}}"'
        for name, rule in arguments.items()
    ]
    return f"call: {' | '.join(choices)}"
