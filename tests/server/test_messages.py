"""/v1/messages through the anthropic package, on the scripted model."""

import json

import pytest

from tests.server.harness import CHAT, MESSAGES, Server, named_events, user
from tests.server.toy import RAISE, after, call, say

anthropic, pydantic = pytest.importorskip("anthropic"), pytest.importorskip("pydantic")

EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Now.", "input_schema": CITY}
THINKS = "<think>\nHm.\n</think>\n\n"
ADAPTIVE = {"type": "adaptive"}


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="any", max_retries=0) as client:
        yield client


def text(words, **rest):
    return {"type": "text", "text": words, **rest}


def summary(message):
    blocks = [b.model_dump(include={"text", "thinking", "name", "input"}) for b in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def both_ways(client, script, **fields):
    fields = dict(model="toy", max_tokens=400, messages=user(script)) | fields
    whole = client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    return whole


def test_thinking_text_and_calls_are_blocks_in_order(client, server):
    script = say(THINKS, "Wait.\n", call("weather", city="Oslo"), call("weather", city="Köln"))
    reply = both_ways(client, script, tools=[WEATHER], thinking=ADAPTIVE)
    thought, said, *calls = reply.content
    assert (thought.thinking.strip(), said.text.strip()) == ("Hm.", "Wait.") and thought.signature
    assert [made.input for made in calls] == [{"city": "Oslo"}, {"city": "Köln"}]
    assert reply.stop_reason == "tool_use"

    fields = dict(messages=user(script), tools=[WEATHER], thinking=ADAPTIVE)
    anthropic.types.Message.model_validate(server.post(MESSAGES, **fields))
    events = named_events(server.fetch(f"{MESSAGES}?beta=true", fields | {"stream": True})[1])
    kinds = [EVENT.validate_python(event).type for event in events]
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        "message_start",
        *("content_block_start", "content_block_stop") * 4,
        "message_delta",
        "message_stop",
    ]


def test_thinking_ends_at_its_budget(client):
    def thinking(budget):
        script = say("<think>", *"x" * 9, "</think>", "Hi")
        given = {"type": "enabled", "budget_tokens": budget}
        fields = dict(model="toy", messages=user(script), thinking=given, max_tokens=40)
        return client.messages.create(**fields).content[0].thinking

    assert [thinking(budget) for budget in (4, 9, 39)] == ["x" * 4, "x" * 9, "x" * 9]


def test_a_tools_examples_reach_the_model(client):
    tool = WEATHER | {"input_examples": [{"city": "Lima"}]}
    assert (
        both_ways(client, say("No") + after("Lima", "Yes"), tools=[tool]).content[0].text == "Yes"
    )


def test_without_thinking_the_first_block_is_the_text(client):
    assert both_ways(client, say("Hi")).content[0].type == "text"
    assert {block.type for block in both_ways(client, say(THINKS, "Hi")).content} == {"text"}


def test_each_way_to_end_has_its_reason(client):
    assert both_ways(client, say("One two")).stop_reason == "end_turn"
    assert both_ways(client, say("One two three"), max_tokens=2).stop_reason == "max_tokens"
    stopped = both_ways(client, say("One two"), stop_sequences=[" tw"])
    assert summary(stopped)[:3] == ([{"text": "One"}], "stop_sequence", " tw")
    script = say(call("weather", city="Oslo" * 99))
    cut = client.messages.create(model="toy", messages=user(script), tools=[WEATHER], max_tokens=60)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_a_tool_can_be_forced_and_a_schema_binds_the_answer(client):
    tools = [WEATHER, {"name": "now"}, {"type": "web_search_20250305", "name": "web_search"}]
    forced = both_ways(
        client,
        say("No."),
        tools=tools,
        tool_choice={"type": "tool", "name": "now"},
        extra_body={"seed": 0},
    )
    assert summary(forced)[:2] == ([{"name": "now", "input": {}}], "tool_use")

    class Verdict(pydantic.BaseModel):
        ok: bool

    fields = dict(model="toy", max_tokens=400, messages=user(say('{"ok": maybe')))
    assert isinstance(client.messages.parse(output_format=Verdict, **fields).parsed_output, Verdict)


def test_blocks_make_the_prompt_that_a_chat_would(server):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "O"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("No.")], "is_error": True}
    blocks = [
        *user([text("Oslo?", cache_control={"type": "ephemeral"})]),
        {"role": "system", "content": "It is May."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, use]},
        *user([result]),
        {"role": "assistant", "content": "It is"},
    ]
    made = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "O"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *user("Oslo?\n\nIt is May."),
        {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: No."},
        {"role": "assistant", "content": "It is"},
    ]
    tool = {"name": "weather", "description": "Now.", "parameters": CITY}
    shared = dict(cache_salt="blocks as a chat", max_tokens=1)
    chat = server.post(CHAT, messages=messages, tools=[tool], continue_final_message=True, **shared)
    fields = dict(messages=blocks, system="Be brief.", tools=[WEATHER], thinking=ADAPTIVE)
    usage, tokens = (
        server.post(MESSAGES, **fields, **shared)["usage"],
        chat["usage"]["prompt_tokens"],
    )
    assert usage["cache_read_input_tokens"] == (tokens - 1) // 16 * 16
    assert usage["cache_read_input_tokens"] + usage["input_tokens"] == tokens


def test_a_second_turn_hits_the_cache_though_its_billing_header_changes(client):
    def turn(messages):
        header = text(f"x-anthropic-billing-header: cch={len(messages)};")
        fields = dict(model="toy", system=[header, text("Help.")], messages=messages)
        fields |= dict(tools=[WEATHER], thinking=ADAPTIVE)
        reply = client.messages.create(
            max_tokens=10**6, timeout=120, extra_body={"cache_salt": "turns"}, **fields
        )
        read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        assert client.messages.count_tokens(**fields).input_tokens == read
        return reply

    opening = user(say(THINKS, call("weather", city="Oslo")) + after("Rain.", "Take a coat."))
    first = turn(opening)
    picture = {"type": "image", "source": {"type": "base64", "data": ""}}
    result = dict(type="tool_result", tool_use_id=first.content[-1].id)
    results = user([result | {"content": [text("Rain."), picture]}])
    second = turn([*opening, {"role": "assistant", "content": first.content}, *results])
    assert second.content[0].text == "Take a coat."
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - 16


def test_a_prompt_past_the_context_is_counted_and_refused_in_words_that_clients_know(client):
    fields = dict(model="toy", messages=user("many words " * 20000))
    assert client.messages.count_tokens(**fields).input_tokens > 16384
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(max_tokens=1, **fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages must be a non-empty list"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role is invalid"),
        ({"messages": user([{"type": "image"}])}, "messages[0].content[0] has the type 'image'"),
        ({"messages": user([{"type": "tool_result"}])}, "content[0].tool_use_id must be"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences has 65 strings"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "does not provide"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice.name must be"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"thinking": {"type": "enabled", "budget_tokens": 0}}, "thinking.budget_tokens is"),
        ({"thread": {"type": "continue", "previous_message_id": "a"}}, "thread is not supported"),
        ({"compaction": {"type": "summarize"}}, "compaction is not supported"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget is not supported"),
        ({"context_management": {"edits": [{"type": "clear"}]}}, "'clear' context management"),
        ({"thinking": {"type": "off"}}, "thinking.type is invalid"),
        ({"max_tokens": 0}, "max_tokens must be"),
    ],
)
def test_a_bad_request_gets_anthropics_error(server, fields, words):
    status, data = server.fetch(MESSAGES, {"messages": user("Hi")} | fields)
    body = json.loads(data)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in body["error"]["message"]


def test_the_key_goes_in_either_header_and_a_failed_stream_raises(toy_model):
    with Server(toy_model, "--api-key=sesame", "--served-model-name=toy") as server:
        fields = dict(model="toy", messages=user("Hi"))
        for header in ("api_key", "auth_token"):
            with (
                anthropic.Anthropic(base_url=server.url, **{header: "barley"}) as client,
                pytest.raises(anthropic.AuthenticationError),
            ):
                client.messages.count_tokens(**fields)
            with anthropic.Anthropic(base_url=server.url, **{header: "sesame"}) as client:
                assert client.messages.count_tokens(**fields).input_tokens
                assert [model.id for model in client.models.list().data] == ["toy"]
        with (
            anthropic.Anthropic(base_url=server.url, api_key="sesame", max_retries=0) as client,
            pytest.raises(anthropic.APIStatusError, match="engine has failed"),
        ):
            list(
                client.messages.create(model="toy", messages=user(RAISE), max_tokens=9, stream=True)
            )
