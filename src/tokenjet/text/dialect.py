"""What a chat needs to know about the way that a model writes its answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenjet.text.messages import Message, Tool
from tokenjet.text.stream import AnswerWriter, Cursor, Reading, Tools
from tokenjet.text.tool_formats import new_call_id
from tokenjet.text.tool_text import ToolText


@dataclass(frozen=True, slots=True)
class Opening:
    """Where the prompt leaves off."""

    prompt: str
    continued: str | None  # the content of the last message, if the model goes on with it
    thinking_budget: int | None = None  # the most tokens of reasoning that may follow


class Dialect(ABC):
    stand_ins: Mapping[int, str]  # tokens that the reader sees as these characters
    tags: tuple[str, ...] = ()  # a stop string that has one of these is sought in the markup too
    end_token_ids: tuple[int, ...] = ()  # end a turn, whatever the model's config lists
    tool_text: ToolText | None = None  # for a template that has no place for tools
    hides_special_tokens = False  # even if the request asks to see them

    @abstractmethod
    def read(
        self, cursor: Cursor, answer: AnswerWriter, opening: Opening, tools: Tools
    ) -> Reading[None]:
        """Read a whole answer. With no `tools`, it has no calls."""

    @abstractmethod
    def grammar(
        self, opening: Opening, content: str | None, arguments: Mapping[str, str], several: bool
    ) -> str | None:
        """Any reasoning, and then either `content` or calls of the tools in `arguments`.

        Both hold Lark expressions. None means that `content` needs nothing around it. If
        `content` is `lark.ANY_TEXT`, the model writes freely until it begins a call. If the
        `arguments` are too, the grammar is there only for the opening's `thinking_budget`.
        """

    @abstractmethod
    def adapt(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        """The history as the template needs it. The arguments are copies, free to change."""

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """The template's variables for OpenAI's `reasoning_effort`."""
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"}

    def new_call_id(self) -> str:
        return new_call_id()
