"""How each family of models writes tool calls: a reader and a grammar for each."""

import hashlib
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial

from tokenjet.text import lark, tool_text
from tokenjet.text.json_calls import read_arguments, read_calls, read_nested
from tokenjet.text.messages import Message
from tokenjet.text.python_calls import read_python_calls
from tokenjet.text.stream import (
    MOST_PASSES,
    AnswerWriter,
    Cursor,
    Reading,
    Tools,
    without_stand_ins,
)
from tokenjet.text.tags import Tags
from tokenjet.text.xml_calls import read_xml_call

_NAME = re.compile(r"\s*[\w.:/-]+\s*")
JSON_MARKS = ("{", "[", "```")


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class ToolFormat(ABC):
    """Models also leave the tags out. Only a tool's name then tells a call from a JSON answer."""

    tag_names: tuple[str, ...]
    opener_names: tuple[str, ...]  # the tags that begin a call
    end_names: tuple[str, ...] = ()  # tokens with which the model hands over to its tools
    untagged_marks: tuple[str, ...] = ()  # begin a call without tags that may follow prose
    text = tool_text.HERMES
    lead = ""  # in the grammar: what the model may write before its reasoning or its calls

    def __init__(self, tags: Tags) -> None:
        self._tags = tags
        self._seen = {tag: tags.seen_as(tag) for tag in self.tag_names}
        self.openers = tuple(self._seen[tag] for tag in self.opener_names)

    def read(
        self, cursor: Cursor, answer: AnswerWriter, tools: Tools, ends: tuple[str, ...]
    ) -> Reading[str | None]:
        """Split the text into content and calls. Read the first of `ends` and return it, if any."""
        marks = self.openers + self.untagged_marks + ends
        while True:
            space = yield from cursor.skip()  # around calls, it is not content
            if (yield from self._read_calls(cursor, answer, tools)):
                continue
            if not answer.num_calls or (yield from cursor.peek()):
                answer.content(space)
            while True:
                if not (mark := (yield from cursor.until(marks, answer.content))) or mark in ends:
                    return mark
                cursor.unread(mark)
                if (yield from self._read_calls(cursor, answer, tools)):
                    break
                if (yield from cursor.peek(2)) == '{"':  # nothing inside other JSON is a call
                    yield from read_nested(cursor, answer.content, self.openers[0])
                else:
                    answer.content((yield from cursor.next()))

    def call_follows(self, cursor: Cursor) -> Reading[bool]:
        """After an opening tag and any space: whether this is more than prose about the tag."""
        return (yield from cursor.peek()) in ("{", "[", "`", "<")

    def _read_calls(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        """If neither a tag nor a call comes next, read nothing and say so."""
        if cursor.passes > MOST_PASSES:
            return False
        if opener := (yield from cursor.accept_any(self.openers)):
            yield from self._read_tagged(cursor, answer, tools, opener)
            return True
        return (yield from self._read_untagged(cursor, answer, tools))

    @abstractmethod
    def _read_tagged(
        self, cursor: Cursor, answer: AnswerWriter, tools: Tools, opener: str
    ) -> Reading[None]:
        """Read what follows an opening tag."""

    def _read_untagged(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        return (yield from read_calls(cursor, answer, tools))

    @abstractmethod
    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        """The rule `calls` and those that it uses. `arguments` has an expression for each name."""

    def prose_grammar(self, arguments: Mapping[str, str]) -> str:
        """The rule `answer`: any text, and then perhaps `calls`."""
        return f"answer: PROSE calls?\nPROSE: {lark.text_without(*self.opener_names)}"

    def new_call_id(self) -> str:
        return new_call_id()

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The history, as the model's template needs it."""
        return messages


class Hermes(ToolFormat):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, as Qwen writes it too."""

    tag_names: tuple[str, ...] = ("<tool_call>", "</tool_call>")
    opener_names = tag_names[:1]
    padding = between = r'"\n"'  # in the grammar: inside the tags, and between calls

    def _read_tagged(
        self, cursor: Cursor, answer: AnswerWriter, tools: Tools, opener: str
    ) -> Reading[None]:
        closer = self._seen["</tool_call>"]
        space = yield from cursor.skip()
        if (yield from read_calls(cursor, answer, closer=closer)):
            yield from read_closer(cursor, closer)
        elif (yield from self._read_xml(cursor, answer, tools)):
            return
        elif (yield from cursor.accept(opener)):  # written twice
            cursor.unread(opener)
        elif (yield from cursor.peek()) in ("{", "") and not (yield from cursor.ends_turn()):
            yield from cursor.until([closer], answer.content)  # of a broken call, only its text
        else:  # prose about the tag
            answer.content(opener + space)

    def _read_xml(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        closer = self._seen["</tool_call>"]
        if found := (yield from read_xml_call(cursor, answer, tools, closer)):
            yield from read_closer(cursor, closer)
        return found

    def _read_untagged(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        closer = self._seen["</tool_call>"]
        if found := (yield from read_calls(cursor, answer, tools, closer)):
            yield from read_closer(cursor, closer)
        return found

    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        opener, closer = map(self._tags.in_grammar, Hermes.tag_names)
        more = f" ({self.between} tagged)*" if several else ""
        return (
            f"calls: {self.lead} tagged{more}\n"
            f"tagged: {opener} {self.padding} call {self.padding} {closer}\n"
            f"{self.call_rules(arguments)}"
        )

    def call_rules(self, arguments: Mapping[str, str]) -> str:
        """The rule `call`, for what stands between the tags."""
        return _json_call(arguments, "arguments")

    def prose_grammar(self, arguments: Mapping[str, str]) -> str:
        opener, closer = Hermes.tag_names
        if self._tags.is_token(opener):
            return super().prose_grammar(arguments)
        # A greedy lexer would take the start of a spelled tag for more prose.
        return (
            f"answer: PROSE | lead {self.padding} call {self.padding} {lark.literal(closer)} "
            f"({self.between} calls)?\n"
            f"lead[lazy]: {lark.ANY_TEXT} {lark.literal(opener)}\n"
            f"PROSE: {lark.text_without(opener)}"
        )


class Llama3(ToolFormat):
    """{"name": ..., "parameters": ...}, <function=NAME>{...}</function>, or a call in Python."""

    tag_names = opener_names = ("<|python_tag|>", "<function=")
    untagged_marks = JSON_MARKS
    text = tool_text.LLAMA3

    def _read_tagged(
        self, cursor: Cursor, answer: AnswerWriter, tools: Tools, opener: str
    ) -> Reading[None]:
        if opener == "<function=":
            if (yield from read_named(cursor, answer, tools, (">",), "</function>")):
                yield from read_closer(cursor, "</function>")
            else:
                answer.content(opener + (yield from cursor.skip()))
        elif not (
            (yield from read_calls(cursor, answer))
            or (yield from read_python_calls(cursor, answer, tools))
        ):
            answer.content(opener + (yield from cursor.skip()))

    def _read_untagged(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        if (yield from read_calls(cursor, answer, tools, name_suffices=True)):
            return True
        listed = (yield from cursor.peek()) == "["
        read = partial(read_python_calls, cursor, names=tools)
        return listed and (yield from answer.checked(cursor, read))

    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        # Always one call: Llama 3 is trained to make no more in a turn.
        return f"calls: call\n{_json_call(arguments, 'parameters')}"

    def prose_grammar(self, arguments: Mapping[str, str]) -> str:
        """With no tag to go by, a call is known by its name and the key that follows."""
        rules = [f"PROSE: {lark.text_without(*self.opener_names)}"]
        choices = ["PROSE"]
        if self._tags.is_token(self.opener_names[0]):
            choices.append(f"PROSE {self._tags.in_grammar(self.opener_names[0])} calls")
        for index, (name, rule) in enumerate(arguments.items()):
            quoted = lark.literal(lark.literal(name))
            rules.append(f'lead{index}[lazy]: PROSE {quoted} /, ?"(parameters|arguments)":/')
            choices.append(f'lead{index} " "? {rule} "}}"')
        return "\n".join([f"answer: {' | '.join(choices)}", *rules])


class Mistral(ToolFormat):
    """[TOOL_CALLS] and then a JSON list of calls or, in later models, name[ARGS]{...}."""

    tag_names = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
    opener_names = tag_names[:1]

    def __init__(self, tags: Tags) -> None:
        super().__init__(tags)
        self.text = tool_text.MISTRAL_NAMED if tags.is_token("[ARGS]") else tool_text.MISTRAL

    def call_follows(self, cursor: Cursor) -> Reading[bool]:
        return bool((yield from cursor.peek()))  # a tool's name may look like any prose

    def _read_tagged(
        self, cursor: Cursor, answer: AnswerWriter, tools: Tools, opener: str
    ) -> Reading[None]:
        if not (yield from read_calls(cursor, answer)):
            dividers, id_tag = (self._seen["[ARGS]"],), self._seen["[CALL_ID]"]
            if not (yield from read_named(cursor, answer, tools, dividers, "", id_tag)):
                answer.content(opener + (yield from cursor.skip()))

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


def read_named(
    cursor: Cursor,
    answer: AnswerWriter,
    tools: Tools,
    dividers: tuple[str, ...],
    closer: str,
    id_tag: str = "",
) -> Reading[bool]:
    """Read a name, any of `dividers`, and arguments. If no call comes, read nothing and say so."""
    parts: list[str] = []
    ends = (*dividers, "{")
    found = yield from cursor.until((*ends, id_tag) if id_tag else ends, parts.append)
    name = without_stand_ins("".join(parts))
    if found == id_tag:
        parts.append(id_tag)
        found = yield from cursor.until(ends, parts.append)
    if found is None or not (name in tools or _NAME.fullmatch(name)):
        cursor.unread("".join(parts) + (found or ""))
        return False
    if found == "{":
        cursor.unread(found)
    elif found.endswith("```"):
        yield from cursor.accept("json")
    answer.begin_call(name if name in tools else name.strip())
    yield from read_arguments(cursor, answer, closer)
    return True


def read_closer(cursor: Cursor, tag: str) -> Reading[None]:
    """Read `tag` if it comes next, or as much of it as the text has left."""
    space = yield from cursor.skip()
    if not (yield from cursor.accept(tag)):
        rest = yield from cursor.peek(len(tag))
        if not (tag.startswith(rest) and (yield from cursor.accept(rest))):
            cursor.unread(space)


def json_call(name: str, rule: str, key: str) -> str:
    return lark.literal(f'{{"name": {lark.literal(name)}, "{key}": ') + f' {rule} "}}"'


def _json_call(arguments: Mapping[str, str], key: str) -> str:
    return f"call: {' | '.join(json_call(name, rule, key) for name, rule in arguments.items())}"
