"""The reply of /v1/completions."""

from collections.abc import Sequence

from tokenjet.core.outputs import CompletionOutput, RequestOutput
from tokenjet.core.params import SamplingParams
from tokenjet.engine.intake import Job
from tokenjet.server.fields import CompletionFields
from tokenjet.server.logprobs import Position, by_token_id
from tokenjet.server.reply import Json, Reply
from tokenjet.text import Detokenizer, Tokenizer


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, fields: CompletionFields, jobs: Sequence[Job], model: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(fields, jobs, model, tokenizer)
        self._tokenizer = tokenizer
        self._skips_special = jobs[0].params.skip_special_tokens
        self._offsets: dict[int, _Offsets] = {}  # by choice
        # By prompt. They come once, with its first answer, and every answer echoes them.
        self._prompt_logprobs: dict[int, list[Position | None]] = {}
        self._early: dict[int, list[CompletionOutput]] = {}

    def events(self, prompt: int, output: RequestOutput) -> bytes:
        if self.scores_prompt and prompt not in self._prompt_logprobs:
            early = self._early.setdefault(prompt, [])
            early += output.outputs
            if output.prompt_logprobs is None:
                return b""
            output.outputs = self._early.pop(prompt)
        return super().events(prompt, output)

    def _choice(
        self, index: int, output: RequestOutput, piece: CompletionOutput, first: bool
    ) -> Json:
        fields, prompt = self._fields, index // self._n
        if output.prompt_logprobs is not None:
            self._prompt_logprobs[prompt] = output.prompt_logprobs
        if fields.max_tokens == 0:
            piece.text, piece.token_ids, piece.logprobs = "", [], []
            piece.finish_reason, piece.stop_reason = "length", None
        echo = self._prompt_text(output) if first and fields.echo else None
        choice = self._text_choice(index, (echo or "") + piece.text)
        if piece.finish_reason:
            choice |= {"finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}
        if self.scores_tokens:
            choice["logprobs"] = self._scores(index, output, piece, echo)
        if fields.prompt_logprobs is not None:
            choice["prompt_logprobs"] = by_token_id(output.prompt_logprobs)
        if fields.return_token_ids:
            choice["token_ids"] = piece.token_ids
            if first:
                choice["prompt_token_ids"] = output.prompt_token_ids
        return choice

    def _scores(
        self, index: int, output: RequestOutput, piece: CompletionOutput, echo: str | None
    ) -> Json:
        if index not in self._offsets:
            self._offsets[index] = _Offsets(
                self._tokenizer, self._skips_special, output.prompt_token_ids, len(echo or "")
            )
        token_ids, offsets = piece.token_ids, self._offsets[index].of(piece.token_ids)
        positions: list[Position | None] = [*(piece.logprobs or ())]
        if echo is not None:
            offsets = self._prompt_offsets(output.prompt_token_ids, echo) + offsets
            token_ids = output.prompt_token_ids + token_ids
            positions = self._prompt_logprobs[index // self._n] + positions
        return self._logprobs.completion(token_ids, positions, offsets)

    def _prompt_text(self, output: RequestOutput) -> str:
        if output.prompt is None and self._tokenizer is not None:
            output.prompt = self._tokenizer.decode(output.prompt_token_ids)  # once for all n
        return output.prompt or ""

    def _prompt_offsets(self, token_ids: list[int], text: str) -> list[int]:
        """A BOS that the tokenizer added has no place in the text."""
        tokenizer, first = self._tokenizer, token_ids[0]
        added = bool(
            tokenizer
            and first in tokenizer.special_ids
            and not text.startswith(tokenizer.token_text(first))
        )
        return [0] * added + _Offsets(tokenizer, False, (), 0).of(token_ids[added:])

    def _plain_text(self, piece: CompletionOutput) -> str:
        return piece.text

    def _text_choice(self, index: int, text: str) -> Json:
        return {"index": index, "text": text, "logprobs": None, "finish_reason": None}


class _Offsets:
    """Where in a choice's text each of its tokens begins, in characters."""

    def __init__(
        self, tokenizer: Tokenizer | None, skip_special: bool, before: Sequence[int], start: int
    ) -> None:
        params = SamplingParams(skip_special_tokens=skip_special)
        self._detokenizer = tokenizer and Detokenizer(tokenizer, params, before)
        self._offset = start

    def of(self, token_ids: Sequence[int]) -> list[int]:
        offsets = []
        for token in token_ids:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.add((token,))) if self._detokenizer else 0
        return offsets
