"""Answers that may open with reasoning between tags, and go on with content and tool calls."""

from collections.abc import Mapping
from typing import Literal

from tokenjet.core.errors import RequestError
from tokenjet.text import lark
from tokenjet.text.dialect import Dialect, Opening
from tokenjet.text.messages import Message, Tool
from tokenjet.text.stream import MOST_PASSES, AnswerWriter, Cursor, Reading, Tools
from tokenjet.text.tags import Tags
from tokenjet.text.tokenizer import Tokenizer
from tokenjet.text.tool_formats import ToolFormat


class Tagged(Dialect):
    """`think_tags` open and close the reasoning, and are empty for a model that has none.

    A third entry is a word that follows the opening tag, as the name of Gemma's channel does.
    """

    def __init__(
        self, tokenizer: Tokenizer, think_tags: tuple[str, ...], tool_format: type[ToolFormat]
    ) -> None:
        self._tags = Tags(tokenizer)
        think_tags, self._label = think_tags[:2], "".join(think_tags[2:])
        self._think_tags = think_tags
        self._think_tags_seen = tuple(map(self._tags.seen_as, think_tags))
        self._tool_format = tool_format(self._tags)
        self.stand_ins, self.tool_text = self._tags.stand_ins, self._tool_format.text
        self.tags = (*think_tags, *tool_format.tag_names)
        ends = map(tokenizer.added_token_id, tool_format.end_names)
        self.end_token_ids = tuple(token for token in ends if token is not None)

    def read(
        self, cursor: Cursor, answer: AnswerWriter, opening: Opening, tools: Tools
    ) -> Reading[None]:
        state = self._reasoning_state(opening)
        # A special token is never prose, so it opens a thought wherever it stands.
        reopeners = tuple(tag for tag in self._think_tags_seen[:1] if tag not in self._think_tags)
        while True:
            if state != "over":
                call_openers = self._tool_format.openers if tools else ()
                yield from self._read_reasoning(cursor, answer, state == "begun", call_openers)
            if tools:
                opener = yield from self._tool_format.read(cursor, answer, tools, reopeners)
            else:
                opener = yield from cursor.until(reopeners, answer.content)
            if not opener:
                return
            cursor.unread(opener)
            state = "ahead"

    def _read_reasoning(
        self, cursor: Cursor, answer: AnswerWriter, begun: bool, call_openers: tuple[str, ...]
    ) -> Reading[None]:
        opener, closer = self._think_tags_seen
        space = yield from cursor.skip()
        tag = yield from cursor.accept_any((opener, closer))
        if not tag:
            cursor.unread(space)
            if not begun:
                return
        elif tag == opener:
            yield from cursor.accept(self._label)
        yield from cursor.skip("\n")
        if tag == closer:
            return
        ends = ("\n" + closer, closer)
        while (found := (yield from cursor.until(ends + call_openers, answer.reasoning))) and (
            found in call_openers
        ):
            # Models draft calls as they think, and they also make one without closing the
            # thought. Only how the text goes on tells which this is.
            held = [found, (yield from cursor.skip())]
            if cursor.passes <= MOST_PASSES / 2 and (
                yield from self._tool_format.call_follows(cursor)
            ):
                end = yield from cursor.until(ends, held.append)
                if not end and cursor.finish_reason == "stop" and closer not in cursor.stop_string:
                    cursor.unread("".join(held))
                    return
                cursor.unread(end or "")
            answer.reasoning("".join(held))
        yield from cursor.skip("\n")

    def grammar(
        self, opening: Opening, content: str | None, arguments: Mapping[str, str], several: bool
    ) -> str | None:
        state, budget = self._reasoning_state(opening), opening.thinking_budget
        free = budget is not None and {content, *arguments.values()} == {lark.ANY_TEXT}
        if state == "over" and (free or not arguments):
            return None
        if free:
            rules = [self._free_answer()]
        elif content == lark.ANY_TEXT and arguments:
            rules = [self._tool_format.prose_grammar(arguments)]
        else:
            choices = " | ".join(filter(None, (content, "calls" if arguments else None)))
            rules = [f"answer: {choices}"]
        if arguments and not free:
            rules.append(self._tool_format.grammar(arguments, several))
        if state == "over":
            return "\n".join(["start: answer", *rules])

        opener, closer = map(self._tags.in_grammar, self._think_tags)
        if budget is not None and not all(map(self._tags.is_token, self._think_tags)):
            raise RequestError(
                f"A budget for reasoning cannot be kept, as {self._think_tags[1]} is not one token "
                "of this model. Leave the budget out, and bound the whole answer with max_tokens.",
                "thinking_budget",
            )
        if not self._tags.is_token(self._think_tags[1]):
            rules.append(f"thought[lazy]: {lark.ANY_TEXT} {closer}")
        else:  # the reader may take the tag's spelling for the tag, so rule that out
            rules.append(f"thought: words {closer}\nwords{lark.at_most(budget)}: THOUGHT")
            rules.append(f"THOUGHT: {lark.text_without(self._think_tags[1])}")
        lead, reasoning = self._tool_format.lead, r"thought /\n{1,2}/?"
        reasoning = reasoning if state == "begun" else f"({lead} {opener} {reasoning})?"
        return "\n".join([f"start: {reasoning} answer", *rules])

    def adapt(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        return self._tool_format.adapt(messages)

    def new_call_id(self) -> str:
        return self._tool_format.new_call_id()

    def _free_answer(self) -> str:
        """The rule `answer`: any text and any calls, but no further reasoning."""
        names = (*self._tool_format.tag_names, *self._tool_format.end_names)
        tags = " | ".join(self._tags.in_grammar(tag) for tag in names if self._tags.is_token(tag))
        return f"answer: {lark.ANY_TEXT}" + f" (({tags}) {lark.ANY_TEXT})*" * bool(tags)

    def _reasoning_state(self, opening: Opening) -> Literal["ahead", "begun", "over"]:
        """Some templates write the opening tag themselves, and both tags to turn reasoning off."""
        if not self._think_tags:
            return "over"
        opener, closer = self._think_tags
        if opening.continued:
            begun = opening.continued.rfind(opener) > opening.continued.rfind(closer)
            return "begun" if begun else "over"
        tail = opening.prompt.rstrip().removesuffix(self._label)
        return "begun" if tail.endswith(opener) else "over" if tail.endswith(closer) else "ahead"
