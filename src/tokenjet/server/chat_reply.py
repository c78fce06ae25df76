"""The reply of /v1/chat/completions."""

from collections.abc import Sequence

from tokenjet.core.outputs import CompletionOutput, RequestOutput, ToolCall
from tokenjet.engine.intake import Job
from tokenjet.server.fields import ChatFields
from tokenjet.server.logprobs import by_token_id
from tokenjet.server.reply import Json, Reply
from tokenjet.text import Tokenizer


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, fields: ChatFields, jobs: Sequence[Job], model: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(fields, jobs, model, tokenizer)
        self._shows_reasoning = fields.include_reasoning is not False
        self._callers: set[int] = set()  # the choices that have called a tool

    def _choice(
        self, index: int, output: RequestOutput, piece: CompletionOutput, first: bool
    ) -> Json:
        stream = self.streams
        message: Json = {"role": "assistant"} if first else {}
        if first or piece.content:
            message["content"] = piece.content or (None if piece.tool_calls else "")
        reasoning = piece.reasoning if self._shows_reasoning else None
        if reasoning or not stream:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if piece.tool_calls:
            self._callers.add(index)
            message["tool_calls"] = [_call(call, stream) for call in piece.tool_calls]
        called = piece.finish_reason == "stop" and index in self._callers
        choice: Json = {
            "index": index,
            "delta" if stream else "message": message,
            "logprobs": None,
            "finish_reason": "tool_calls" if called else piece.finish_reason,
        }
        if piece.finish_reason:
            choice["stop_reason"] = piece.stop_reason
        if piece.logprobs is not None:
            choice["logprobs"] = self._logprobs.chat(piece.token_ids, piece.logprobs)
        if self._fields.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _beside_choices(self, output: RequestOutput) -> Json:
        extra: Json = {}
        if self.scores_prompt:
            extra["prompt_logprobs"] = by_token_id(output.prompt_logprobs)
        if self._fields.return_token_ids:
            extra["prompt_token_ids"] = output.prompt_token_ids
        return extra

    def _plain_text(self, piece: CompletionOutput) -> str | None:
        if piece.tool_calls or (piece.reasoning and self._shows_reasoning):
            return None
        return piece.content

    def _text_choice(self, index: int, text: str) -> Json:
        return {"index": index, "delta": {"content": text}, "logprobs": None, "finish_reason": None}


def _call(call: ToolCall, stream: bool) -> Json:
    place = {"index": call.index} if stream else {}
    if call.id is None:
        return {**place, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**place, "id": call.id, "type": "function", "function": function}
