"""Fits a chat to its template, so that every message, call and tool reaches the model.

Templates skip what they have no branch for. So the chat is first rendered with a tracer on each
part. While a part is missing, or the template refuses the calls, the chat is put in a plainer
form. A chat that the template shows in full, with a turn for the answer, is left exactly as it is.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenjet.core.errors import RequestError
from tokenjet.text.controls import new_mark
from tokenjet.text.messages import REASONING_KEYS, SYSTEM_ROLES, Message, Tool
from tokenjet.text.template import TemplateRefusedError
from tokenjet.text.tool_text import ToolText


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[Tool]


Render = Callable[[Chat], str]

# The parts of a chat, beside the content of each role.
_TOOLS, _CALL, _PREAMBLE, _REFUSED = "a tool", "a tool call", "text beside a call", "refused"
_SYSTEM, _RESULT = "a system message", "a tool's result"
_SPEAKER, _EMPTY_RESULT = "a user's name", "an empty result"
_BLANK, _OPEN_TURN = "space beside a call", "the turn for the answer"
_RESULT_ROLES = ("tool", "function", "ipython")
_TRACER_NUMBER = re.compile(r"\d{8}")  # apart from its mark, or each chat would compile a pattern


def fit(chat: Chat, render: Render, form: ToolText | None, generates: bool) -> Chat:
    """`form` writes tools as text, if the model has such a form. `generates` asks for an answer."""
    repairs: list[tuple[set[str], Callable[[Chat], Chat]]] = [
        ({_SPEAKER}, lambda chat: replace(chat, messages=_names_as_text(chat.messages))),
        ({_REFUSED}, _as_objects),
        ({_CALL, _REFUSED}, _one_call_a_message),
        ({_REFUSED}, _systems_in_place),
        ({_REFUSED}, _turns_alternate),
        ({_PREAMBLE}, _preambles_apart),
        ({_OPEN_TURN}, lambda chat: _last_preamble_apart(chat, render)),
    ]
    if form is not None:
        if form.native:
            repairs.insert(1, ({_CALL, _REFUSED}, lambda chat: _calls_as_text(chat, form, ())))
        repairs += [
            ({_CALL, _RESULT, _PREAMBLE, _OPEN_TURN, _REFUSED}, partial(_calls_as_text, form=form)),
            ({_TOOLS}, lambda chat: _tools_as_text(chat, form)),
        ]
    repairs += [({_SYSTEM}, _one_system_message), ({_SYSTEM}, _system_as_user)]

    refusals: list[TemplateRefusedError] = []

    def lacks(chat: Chat) -> set[str]:
        try:
            return _missing_parts(chat, render) - (set() if generates else {_OPEN_TURN})
        except TemplateRefusedError as error:
            refusals.append(error)
            return {_REFUSED}

    while missing := lacks(chat):
        tried = [(e, new) for e in repairs if e[0] & missing and (new := e[1](chat)) != chat]
        if not tried:
            break
        # A refusal does not say which part is at fault, so one repair that lifts it comes first.
        lifting = (each for each in tried if _REFUSED in missing and _REFUSED not in lacks(each[1]))
        used, chat = next(lifting, tried[0])
        repairs.remove(used)
    if not missing:
        return chat
    if _REFUSED in missing:
        raise refusals[0]
    raise RequestError(
        f"The chat template leaves out {min(missing)}, so the model would never see it. Change "
        "the request, or give another template as chat_template.",
        "tools" if missing == {_TOOLS} else "messages",
    )


def _missing_parts(chat: Chat, render: Render) -> set[str]:
    mark = new_mark()
    parts: list[str] = []

    def traced(text: str, part: str) -> str:
        parts.append(part)
        return f"{text}{mark}{len(parts) - 1:08}"

    def named(entry: dict[str, Any], part: str) -> dict[str, Any]:
        function = entry["function"]
        return entry | {"function": function | {"name": traced(function["name"], part)}}

    messages = [dict(message) for message in chat.messages]
    several_users = _has_several_users(messages)
    for message in messages:
        if several_users and _is_named_user(message):
            message["name"] = traced(message["name"], _SPEAKER)
        if message["content"].strip():
            message["content"] = traced(message["content"], _part(message))
        elif message["role"] in _RESULT_ROLES:
            message["content"] = traced(message["content"], _EMPTY_RESULT)
        elif message["content"] and "tool_calls" in message:
            message["content"] = traced(message["content"], _BLANK)
        if "tool_calls" in message:
            message["tool_calls"] = [named(call, _CALL) for call in message["tool_calls"]]
    last = len(parts) - 1
    prompt = render(Chat(messages, [named(tool, _TOOLS) for tool in chat.tools]))
    numbers = filter(None, map(_TRACER_NUMBER.match, prompt.split(mark)[1:]))
    seen = dict.fromkeys(int(number[0]) for number in numbers)
    missing = {part for index, part in enumerate(parts) if index not in seen}
    ends_in_result = messages[-1]["role"] in _RESULT_ROLES and last in seen
    if ends_in_result and parts[next(reversed(seen))] in (_PREAMBLE, _BLANK):
        missing.add(_OPEN_TURN)  # Gemma 4's takes that text for the answer, and ends the turn
    return missing - {_EMPTY_RESULT, _BLANK}


def _part(message: Message) -> str:
    role = message["role"]
    if "tool_calls" in message:
        return _PREAMBLE
    if role in SYSTEM_ROLES:
        return _SYSTEM
    return _RESULT if role in _RESULT_ROLES else f"a message with the role {role[:40]!r}"


def _is_named_user(message: Message) -> bool:
    return message["role"] == "user" and bool(message.get("name"))


def _has_several_users(messages: list[Message]) -> bool:
    return len({message["name"] for message in messages if _is_named_user(message)}) > 1


def _names_as_text(messages: list[Message]) -> list[Message]:
    return [
        _without(m, "name") | {"content": f"{m['name']}: {m['content']}"}
        if _is_named_user(m)
        else m
        for m in messages
    ]


def _one_call_a_message(chat: Chat) -> Chat:
    """Each call is followed by its own result, since such templates show no ids."""
    pending, messages = chat.messages[::-1], []
    while pending:
        message = pending.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        results: dict[str | None, list[Message]] = {}
        while pending and pending[-1]["role"] in _RESULT_ROLES:
            results.setdefault(pending[-1].get("tool_call_id"), []).append(pending.pop())
        for call in calls:
            messages.append(message | {"tool_calls": [call]})
            message = {"role": message["role"], "content": ""}
            if own := results.get(call.get("id")) or results.get(None):
                messages.append(own.pop(0))
        messages += [result for others in results.values() for result in others]
    return replace(chat, messages=messages)


def _as_objects(chat: Chat) -> Chat:
    """Templates go through the keys of any tool's schema, and of a call that was cut short."""

    def call(entry: dict[str, Any]) -> dict[str, Any]:
        if isinstance(arguments := entry["function"]["arguments"], dict):
            return entry
        return entry | {"function": entry["function"] | {"arguments": {"arguments": arguments}}}

    def tool(entry: Tool) -> Tool:
        given = entry["function"].get("parameters", {})
        schema = given | {"type": "object", "properties": {}} | given  # in the order given
        return entry | {"function": entry["function"] | {"parameters": schema}}

    messages = [
        m | {"tool_calls": list(map(call, m["tool_calls"]))} if "tool_calls" in m else m
        for m in chat.messages
    ]
    return Chat(messages, list(map(tool, chat.tools)))


def _systems_in_place(chat: Chat) -> Chat:
    """A later system message joins the one before it. At the top, it would change the prefix."""
    runs: list[list[Message]] = []
    for message in chat.messages:
        if message["role"] not in SYSTEM_ROLES:
            runs.append([message])
        elif not runs or runs[-1][0]["role"] == "assistant":
            runs.append([message | {"role": "user" if runs else "system"}])
        else:
            runs[-1].append(message)
    return replace(chat, messages=[run[0] | {"content": _contents(run)} for run in runs])


def _turns_alternate(chat: Chat) -> Chat:
    """An answer that was cut off in its reasoning comes back empty, and is no turn."""
    *earlier, last = chat.messages
    said = [m for m in earlier if m["role"] != "assistant" or m["content"] or "tool_calls" in m]
    return replace(chat, messages=_alternating([*said, last]))


def _preambles_apart(chat: Chat) -> Chat:
    """The text beside a call as a message of its own, before it."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message and message["content"].strip():
            messages.append(_without(message, "tool_calls"))
            message = _without(message, *REASONING_KEYS) | {"content": ""}
        messages.append(message)
    return replace(chat, messages=messages)


def _last_preamble_apart(chat: Chat, render: Render) -> Chat:
    """Its reasoning goes with it, unless the template shows reasoning only beside a call."""
    place = max(index for index, message in enumerate(chat.messages) if "tool_calls" in message)
    message = chat.messages[place]
    text, call = _without(message, "tool_calls"), message | {"content": ""}

    def having(*messages: Message) -> Chat:
        return Chat([*chat.messages[:place], *messages, *chat.messages[place + 1 :]], chat.tools)

    if not text["content"].strip():
        return having(call)
    with_text = having(text, _without(call, *REASONING_KEYS))
    with_call = having(_without(text, *REASONING_KEYS), call)
    thought = message.get("reasoning_content", "")
    return max(with_text, with_call, key=lambda each: thought and render(each).count(thought))


def _calls_as_text(
    chat: Chat, form: ToolText, result_roles: Collection[str] = _RESULT_ROLES
) -> Chat:
    def as_text(message: Message) -> Message:
        if message["role"] in result_roles:
            return {"role": "user", "content": form.result(message["content"])}
        if "tool_calls" not in message:
            return message
        content = _paragraphs(message["content"], form.calls(message["tool_calls"]))
        return _without(message, "tool_calls") | {"content": content}

    messages = list(map(as_text, chat.messages))
    return chat if messages == chat.messages else replace(chat, messages=_alternating(messages))


def _tools_as_text(chat: Chat, form: ToolText) -> Chat:
    first, *rest = chat.messages
    description = form.describe(chat.tools)
    if first["role"] in SYSTEM_ROLES:
        opening = [first | {"content": _paragraphs(first["content"], description)}]
    elif first["role"] == "user" and not form.native:
        # A new system message would displace the template's own.
        opening = [first | {"content": _paragraphs(description, first["content"])}]
    else:
        opening = [{"role": "system", "content": description}, first]
    return Chat([*opening, *rest], [])


def _one_system_message(chat: Chat) -> Chat:
    content = _paragraphs(*(m["content"] for m in chat.messages if m["role"] in SYSTEM_ROLES))
    others = [message for message in chat.messages if message["role"] not in SYSTEM_ROLES]
    return replace(chat, messages=[{"role": "system", "content": content}, *others])


def _system_as_user(chat: Chat) -> Chat:
    messages = [m | {"role": "user"} if m["role"] in SYSTEM_ROLES else m for m in chat.messages]
    return replace(chat, messages=_alternating(messages))


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role, which many templates refuse. A message has only one name."""
    runs: list[list[Message]] = []
    for message in _names_as_text(messages) if _has_several_users(messages) else messages:
        last = runs[-1][-1] if runs else {}
        joins = last.get("role") == message["role"] and message["role"] not in _RESULT_ROLES
        if joins and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] | run[-1] | {"content": _contents(run)} for run in runs]


def _contents(messages: list[Message]) -> str:
    return _paragraphs(*(message["content"] for message in messages))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}
