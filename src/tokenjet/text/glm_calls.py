"""GLM's tool calls: <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>.

As in Qwen's XML, a string is written bare, and any other value as JSON.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tokenjet.text import lark
from tokenjet.text.literals import to_json
from tokenjet.text.stream import AnswerWriter, Cursor, Reading, Tools, without_stand_ins
from tokenjet.text.tool_formats import Hermes
from tokenjet.text.xml_calls import find_parameter, read_value
from tokenjet.text.xml_format import XmlFormat

_CLOSER = Hermes.tag_names[1]
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm47(XmlFormat):
    tag_names = (*Hermes.tag_names, _KEY, _KEY_END, _VALUE, _VALUE_END)
    end_names = ("<|observation|>",)
    padding = between = ""

    def call_follows(self, cursor: Cursor) -> Reading[bool]:
        return bool((yield from cursor.peek()))  # a tool's name may look like any prose

    def _read_tagged(
        self, cursor: Cursor, answer: AnswerWriter, tools: Tools, opener: str
    ) -> Reading[None]:
        ends, parts = (self._seen[_KEY], self._seen[_CLOSER]), list[str]()
        space = yield from cursor.skip()
        if (yield from cursor.peek()) in ("{", "[", "`", "<", ""):
            cursor.unread(space)
            return (yield from super()._read_tagged(cursor, answer, tools, opener))
        cursor.unread((yield from cursor.until((*ends, " ", "\n"), parts.append)) or "")
        name, gap = without_stand_ins("".join(parts)), (yield from cursor.skip())
        tag = yield from cursor.accept_any(ends)
        if not (name and tag):  # prose about the tag, or a call that was cut off
            answer.content(opener + space + name + gap)
            return
        cursor.unread(tag)
        answer.begin_call(name)
        yield from self._read_arguments(cursor, answer, tools.get(name, {}))

    def _read_arguments(
        self, cursor: Cursor, answer: AnswerWriter, tool: Mapping[str, Any]
    ) -> Reading[None]:
        seen, separator = self._seen, ""
        answer.arguments("{")
        while (yield from cursor.accept(seen[_KEY])):
            parts: list[str] = []
            if not (yield from cursor.until((seen[_KEY_END],), parts.append)):
                return
            key = without_stand_ins("".join(parts)).strip()
            answer.arguments(f"{separator}{to_json(key)}: ")
            separator = ", "
            yield from cursor.skip()
            yield from cursor.accept(seen[_VALUE])
            read_text = partial(cursor.until, (seen[_VALUE_END],))
            if not (yield from read_value(cursor, answer, find_parameter(tool, key), read_text)):
                return
            yield from cursor.skip()
        if (yield from cursor.accept(seen[_CLOSER])) or (yield from cursor.ends_turn()):
            answer.arguments("}")
            answer.end_call()

    def _function(self, name: str, parameters: str) -> str:
        return f"{lark.literal(name)} {self.between} {parameters}"

    def _parameter(self, key: str, value: str) -> str:
        opener, closer, begin = map(self._tags.in_grammar, (_KEY, _KEY_END, _VALUE))
        gap = self.between
        return f"{opener} {lark.literal(key)} {closer} {gap} {begin} {value} {gap}"

    def _closed(self, value: str) -> str:
        return f"{value} {self._tags.in_grammar(_VALUE_END)}"

    def _bare_rules(self) -> str:
        text = lark.text_without(_VALUE_END)
        if self._tags.is_token(_VALUE_END):
            return f"bare: {self._closed('BARE')}\nBARE: {text}"
        return f"bare: BARE\nBARE: {self._closed(f'({text})')}"


class Glm45(Glm47):
    """GLM-4.5 and 4.6 put the name, each key and each value on a line of its own."""

    between, lead = r'"\n"', r'"\n"?'
