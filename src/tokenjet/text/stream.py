"""What a format's reader works on: text that is still arriving, and the answer found in it.

A reader is a generator that yields when it needs more text. It is written as if it had the
whole text, so its result cannot depend on where the pieces were cut.
"""

import io
import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from tokenjet.core.outputs import Part, TextPart, ToolCall
from tokenjet.text.answer import Answer
from tokenjet.text.scanner import Scanner

# A text that has been read this often loops on what looks like a call. No more are sought in it.
MOST_PASSES = 16

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
Tools = Mapping[str, Mapping[str, Any]]  # the schema of each callable tool's parameters, by name
Checks = Mapping[str, Callable[[str], bool]]  # whether arguments fit, by a strict tool's name
_Part = Literal["content", "reasoning", "arguments"]

_WINDOW_CHARS = 256
_STAND_INS = re.compile("[\ud800-\udfff]")


def stand_ins(count: int, first: int = 0) -> str:
    """Characters by which a reader sees special tokens, and which never reach an answer.

    They are lone surrogates. Decoded text cannot hold one, so what only spells a token stays text.
    """
    return "".join(chr(0xD800 + first + index) for index in range(count))


def without_stand_ins(text: str) -> str:
    return text if text.isascii() else _STAND_INS.sub("", text)


class Cursor:
    """A place in the text that has arrived. Going back costs nothing, however much lies ahead."""

    __slots__ = (
        "_furthest",
        "_reread",
        "_size",
        "_text",
        "finish_reason",
        "position",
        "stop_string",
    )

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")
        self.position = self._size = self._furthest = self._reread = 0
        self.finish_reason: str | None = None  # set once all the text has arrived
        self.stop_string = ""  # the one that ended it, if that has a tag

    @property
    def passes(self) -> float:
        """How often the text has been read again. To stay linear, stop guessing as this grows."""
        return self._reread / (max(self._furthest, self.position) + _WINDOW_CHARS)

    def append(self, text: str) -> None:
        self._text.seek(self._size)
        self._size += self._text.write(text)

    def rewind(self, position: int) -> None:
        self._furthest = max(self._furthest, self.position)
        self._reread += self.position - position
        self.position = position

    def unread(self, text: str) -> None:
        """Put `text` back, in place of as much of what was last read."""
        self.rewind(self.position - len(text))
        self._text.seek(self.position)
        self._text.write(text)

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, unread. There are fewer only at the end."""
        while self._size - self.position < count and not self.finish_reason:
            yield
        return self._ahead(count)

    def next(self) -> Reading[str]:
        """Read one character, or "" at the end."""
        char = yield from self.peek()
        self.position += len(char)
        return char

    def accept(self, expected: str) -> Reading[bool]:
        """Read `expected` if it comes next, waiting no longer than it takes to tell."""
        while (ahead := self._ahead(len(expected))) != expected:
            if self.finish_reason or not expected.startswith(ahead):
                return False
            yield
        self.position += len(expected)
        return True

    def accept_any(self, choices: Iterable[str]) -> Reading[str]:
        """Read the first of `choices` that comes next, and return it. Or else return ""."""
        for choice in choices:
            if (yield from self.accept(choice)):
                return choice
        return ""

    def follows(self, choices: Sequence[str]) -> Reading[bool]:
        """Whether, after any space, one of `choices` comes or the text ends within one."""
        space, count = (yield from self.skip()), 1
        while True:
            ahead = yield from self.peek(count)
            possible = any(choice.startswith(ahead) for choice in choices)
            if not possible or ahead in choices or len(ahead) < count:
                self.unread(space)
                return possible
            count += 1

    def ends_turn(self) -> Reading[bool]:
        """Whether the text ends here, and was not cut off."""
        return not (yield from self.peek()) and self.finish_reason == "stop"

    def skip(self, chars: str = " \t\r\n") -> Reading[str]:
        """Read a run of `chars`, and return it."""
        run = ""
        while (char := (yield from self.peek())) and char in chars:
            run += char
            self.position += 1
        return run

    def until(self, targets: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Pass text to `sink` as it comes. Read the first target and return it; None at the end."""
        scanner = Scanner(targets)
        while True:
            clear, found, rest = scanner.scan(piece := self._ahead(_WINDOW_CHARS))
            self.position += len(piece) - len(rest)
            sink(clear)
            if found is not None:
                return found
            if self.position < self._size:
                continue
            if self.finish_reason:
                sink(scanner.flush())
                return None
            yield

    def _ahead(self, count: int) -> str:
        self._text.seek(self.position)
        return self._text.read(count)


class AnswerWriter:
    """Collects what a reader finds, up to a stop string, until `take` hands it over.

    A stop string is sought within each part, so the markup between them cannot set one off.
    A call that fails its tool's check is never complete.
    """

    def __init__(
        self,
        new_call_id: Callable[[], str],
        parallel_tool_calls: bool,
        stops: Sequence[str],
        include_stop: bool,
        checks: Checks,
    ) -> None:
        self._checks = checks
        self._check: Callable[[str], bool] | None = None  # of the last call begun
        self._arguments: list[str] = []  # what it will be given
        self._new_call_id = new_call_id
        self._parallel = parallel_tool_calls
        self._stops = Scanner(stops) if stops else None
        self._include_stop = include_stop
        self._part: _Part = "content"  # the last one written to
        self._parts: list[Part] = []
        self.num_calls = 0
        self.armed = True  # whether a stop string that ends now counts
        self.stop_string: str | None = None
        self.latest = ""  # the text last given, or its end from the stop string on

    def content(self, text: str) -> None:
        self._write("content", text)

    def reasoning(self, text: str) -> None:
        self._write("reasoning", text)

    def begin_call(self, name: str) -> None:
        self.flush()
        self.num_calls += 1
        name = without_stand_ins(name)
        self._check, self._arguments = self._checks.get(name), []
        if self._shows_call:
            self._parts.append(ToolCall(self.num_calls - 1, self._new_call_id(), name, ""))

    def arguments(self, text: str) -> None:
        if self._shows_call:
            self._write("arguments", text)

    def end_call(self) -> None:
        """The arguments were written to their end."""
        self.flush()
        if self._shows_call and (not self._check or self._check("".join(self._arguments))):
            self._parts.append(ToolCall(self.num_calls - 1, None, None, "", complete=True))

    def checked(
        self, cursor: Cursor, read: Callable[["AnswerWriter"], Reading[bool]]
    ) -> Reading[bool]:
        """Run a reader of calls that no grammar may have enforced, and hold back what it writes.

        If a strict tool's call fails its check or does not end, read nothing and say so.
        """
        if not self._checks:
            return (yield from read(self))
        draft = AnswerWriter(self._new_call_id, True, (), False, self._checks)
        start = cursor.position
        found = yield from read(draft)
        held = draft.take("")
        fits = all(call.complete or call.name not in self._checks for call in held.tool_calls)
        if not fits:
            cursor.rewind(start)
        for part in held.parts if fits else ():
            if isinstance(part, TextPart):
                self._write(part.kind, part.text)
                continue
            self.begin_call(part.name or "")
            self._check = None  # the draft has made it
            self.arguments(part.arguments)
            if part.complete:
                self.end_call()
        return found and fits

    @property
    def holds_text(self) -> bool:
        """Whether some text may yet turn out to begin a stop string."""
        return bool(self._stops and self._stops.held)

    def flush(self) -> None:
        if self._stops:
            self._keep(self._stops.flush())

    def take(self, text: str) -> Answer:
        piece, self._parts = Answer(tuple(self._parts), text), []
        return Answer.join([piece]) if len(piece.parts) > 1 else piece

    @property
    def _shows_call(self) -> bool:
        return self.stop_string is None and (self._parallel or self.num_calls == 1)

    def _write(self, part: _Part, text: str) -> None:
        text = without_stand_ins(text)
        if not text or self.stop_string is not None:
            return
        if part != self._part:
            self.flush()
            self._part = part
        self.latest = text
        if self._stops:
            text, self.stop_string, rest = self._stops.scan(text, self.armed)
            if self.stop_string is not None:
                self.latest = self.stop_string + rest
                text += self.stop_string if self._include_stop else ""
        self._keep(text)

    def _keep(self, text: str) -> None:
        if text and self._part == "arguments":
            self._parts.append(ToolCall(self.num_calls - 1, None, None, text))
            if self._check:
                self._arguments.append(text)
        elif text and self._part != "arguments":
            self._parts.append(TextPart(self._part, text))
