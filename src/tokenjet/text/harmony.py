"""Harmony, GPT-OSS's format: an answer is a series of messages, each on a channel.

<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant
<|channel|>final<|message|>CONTENT<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
"""

import re
from collections.abc import Mapping
from typing import Any

from tokenjet.core.errors import RequestError, SettingError
from tokenjet.text import lark
from tokenjet.text.dialect import Dialect, Opening
from tokenjet.text.messages import Message, Tool
from tokenjet.text.stream import (
    AnswerWriter,
    Cursor,
    Reading,
    Sink,
    Tools,
    stand_ins,
    without_stand_ins,
)
from tokenjet.text.tokenizer import Tokenizer

_CONTROLS = stand_ins(5)
_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = tuple(_CONTROLS)
_TOKENS = {
    "<|start|>": _START,
    "<|channel|>": _CHANNEL,
    "<|constrain|>": _CONSTRAIN,
    "<|message|>": _MESSAGE,
    "<|end|>": _END,
    "<|return|>": _END,
    "<|call|>": _END,
}
_CHANNEL_NAME = re.compile(rf"{_CHANNEL}\s*(analysis|commentary|final)")
_RECIPIENT = re.compile(rf"(?:to=|(?=functions\.))([^\s{{{_CONTROLS}]*)")
_LONGEST_HEADER = 256
_EFFORTS = ("low", "medium", "high")


class Harmony(Dialect):
    hides_special_tokens = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        found = {token: tokenizer.added_token_id(token) for token in _TOKENS}
        self._ids = {token: id_ for token, id_ in found.items() if id_ is not None}
        if absent := [token for token in _TOKENS if token not in self._ids]:
            raise SettingError(
                f"The tokenizer has no {absent[0]} token, so the model does not write Harmony. "
                "Choose other parsers or another chat template."
            )
        self.stand_ins = {id_: _TOKENS[token] for token, id_ in self._ids.items()}
        self.end_token_ids = (self._ids["<|return|>"], self._ids["<|call|>"])

    def read(
        self, cursor: Cursor, answer: AnswerWriter, opening: Opening, tools: Tools
    ) -> Reading[None]:
        written: set[Sink] = set()
        in_body = opening.continued is not None
        while (yield from cursor.peek()):
            header, in_body = "" if in_body else (yield from _read_header(cursor)), False
            recipient = match[1] if (match := _RECIPIENT.search(header)) else ""
            name = recipient.removeprefix("functions.")
            if tools and name and (name != recipient or name in tools):
                yield from _read_call(cursor, answer, name)
                continue
            channel = match[1] if (match := _CHANNEL_NAME.search(header)) else ""
            # A message to a tool that was not offered, such as python, is not for the user.
            private = channel == "analysis" or (recipient and channel != "final")
            sink = answer.reasoning if private else answer.content
            if (yield from cursor.peek()) not in _CONTROLS:
                sink("\n" if sink in written else "")
                written.add(sink)
            yield from _read_body(cursor, sink)

    def grammar(
        self, opening: Opening, content: str | None, arguments: Mapping[str, str], several: bool
    ) -> str | None:
        if opening.continued is not None:
            return None
        start, channel, constrain, message, end = (
            f"<[{self._ids[f'<|{name}|>']}]>"
            for name in ("start", "channel", "constrain", "message", "end")
        )
        # Always one call: <|call|> ends the turn.
        choices = [
            f"{lark.literal(f'commentary to=functions.{name} ')} {constrain}? "
            f'"json" {message} {rule}'
            for name, rule in arguments.items()
        ]
        if content is not None:
            choices.append(f'"final" (" " {constrain} "json")? {message} {content}')
        return (
            f"start: thought? {channel} answer\n"
            f'thought: {channel} "analysis" {message} words {end} {start} "assistant"\n'
            f"words{lark.at_most(opening.thinking_budget)}: {lark.ANY_TEXT}\n"
            f"answer: {' | '.join(choices)}"
        )

    def adapt(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        """The template wants descriptions, and either content or thinking beside a call."""
        for tool in tools:
            tool["function"].setdefault("description", "")
        for message in messages:
            if "tool_calls" in message and message["content"] and message.get("thinking"):
                message["content"] = f"{message.pop('thinking')}\n{message['content']}"
                for key in ("reasoning_content", "reasoning"):
                    message.pop(key, None)
        return messages

    def effort_variables(self, effort: str) -> dict[str, Any]:
        if effort not in _EFFORTS:
            raise RequestError(
                f"reasoning_effort is {effort[:40]!r}, but this model takes low, medium or high.",
                "reasoning_effort",
            )
        return {"reasoning_effort": effort}


def _read_header(cursor: Cursor) -> Reading[str]:
    """Read up to a message's body. Text that turns out to be no header is left for the body."""
    header = ""
    while char := (yield from cursor.peek()):
        if char == _END or (char == _START and header):
            break
        yield from cursor.next()
        if char == _MESSAGE:
            return header
        header += char
        if len(header) > _LONGEST_HEADER or not _may_begin_header(header):
            break

    # <|message|> never came. Keep what follows the header's words, unless those were cut short.
    cut_short = char in ("", _END, _START)
    if "to=" in header and cut_short:
        header, brace, rest = header.partition("{")
        cursor.unread(without_stand_ins(brace + rest))
        return header if brace else ""
    if match := _CHANNEL_NAME.search(header):
        rest = header[match.end() :].lstrip()
        if not ("to=".startswith(rest) or rest.startswith(_CONSTRAIN)):
            cursor.unread(without_stand_ins(rest))
        return header[: match.end()]
    if not cut_short:
        cursor.unread(without_stand_ins(header))
    return ""


def _may_begin_header(text: str) -> bool:
    if text[0] == _START or _CHANNEL in text:
        return True
    rest = text.lstrip().removeprefix("assistant").lstrip()
    return "assistant".startswith(rest) or "to=".startswith(rest) or rest.startswith("to=")


def _read_call(cursor: Cursor, answer: AnswerWriter, name: str) -> Reading[None]:
    answer.begin_call(name)
    yield from cursor.skip()
    if (char := (yield from cursor.peek())) and char in _CONTROLS:
        answer.arguments("{}")
    if (yield from _read_body(cursor, answer.arguments)):
        answer.end_call()


def _read_body(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Pass a message's text on, and say whether the model ended it."""
    while (found := (yield from cursor.until(_CONTROLS, sink))) in (_MESSAGE, _CONSTRAIN):
        pass
    if found in (_START, _CHANNEL):  # the model left <|end|> out
        cursor.unread(found)
    return found is not None
