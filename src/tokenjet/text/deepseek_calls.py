"""DeepSeek's tool calls: <calls begin><call begin>NAME<sep>{...}<call end><calls end>.

Before V3.1, a call holds `function<sep>NAME` and then its arguments in a code fence. R1's distills
have no tokens for these tags. They are asked for Hermes's form, but fall back on these or on JSON.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenjet.text import lark
from tokenjet.text.messages import Tool
from tokenjet.text.stream import AnswerWriter, Cursor, Reading, Tools
from tokenjet.text.tags import Tags
from tokenjet.text.tool_formats import JSON_MARKS, Hermes, ToolFormat, read_closer, read_named
from tokenjet.text.tool_text import ToolText, as_json

_TAGS = _ALL_BEGIN, _BEGIN, _DIVIDER, _END, _ALL_END = tuple(
    "<\uff5c" + f"tool {words}".replace(" ", "\u2581") + "\uff5c>"
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_FENCE_START, _FENCE_END = "\n```json\n", "\n```"


@dataclass(frozen=True, slots=True)
class _Text(ToolText):
    """The published templates show no tools, so they are laid out as V3.1's model card has them."""

    layout: str = ""  # of a call, with a place for its name and one for its arguments
    native = True

    def _listed(self, tools: list[Tool]) -> str:
        sections = [
            f"### {each['name']}\nDescription: {each.get('description', '')}\n\n"
            f"Parameters: {as_json(each.get('parameters', {}))}"
            for each in (tool["function"] for tool in tools)
        ]
        return "## Tools\nYou can use these tools:\n\n" + "\n\n".join(sections)

    def _example(self) -> str:
        return self._call("tool_name", {"parameter": "value"})

    def _call(self, name: str, arguments: Any) -> str:
        return self.layout.format(
            name, arguments if isinstance(arguments, str) else as_json(arguments)
        )


class DeepSeekV3(Hermes):
    tag_names = (*Hermes.tag_names, *_TAGS)
    opener_names = (*Hermes.opener_names, _ALL_BEGIN, _BEGIN)
    untagged_marks = JSON_MARKS
    _gap = "\n"  # between calls
    _layout = f"function{_DIVIDER}{{}}{_FENCE_START}{{}}{_FENCE_END}"

    def __init__(self, tags: Tags) -> None:
        super().__init__(tags)
        if all(map(tags.is_token, _TAGS)):
            separator = _END + self._gap + _BEGIN
            self.text = _Text(_ALL_BEGIN + _BEGIN, separator, _END + _ALL_END, layout=self._layout)

    def call_follows(self, cursor: Cursor) -> Reading[bool]:
        char = yield from cursor.peek()
        return char in ("f", self._seen[_BEGIN]) or (yield from super().call_follows(cursor))

    def _read_tagged(
        self, cursor: Cursor, answer: AnswerWriter, tools: Tools, opener: str
    ) -> Reading[None]:
        if opener == self.openers[0]:
            return (yield from super()._read_tagged(cursor, answer, tools, opener))
        read = partial(self._read_own, cursor, tools=tools)
        if not (yield from read(answer) if self.text.native else answer.checked(cursor, read)):
            answer.content(opener + (yield from cursor.skip()))

    def _read_own(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        begin, divider, end, all_end = (self._seen[tag] for tag in _TAGS[1:])
        seen = (yield from cursor.skip()) + (yield from cursor.accept_any((begin,)))
        if (yield from cursor.accept(kind := "function" + divider)):
            if (yield from cursor.follows("{")):  # the tool's name after all
                cursor.unread(kind)
            else:
                seen += kind
        if not (yield from read_named(cursor, answer, tools, (divider, "\n```", "```"), end)):
            cursor.unread(seen)
            return False
        yield from cursor.skip(" \t\r\n`")
        yield from read_closer(cursor, end)
        yield from read_closer(cursor, all_end)
        return True

    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        if not self.text.native:
            return super().grammar(arguments, several)
        all_begin, begin, divider, end, all_end = map(self._tags.in_grammar, _TAGS)
        more = f" ({lark.literal(self._gap) if self._gap else ''} tagged)*" * several
        choices = [self._call_rule(name, divider, rule) for name, rule in arguments.items()]
        return (
            f"calls: {all_begin} tagged{more} {all_end}\n"
            f"tagged: {begin} ({' | '.join(choices)}) {end}"
        )

    def _call_rule(self, name: str, divider: str, arguments: str) -> str:
        start, end = lark.literal(name + _FENCE_START), lark.literal(_FENCE_END)
        return f'"function" {divider} {start} {arguments} {end}'

    def prose_grammar(self, arguments: Mapping[str, str]) -> str:
        return (ToolFormat if self.text.native else Hermes).prose_grammar(self, arguments)


class DeepSeekV31(DeepSeekV3):
    _gap, _layout = "", f"{{}}{_DIVIDER}{{}}"

    def _call_rule(self, name: str, divider: str, arguments: str) -> str:
        return f"{lark.literal(name)} {divider} {arguments}"
