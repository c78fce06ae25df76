"""OpenAI's /v1/responses."""

import itertools
import time
import uuid
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.json import decode, encode

from tokenjet.server.errors import ApiError
from tokenjet.server.protocols.base import GenerationRequest, Json, ReplyContext
from tokenjet.server.protocols.body import check_structure
from tokenjet.server.protocols.openai import error_fields
from tokenjet.server.protocols.parts import OpenPart, PartsProtocol
from tokenjet.server.protocols.responses_input import Item, ResponsesBody, read_items
from tokenjet.server.store import KeyStore, StoredResponse

# By the type of an item: its id's prefix, its text's events, and the text's key in the last one.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class Responses(PartsProtocol[ResponsesBody]):
    body_type = ResponsesBody

    def __init__(self, body: ResponsesBody, context: ReplyContext) -> None:
        super().__init__(body, context)
        # Its items' ids have it too, so that a reference to one leads to the response.
        self._stem = (context.store.parent.replica if context.store else "") + uuid.uuid4().hex
        self._store = None if body.store is False else context.store
        self._offered = body.offered()
        self._numbers = itertools.count()
        self._created = int(time.time())
        self._state: Json = {"status": "in_progress"}
        self._type = ""  # of the open item
        self._place: Json = {}  # what each event of its text says of it

    @classmethod
    def recall(
        cls, body: ResponsesBody, store: KeyStore, hold: Callable[[int], None]
    ) -> ResponsesBody:
        items, outputs = body.items.copy(), dict[str, dict[str | None, Item]]()
        for index, item in enumerate(items):
            if item.kind == "item_reference":
                id_ = "resp_" + (item.id or "").partition("_")[2].rpartition("_")[0]
                if id_ not in outputs and (stored := store.get(id_)):
                    hold(len(stored.response))
                    output = decode(stored.response, type=_Output).output
                    outputs[id_] = {found.id: found for found in output}
                if (found := outputs.get(id_, {}).pop(item.id, None)) is None:
                    raise _not_found(item.id or "", f"input[{index}].id", None)
                items[index] = found
        if previous := body.previous_response_id:
            read_items(items)  # so that an error has the index that the client knows
            if (stored := store.get(previous)) is None:
                raise _not_found(previous, "previous_response_id", "previous_response_not_found")
            hold(len(stored.items))
            check_structure(bytearray(stored.items))
            items = decode(stored.items, type=list[Item]) + items
        return msgspec.structs.replace(body, input=items)

    @classmethod
    def request(cls, body: ResponsesBody) -> GenerationRequest:
        constraint, sampling = body.constraint(), {}
        names = {"prompt": "input", "messages": "input"}
        names["structured_outputs"] = "text.format" if constraint else "tools"
        if body.max_output_tokens is not None:
            sampling["max_tokens"], names["max_tokens"] = (
                body.max_output_tokens,
                "max_output_tokens",
            )
        return body.chat_request(body.chat(), sampling, constraint, names)

    @classmethod
    def error_body(cls, error: ApiError) -> bytes:
        return encode({"error": error_fields(error)})

    def error_events(self, error: ApiError) -> bytes:
        fields = error_fields(error)
        # The flat fields are the documented ones, and the openai package raises on the nested.
        self._send("error", code=error.code, message=str(error), param=error.param, error=fields)
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._state = {"status": "failed", "error": {"code": code, "message": str(error)}}
        self._send("response.failed", response=self._reply())
        return self._take_events()

    def _send(self, kind: str, **fields: Any) -> None:
        super()._send(kind, sequence_number=next(self._numbers), **fields)

    def _begin(self) -> None:
        self._send("response.created", response=self._reply())
        self._send("response.in_progress", response=self._reply())

    def _open(self, part: OpenPart) -> None:
        item = self._item(part, "in_progress")
        self._type = item["type"]
        self._place = {"item_id": item["id"], "output_index": part.index}
        contents = item.get("content", [])
        bare = item | {"content": []} if contents else item
        self._send("response.output_item.added", output_index=part.index, item=bare)
        for content in contents:
            self._place["content_index"] = 0
            self._send("response.content_part.added", **self._place, part=content)

    def _extend(self, part: OpenPart, text: str) -> None:
        if self._type != "custom_tool_call":  # whose input is known once its JSON is whole
            self._send_text("delta", delta=text)

    def _close(self, part: OpenPart) -> Json:
        item = self._item(part, "completed" if part.complete else "incomplete")
        if self._type == "custom_tool_call":
            self._send_text("delta", delta=item["input"])
        self._send_text("done", **{_ITEMS[self._type][2]: item.get("input", part.text)})
        for content in item.get("content", ()):
            self._send("response.content_part.done", **self._place, part=content)
        self._send("response.output_item.done", output_index=part.index, item=item)
        return item

    def _send_text(self, stage: str, **fields: Any) -> None:
        if self._type == "message":
            fields["logprobs"] = []
        self._send(f"{_ITEMS[self._type][1]}.{stage}", **self._place, **fields)

    def _item(self, part: OpenPart, status: str) -> Json:
        item: Json
        if part.kind == "reasoning":
            content: Json = {"type": "reasoning_text", "text": part.text}
            item = {"type": "reasoning", "summary": [], "content": [content]}
        elif part.kind == "content":
            content = {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
            item = {"type": "message", "role": "assistant", "content": [content]}
        else:
            item = self._call(part)
        id_ = f"{_ITEMS[item['type']][0]}_{self._stem}_{part.index}"
        return {"id": id_, **item, "status": status}

    def _call(self, part: OpenPart) -> Json:
        tool, namespace = self._offered.get(part.name, (None, None))
        call = {"call_id": part.call_id, "name": tool.name if tool else part.name}
        if namespace is not None:
            call["namespace"] = namespace.name
        if tool is None or tool.type == "function":
            return {"type": "function_call", **call, "arguments": part.text}
        try:
            text = decode(part.text, type=_CustomInput).input
        except (msgspec.DecodeError, RecursionError):  # the tool's own error will tell the model
            text = part.text
        return {"type": "custom_tool_call", **call, "input": text}

    def _end(self) -> None:
        assert self.last is not None
        self._state = {"status": "completed", "completed_at": int(time.time())}
        if self.last.finish_reason != "stop":
            reason = {"reason": None if self.last.finish_reason == "abort" else "max_output_tokens"}
            self._state = {"status": "incomplete", "incomplete_details": reason}
        self._state["usage"] = self._usage()
        reply = self._reply()
        if self._store is not None:
            items = encode([*self.body.items, *self.parts])
            self._store.put(reply["id"], StoredResponse(encode(reply), items))
        self._send(f"response.{reply['status']}", response=reply)

    def _reply(self) -> Json:
        body, params = self.body, self.context.params
        tools = [t for t in body.tools or () if t.type in ("function", "custom", "namespace")]
        return {
            "id": f"resp_{self._stem}",
            "object": "response",
            "created_at": self._created,
            "model": self.context.model,
            "output": self.parts,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._state,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "store": self._store is not None,
            "max_output_tokens": body.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": tools,
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "reasoning": body.reasoning,
            "text": body.text or {"format": {"type": "text"}},
            "truncation": "disabled",
            "metadata": body.metadata or {},
        }

    def _usage(self) -> Json:
        tokenizer, prompt_tokens = self.context.tokenizer, self.context.prompt_tokens
        assert tokenizer is not None
        thoughts = [item["content"][0] for item in self.parts if item["type"] == "reasoning"]
        reasoned = sum(len(tokenizer.encode(thought["text"], False)) for thought in thoughts)
        cached = {"cached_tokens": self.cached_tokens or 0, "cache_write_tokens": 0}
        return {
            "input_tokens": prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoned, self.completion_tokens)},
            "total_tokens": prompt_tokens + self.completion_tokens,
        }


class _Output(msgspec.Struct):
    output: list[Item]


class _CustomInput(msgspec.Struct):
    input: str


def stored_response(store: KeyStore, id_: str, delete: bool) -> bytes:
    """The reply to a GET or a DELETE of /v1/responses/ID."""
    if (stored := store.get(id_)) is None:
        raise _not_found(id_, None, None)
    if not delete:
        return stored.response
    store.delete(id_)
    return encode({"id": id_, "object": "response", "deleted": True})


def _not_found(id_: str, param: str | None, code: str | None) -> ApiError:
    return ApiError(
        404,
        f"{id_[:80]!r} is not stored for this API key. Only recent responses are kept, and only "
        "until the server stops. Send the whole conversation in input.",
        param,
        code,
    )
