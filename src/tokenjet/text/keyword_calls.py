"""Tool calls whose arguments have bare keys: Gemma 4's own form, and lists of Python calls."""

import json
import re
from collections.abc import Mapping
from functools import partial

from tokenjet.text import lark, tool_text
from tokenjet.text.keyword_grammar import KeywordGrammar, Syntax
from tokenjet.text.literals import from_literal, to_json
from tokenjet.text.stream import (
    MOST_PASSES,
    AnswerWriter,
    Cursor,
    Reading,
    Tools,
    without_stand_ins,
)
from tokenjet.text.tool_formats import ToolFormat

_DEEPEST = 100
_WORD = re.compile(r"[\w.:/-]")


class Gemma4(ToolFormat):
    """<|tool_call>call:NAME{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>. Text has no escapes."""

    tag_names = _OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
    opener_names = (_OPENER,)
    end_names = ("<|tool_response>",)
    text = tool_text.GEMMA4

    def call_follows(self, cursor: Cursor) -> Reading[bool]:
        return (yield from cursor.peek(5)) == "call:"

    def _read_untagged(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        return answer.checked(cursor, partial(self._read_bare, cursor, tools=tools))

    def _read_bare(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        if not (start := (yield from cursor.accept_any(f"call:{name}{{" for name in tools))):
            return False
        cursor.unread(start)
        yield from self._read_tagged(cursor, answer, tools, "")
        return True

    def _read_tagged(
        self, cursor: Cursor, answer: AnswerWriter, tools: Tools, opener: str
    ) -> Reading[None]:
        seen = (yield from cursor.skip()) + (yield from cursor.accept_any(("call:", ":")))
        name = yield from _read_word(cursor)
        if not name or (yield from cursor.peek()) != "{":
            answer.content(opener + seen + name)
            return
        answer.begin_call(name)
        closer = self._seen[self._CLOSER]
        if (yield from self._read_value(cursor, answer, 0)):
            answer.end_call()
            yield from cursor.skip(" \t\r\n}")
            yield from cursor.accept(closer)
        else:  # what is left of a broken call is no content
            yield from cursor.until((closer,), lambda _: None)

    def _read_value(self, cursor: Cursor, answer: AnswerWriter, depth: int) -> Reading[bool]:
        """Write it as JSON, and say whether it ended."""
        quote = self._seen[self._QUOTE]
        yield from cursor.skip()
        if (yield from cursor.accept(quote)):
            answer.arguments('"')
            end = yield from cursor.until(
                (quote,), lambda text: answer.arguments(to_json(text)[1:-1])
            )
            answer.arguments('"' if end else "")
            return end is not None
        if not (opener := (yield from cursor.accept_any("{["))):
            return (yield from self._read_unquoted(cursor, answer))
        answer.arguments(opener)
        closer, separator = "}" if opener == "{" else "]", ""
        while depth < _DEEPEST:
            yield from cursor.skip(" \t\r\n,")
            # The call's closing tag may stand for its last brace.
            tags = (closer,) if depth else (closer, self._seen[self._CLOSER])
            if (yield from cursor.accept_any(tags)):
                answer.arguments(closer)
                return True
            if opener == "{":
                if (key := (yield from self._read_key(cursor))) is None:
                    break
                separator += f"{to_json(key)}: "
            answer.arguments(separator)
            if not (yield from self._read_value(cursor, answer, depth + 1)):
                break
            separator = ", "
        return False

    def _read_unquoted(self, cursor: Cursor, answer: AnswerWriter) -> Reading[bool]:
        """A literal, or text. Models leave out a text's opening quote, and keep the closing one."""
        quote, closer, rest = self._seen[self._QUOTE], self._seen[self._CLOSER], list[str]()
        if not (text := (yield from _read_literal(cursor, ",}]", (quote, closer)))):
            return False
        value = None if (yield from cursor.peek(len(quote))) == quote else from_literal(text)
        if not value and cursor.passes <= MOST_PASSES / 2:  # the rest is for later calls
            end = yield from cursor.until((quote, closer), rest.append)
            if end != quote or "".join(rest).rstrip().endswith((":", ",", "[", "{")):
                cursor.unread("".join(rest) + (end or ""))
                rest.clear()
        answer.arguments(value or to_json(text + "".join(rest)))
        return True

    def _read_key(self, cursor: Cursor) -> Reading[str | None]:
        quote, parts = self._seen[self._QUOTE], list[str]()
        if (yield from cursor.accept(quote)):
            yield from cursor.until((quote,), parts.append)
        elif text := (yield from _read_literal(cursor, ":", (self._seen[self._CLOSER],))):
            parts.append(json.loads(_literal_as_json(text)) if text[0] == '"' else text)
        named = parts and isinstance(parts[0], str) and (yield from cursor.accept(":"))
        return "".join(parts) if named else None

    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        opener, closer, quote = map(self._tags.in_grammar, self.tag_names)
        quote *= self._tags.is_token(self._QUOTE)
        text = lark.text_without(self._QUOTE)
        # Its template sorts the keys, and so the model does.
        syntax = Syntax(":", ",", quote=quote, text=text, nests=True, sorts_keys=True)
        keywords, choices = KeywordGrammar(syntax), []
        for name, expression in arguments.items():
            members = keywords.arguments(expression)
            body = expression if members is None else f'"{{" {members} "}}"'
            choices.append(f"{lark.literal(f'call:{name}')} {body}")
        calls = f"calls: ({opener} call {closer}){'+' * several}"
        return "\n".join([calls, f"call: {' | '.join(choices)}", *keywords.rules])


class Pythonic(ToolFormat):
    """[f(a=1, b="x"), g()], at the start of the answer or after a tag. Nothing is run."""

    tag_names = "<|python_start|>", "<|python_tag|>", "<|python_end|>"
    opener_names = tag_names[:2]
    text = tool_text.PYTHONIC

    def _read_tagged(
        self, cursor: Cursor, answer: AnswerWriter, tools: Tools, opener: str
    ) -> Reading[None]:
        space = yield from cursor.skip()
        if not (yield from self._read_untagged(cursor, answer, tools)):
            answer.content(opener + space)

    def _read_untagged(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        return answer.checked(cursor, partial(self._read_list, cursor, tools=tools))

    def _read_list(self, cursor: Cursor, answer: AnswerWriter, tools: Tools) -> Reading[bool]:
        if not (yield from cursor.accept("[")):
            return False
        space, found = (yield from cursor.skip()), False
        while name := (yield from self._read_name(cursor, tools, found)):
            answer.begin_call(name)
            if not (yield from self._read_arguments(cursor, answer)):
                return True
            answer.end_call()
            found = True
            yield from cursor.skip(" \t\r\n,")
        if not found:
            cursor.unread("[" + space)
        elif (yield from cursor.accept("]")):
            yield from cursor.accept(self._seen["<|python_end|>"])
        return found

    def _read_name(self, cursor: Cursor, tools: Tools, any_name: bool) -> Reading[str]:
        """A name and its bracket, if keywords follow or nothing does. Or else read nothing."""
        name = yield from _read_word(cursor)
        bracket = yield from cursor.accept_any("(")
        ahead = (yield from cursor.skip()) + (key := (yield from _read_word(cursor)))
        ahead += yield from cursor.skip()
        follows = (yield from cursor.peek()) in (("=",) if key else (")", "*"))
        is_call = name and bracket and follows and (any_name or name in tools)
        cursor.unread(ahead if is_call else name + bracket + ahead)
        return name if is_call else ""

    def _read_arguments(self, cursor: Cursor, answer: AnswerWriter) -> Reading[bool]:
        if (yield from cursor.accept("**")):
            text = _literal_as_json((yield from _read_literal(cursor, ")")))
            answer.arguments(text)
            return text.startswith("{") and (yield from cursor.accept(")"))
        answer.arguments("{")
        separator = ""
        while True:
            yield from cursor.skip(" \t\r\n,")
            if (yield from cursor.accept(")")):
                answer.arguments("}")
                return True
            key = yield from _read_word(cursor)
            yield from cursor.skip()
            if not (key and (yield from cursor.accept("="))):
                return False
            yield from cursor.skip()
            if not (text := (yield from _read_literal(cursor, ",)"))):
                return False
            answer.arguments(f"{separator}{to_json(key)}: {_literal_as_json(text)}")
            separator = ", "

    def grammar(self, arguments: Mapping[str, str], several: bool) -> str:
        keywords = KeywordGrammar(Syntax("=", ", ", ("True", "False"), "None"))
        firsts, laters = [], []
        for i, (name, expression) in enumerate(arguments.items()):
            members = keywords.arguments(expression)
            body = f'"**" {expression}' if members is None else members
            keywords.rules.append(f'arguments{i}: {body} ")"')
            # One lexeme, which no prose begins with.
            firsts.append(f"{lark.literal(f'[{name}(')} arguments{i}")
            laters.append(f"{lark.literal(f', {name}(')} arguments{i}")
        more = f" ({' | '.join(laters)})*" * several
        return "\n".join([f'calls: ({" | ".join(firsts)}){more} "]"', *keywords.rules])

    def prose_grammar(self, arguments: Mapping[str, str]) -> str:
        starts = " | ".join(lark.literal(f"{name}(") for name in arguments)
        call = rf"/\s*\[\s*/ ({starts}) {lark.ANY_TEXT}"
        return f"answer: calls | PROSE\nPROSE: {lark.text_without(*self.opener_names)} & ~({call})"


def _read_word(cursor: Cursor) -> Reading[str]:
    chars = []
    while _WORD.match((yield from cursor.peek())):
        chars.append((yield from cursor.next()))
    return "".join(chars)


def _read_literal(cursor: Cursor, ends: str, tags: tuple[str, ...] = ()) -> Reading[str]:
    """The text up to a tag, or to one of `ends` outside quotes and brackets; "" if none comes."""
    chars, depth = list[str](), 0
    while char := (yield from cursor.peek()):
        if tag := (yield from cursor.accept_any(tags)):
            cursor.unread(tag)
        if tag or (not depth and char in ends):
            return without_stand_ins("".join(chars)).strip()
        if char in "\"'" and (depth or chars in ([], ["r"])):
            chars.append(quote := (yield from cursor.accept_any((char * 3, char))))
            while (yield from cursor.until((quote, "\\"), chars.append)) == "\\":
                chars.append("\\" + (yield from cursor.next()))
            chars.append(quote)
        else:
            chars.append((yield from cursor.next()))
            depth = max(depth + (char in "([{") - (char in ")]}"), 0)
    return ""


def _literal_as_json(text: str) -> str:
    """What is no literal is a string without its quotes."""
    return from_literal(text) or to_json(text)
