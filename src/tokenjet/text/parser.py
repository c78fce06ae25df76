"""One chat output's tokens to text, reasoning, content and tool calls, as they arrive."""

from collections.abc import Sequence
from dataclasses import replace

from tokenjet.core.params import SamplingParams
from tokenjet.text.answer import Answer
from tokenjet.text.detokenizer import Detokenizer
from tokenjet.text.dialect import Dialect, Opening
from tokenjet.text.scanner import Scanner
from tokenjet.text.stream import AnswerWriter, Cursor, Tools
from tokenjet.text.strict import Schemas, checks_for_answer
from tokenjet.text.tokenizer import Tokenizer


class OutputParser:
    """From `ChatTurn.parser()`. It takes token ids, since tags may be tokens that text leaves out.

    The joined pieces are the same however the tokens are grouped, and no output makes it raise.
    It takes the place of a `Detokenizer`, and has its `stop_string` and `num_tokens`. Stop strings
    see reasoning, content and arguments. Only one that names a tag sees the markup around them.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        dialect: Dialect,
        params: SamplingParams,
        prompt_token_ids: Sequence[int],
        opening: Opening,
        tools: Tools,
        strict: Schemas,
        parallel_tool_calls: bool,
    ) -> None:
        self.stop_string: str | None = None
        self.num_tokens = 0
        self._params = params
        self._stand_ins = dialect.stand_ins
        self._special_ids = tokenizer.special_ids
        self._hidden_ids = tokenizer.special_ids if dialect.hides_special_tokens else ()
        unstopped = replace(params, stop=()) if params.stop else params
        self._detokenizer = Detokenizer(tokenizer, unstopped, prompt_token_ids)
        self._text = ""  # decoded, and not yet returned

        tag_stops = [stop for stop in params.stop if any(tag in stop for tag in dialect.tags)]
        self._tag_stops = Scanner(tag_stops) if tag_stops else None
        self._writer = AnswerWriter(
            dialect.new_call_id,
            parallel_tool_calls,
            [stop for stop in params.stop if stop not in tag_stops],
            params.include_stop_str_in_output,
            checks_for_answer(strict),
        )
        self._cursor = Cursor()
        self._reader = dialect.read(self._cursor, self._writer, opening, tools)

    def add(self, token_ids: Sequence[int], finish_reason: str | None = None) -> Answer:
        """Take new tokens, and return the next piece of the answer, which may be empty.

        Give the step loop's `finish_reason` with the last tokens, as to a `Detokenizer`.
        """
        if self._cursor.finish_reason:
            return Answer()
        text, start = "", 0
        for end, token in enumerate(token_ids, 1):
            is_last = end == len(token_ids)
            alone = self._params.stop or token in self._special_ids or token in self._stand_ins
            if not (is_last or alone):
                continue  # a run of plain text is read in one piece
            if alone and start < end - 1:
                self._read(token_ids[start : end - 1], None)
                start = end - 1
            self._read(token_ids[start:end], finish_reason if is_last else None)
            start = end
            if self.stop_string is not None:
                break
            text += self._take_clear_text()
        if finish_reason := ("stop" if self.stop_string is not None else finish_reason):
            text += self._finish(finish_reason)
        return self._writer.take(text)

    def _read(self, token_ids: Sequence[int], finish_reason: str | None) -> None:
        """Take a run of plain tokens, or any one token."""
        piece = self._detokenizer.add(token_ids, finish_reason)
        self._text += piece
        self.num_tokens += len(token_ids)
        self._writer.armed = armed = self.num_tokens > self._params.min_tokens
        token = token_ids[0]
        piece = self._stand_ins.get(token, "" if token in self._hidden_ids else piece)
        if self._tag_stops:
            piece, self.stop_string, _ = self._tag_stops.scan(piece, armed)
        self._cursor.append(piece)
        next(self._reader, None)
        self.stop_string = self._writer.stop_string or self.stop_string

    def _take_clear_text(self) -> str:
        """The text so far, unless a stop string could still begin in it."""
        if self._params.stop:
            latest, self._writer.latest = self._writer.latest, ""
            # The reader lags while it cannot tell markup from a part.
            caught_up = latest and self._text.endswith(latest)
            held = self._writer.holds_text or (self._tag_stops and self._tag_stops.held)
            if held or not caught_up:
                return ""
        text, self._text = self._text, ""
        return text

    def _finish(self, finish_reason: str) -> str:
        """Let the reader end, and return the last of the text."""
        cursor, writer = self._cursor, self._writer
        cursor.finish_reason, cursor.stop_string = finish_reason, self.stop_string or ""
        cursor.append(self._tag_stops.flush() if self._tag_stops else "")
        next(self._reader, None)
        writer.flush()
        if (stop := writer.stop_string or self.stop_string) is None:
            return self._text
        self.stop_string = stop
        start = self._text.rfind(writer.latest if writer.stop_string else stop)
        shown = stop if self._params.include_stop_str_in_output else ""
        return self._text if start < 0 else self._text[:start] + shown
