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
        skipped = frozenset(dialect.stand_ins)
        if params.skip_special_tokens or dialect.hides_special_tokens:
            special = tokenizer.special_ids
            skipped = special if skipped <= special else special | skipped
        self._detokenizer = Detokenizer(tokenizer, params, prompt_token_ids, skipped=skipped)
        self._stand_ins = dialect.stand_ins
        self._params = params
        self._special_ids = tokenizer.special_ids
        # A stand-in waits here, with its place in the text, while text before it is held back.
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
        num_read = 0
        for count, token in enumerate(token_ids, 1):
            if count < len(token_ids) and not self._params.stop and token not in self._stand_ins:
                continue  # a run of plain text is read in one piece
            if num_read < count - 1:
                self._read(self._detokenizer.add(token_ids[num_read : count - 1]))
            num_read = count
            is_end = finish_reason == "stop" and count == len(token_ids) and self._may_end(token)
            if token in self._stand_ins:
                self._waiting.append((self._detokenizer.num_chars, self._stand_ins[token]))
            self._read(self._detokenizer.add((token,), "stop" if is_end else None))
            if self.stop_string is not None:
                break
        if finish_reason is not None or self.stop_string is not None:
            self._cursor.ended = True
            self._read(self._detokenizer.add((), "length"))
        return self._writer.take()

    def _may_end(self, token: int) -> bool:
        """Whether "stop" came from this token, and not from a stop string that it completes."""
        params = self._params
        return not params.stop or token in params.stop_token_ids or token in self._special_ids

    def _read(self, piece: str) -> None:
        self._cursor.append(self._place_stand_ins(piece))
        next(self._reader, None)

    def _place_stand_ins(self, piece: str) -> str:
        start = self._num_chars
        self._num_chars += len(piece)
        text = ""
        while self._waiting and self._waiting[0][0] <= self._num_chars:
            place, stand_in = self._waiting.popleft()
            text += piece[: place - start] + stand_in
            piece, start = piece[place - start :], place
        return text + piece
