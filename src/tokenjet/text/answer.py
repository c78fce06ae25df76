"""A chat answer in its parts: reasoning, content and tool calls, in the order of writing."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from msgspec import Struct

from tokenjet.core.outputs import Part, TextPart, ToolCall


class Answer(Struct, frozen=True):
    """A whole answer, or a piece of one. It is false when it has no parts."""

    parts: tuple[Part, ...] = ()
    text: str = ""  # as the model wrote it, markup and all

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def content(self) -> str:
        return self._text_of("content")

    @property
    def reasoning(self) -> str:
        return self._text_of("reasoning")

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])

    @classmethod
    def join(cls, pieces: Iterable["Answer"]) -> "Answer":
        """The answer that a client builds from these pieces."""
        pieces = list(pieces)
        runs = groupby((part for piece in pieces for part in piece.parts), _identity)
        parts = tuple(_merged(list(run)) for _, run in runs)
        return cls(parts, "".join(piece.text for piece in pieces))

    def _text_of(self, kind: str) -> str:
        return "".join([p.text for p in self.parts if isinstance(p, TextPart) and p.kind == kind])


def _identity(part: Part) -> str | int:
    return part.kind if isinstance(part, TextPart) else part.index


def _merged(run: list[Part]) -> Part:
    text = "".join(part.text if isinstance(part, TextPart) else part.arguments for part in run)
    first, last = run[0], run[-1]
    if isinstance(first, TextPart):
        return TextPart(first.kind, text)
    return replace(first, arguments=text, complete=isinstance(last, ToolCall) and last.complete)
