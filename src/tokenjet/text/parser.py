"""One chat output's tokens to reasoning, content and tool calls, as they arrive."""

from collections import deque
from collections.abc import Sequence

from tokenjet.core.params import SamplingParams
from tokenjet.text.answer import Answer
from tokenjet.text.detokenizer import Detokenizer
from tokenjet.text.dialect import Dialect, Opening
from tokenjet.text.stream import AnswerWriter, Cursor
from tokenjet.text.tokenizer import Tokenizer


class OutputParser:
    """From `ChatTurn.parser()`. It takes token ids, since tags may be tokens that text leaves out.

    The joined pieces are the same however the tokens are grouped, and no output makes it raise.
    It finds stop strings as `Detokenizer` does, so it can follow one or take its place.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        dialect: Dialect,
        params: SamplingParams,
        prompt_token_ids: Sequence[int],
        opening: Opening,
        tool_names: frozenset[str],
        parallel_tool_calls: bool,
    ) -> None:
        skipped: frozenset[int] = frozenset()
        if dialect.hides_special_tokens:
            skipped = tokenizer.special_ids.union(dialect.markers)
        elif params.skip_special_tokens:
            skipped = tokenizer.special_ids
        self._detokenizer = Detokenizer(tokenizer, params, prompt_token_ids, skipped=skipped)
        self._markers = {id_: text for id_, text in dialect.markers.items() if id_ in skipped}
        self._end_token_ids = {*params.stop_token_ids, tokenizer.eos_token_id}
        self._has_stops = bool(params.stop)
        # A marker waits here, with its place in the text, while text before it is held back.
        self._waiting: deque[tuple[int, str]] = deque()
        self._num_chars = 0
        self._cursor = Cursor()
        self._writer = AnswerWriter(dialect.new_call_id, parallel_tool_calls)
        self._reader = dialect.read(self._cursor, self._writer, opening, tool_names)

    @property
    def called_tools(self) -> bool:
        """If so, OpenAI's finish reason is "tool_calls" in place of "stop"."""
        return self._writer.num_calls > 0

    @property
    def stop_string(self) -> str | None:
        """As in `Detokenizer`."""
        return self._detokenizer.stop_string

    @property
    def num_tokens(self) -> int:
        """As in `Detokenizer`."""
        return self._detokenizer.num_tokens

    def add(self, token_ids: Sequence[int], finish_reason: str | None = None) -> Answer:
        """Take new tokens, and return the next piece of the answer, which may be empty.

        Give `finish_reason` with the last tokens. One call with all of them gives the whole answer.
        """
        if self._cursor.ended:
            return Answer()
        # "stop" may stand for a stop string, whose last token can hold text to keep.
        ends_on_token = finish_reason == "stop" and not self._has_stops
        text = ""
        for index, token in enumerate(token_ids, 1 - len(token_ids)):
            is_last = index == 0 and finish_reason == "stop"
            is_end = is_last and (ends_on_token or token in self._end_token_ids)
            if token in self._markers and self.stop_string is None:
                self._waiting.append((self._detokenizer.num_chars, self._markers[token]))
            text += self._place_markers(self._detokenizer.add((token,), "stop" if is_end else None))
        if finish_reason is not None or self.stop_string is not None:
            text += self._place_markers(self._detokenizer.add((), "length"))
            self._cursor.ended = True
        self._cursor.append(text)
        next(self._reader, None)
        return self._writer.take()

    def _place_markers(self, piece: str) -> str:
        start = self._num_chars
        self._num_chars += len(piece)
        text = ""
        while self._waiting and self._waiting[0][0] <= self._num_chars:
            place, marker = self._waiting.popleft()
            text += piece[: place - start] + marker
            piece, start = piece[place - start :], place
        return text + piece
