"""/v1/responses through the openai and openai-agents packages, on the scripted model."""

import asyncio
import json

import pytest

from tests.server.harness import CHAT, MESSAGES, RESPONSES, Server, named_events, user
from tests.server.toy import RAISE, after, call, say, write_model
from tokenjet.server.store import ResponseStore, StoredResponse

openai, pydantic = pytest.importorskip("openai"), pytest.importorskip("pydantic")
from openai.types.responses import Response, ResponseStreamEvent  # noqa: E402

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Now.", "parameters": CITY}
THINKS = "<think>\nHm.\n</think>\n\n"
SALT = {"cache_salt": "shown"}  # the server then reports cached tokens


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def both_ways(server, **fields):
    """The whole response. Its stream must be valid, in order, and add up to the same."""
    whole = server.post(RESPONSES, seed=0, **fields)
    Response.model_validate(whole)
    events = named_events(server.fetch(RESPONSES, dict(fields, seed=0, stream=True))[1])
    created, started, *rest, last = events
    assert [EVENT.validate_python(e).sequence_number for e in events] == list(range(len(events)))
    assert (created["type"], started["type"]) == ("response.created", "response.in_progress")
    assert last["type"] == f"response.{whole['status']}"
    assert without_ids(last["response"]["output"]) == without_ids(whole["output"])
    assert last["response"]["usage"] == whole["usage"]
    assert [e["output_index"] for e in rest] == sorted(e["output_index"] for e in rest)
    for index, item in enumerate(last["response"]["output"]):
        added, *inner, done = (event for event in rest if event["output_index"] == index)
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        text = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in inner) == text
    return whole


def test_reasoning_text_and_calls_are_items_in_order(server):
    calls = call("weather", city="Oslo"), "\n", call("weather", city="Köln")
    reply = both_ways(server, input=say(THINKS, "Wait.\n", *calls), tools=[WEATHER])
    thought, text, *made = reply["output"]
    assert [item["content"][0]["text"].strip() for item in (thought, text)] == ["Hm.", "Wait."]
    assert [json.loads(item["arguments"])["city"] for item in made] == ["Oslo", "Köln"]
    usage = reply["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]


def test_custom_and_namespaced_tools_come_back_in_their_own_shape(server):
    patch = {"type": "custom", "name": "patch"}
    group = {"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]}
    script = say(call("patch", input='a "b"\nc'), call("sky__weather", city="Oslo"))
    tools = [patch, group, {"type": "web_search"}]
    custom, inner = both_ways(server, input=script, tools=tools)["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", 'a "b"\nc')
    assert (inner["namespace"], inner["name"]) == ("sky", "weather")
    choice = {"type": "custom", "name": "patch"}
    script = say(call("patch", input="x"))
    assert both_ways(server, input=script, tools=tools, tool_choice=choice)["output"][0]["input"]


def custom(syntax, definition):
    shape = {"type": "grammar", "syntax": syntax, "definition": definition}
    return [{"type": "custom", "name": "patch", "format": shape}]


def test_a_custom_tools_regex_is_enforced(server):
    script = say("<tool_call>", '\n{"name": "patch", "arguments": {"input": "', "z", '"}}')
    reply = server.post(RESPONSES, input=script, tools=custom("regex", "a|b"), max_output_tokens=60)
    assert reply["output"][0]["input"] in ("a", "b")


@pytest.mark.parametrize(("text", "status"), [('+"é"\n+\n', "completed"), ("+a\nb", "incomplete")])
def test_a_custom_call_is_complete_only_if_it_fits_its_grammar(server, text, status):
    tools = custom("lark", 'start: line+\nline: "+" /.*/ LF\n%import common.LF')
    (made,) = both_ways(server, input=say(call("patch", input=text)), tools=tools)["output"]
    assert (made["input"], made["status"]) == (text, status)


@pytest.mark.parametrize("tools", [custom("lark", "start: lost"), custom("regex", "(")])
def test_a_custom_tools_broken_grammar_is_refused(server, tools):
    status, error = server.refusal(RESPONSES, {"input": "Hi", "tools": tools})
    assert status == 400 and "cannot be enforced" in error["message"]


def test_verbosity_reaches_the_model(server):
    script = say("Well, so.") + after("answers brief", "So.")
    for verbosity, expected in (("low", "So."), ("medium", "Well, so.")):
        reply = server.post(RESPONSES, input=script, text={"verbosity": verbosity})
        assert reply["output"][0]["content"][0]["text"] == expected


@pytest.mark.parametrize("name", ["context_management", "moderation"])
def test_a_providers_service_is_refused(server, name):
    status, error = server.refusal(RESPONSES, {"input": "Hi", name: [{"type": "any"}]})
    assert (status, error["param"]) == (400, name)


def test_items_make_the_prompt_that_a_chat_would(server):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        {"role": "user", "content": "Oslo?"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Ok"}],
        },
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "O"}'},
        {"type": "function_call_output", "call_id": "a", "output": "Rain."},
    ]
    made = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "O"}'}}
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *user("Oslo?"),
        {"role": "assistant", "content": "Ok", "reasoning_content": "Hm", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain."},
    ]
    shared = dict(tools=[WEATHER], cache_salt="as a chat", max_tokens=1)
    tokens = server.post(CHAT, messages=messages, **shared)["usage"]["prompt_tokens"]
    usage = server.post(RESPONSES, input=items, instructions="Be brief.", **shared)["usage"]
    assert usage["input_tokens"] == tokens
    assert usage["input_tokens_details"]["cached_tokens"] == (tokens - 1) // 16 * 16


def test_an_answer_cut_short_is_incomplete_and_a_limit_past_the_context_is_not_refused(server):
    script = say(call("weather", city="Oslo" * 99))
    reply = both_ways(server, input=script, tools=[WEATHER], max_output_tokens=60)
    assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert reply["output"][-1]["status"] == "incomplete"
    assert both_ways(server, input=say("Hi"), max_output_tokens=10**6)["status"] == "completed"


def test_a_schema_binds_the_answer_whole_and_streamed(client):
    class Verdict(pydantic.BaseModel):
        ok: bool

    fields = dict(model="toy", input=say(THINKS, '{"ok": maybe'), text_format=Verdict)
    assert isinstance(client.responses.parse(**fields).output_parsed, Verdict)
    with client.responses.stream(**fields) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


def test_a_second_turn_is_the_same_from_the_store_as_replayed_and_hits_the_cache(client):
    opening = user(say(THINKS, call("weather", city="Oslo")) + after("Rain.", "Take a coat."))
    create = lambda **f: client.responses.create(model="toy", tools=[WEATHER], extra_body=SALT, **f)  # noqa: E731
    first = create(input=opening)
    result = dict(type="function_call_output", call_id=first.output[-1].call_id, output="Rain.")
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        create(input=[result], previous_response_id=first.id),
        create(input=[*opening, *first.output, result], store=False),
        create(input=[*opening, *references, result]),
    ]
    assert {second.output_text for second in seconds} == {"Take a coat."}
    assert len({second.usage.input_tokens for second in seconds}) == 1
    assert seconds[0].usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16
    third = create(input=say("Bye."), previous_response_id=seconds[0].id)
    assert third.usage.input_tokens > seconds[0].usage.input_tokens

    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    for gone in (first, seconds[1]):
        with pytest.raises(openai.NotFoundError, match="Send the whole conversation"):
            create(input="Hi", previous_response_id=gone.id)


def test_a_route_that_is_missing_is_not_taken_for_an_id(server):
    stored = server.post(RESPONSES, input=say("Hi."))["id"]
    missing = {f"{stored}/input_items": None, f"{stored}/cancel": {}, "compact": {}}
    for path, body in missing.items():
        status, error = server.refusal(f"{RESPONSES}/{path}", body)
        assert status == 404 and "no route" in error["message"]


def test_an_agent_calls_its_tool_and_answers(server):
    agents, asked = pytest.importorskip("agents"), []
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def weather(city: str) -> str:
        asked.append(city)
        return "Rain."

    async def run():
        script = say(THINKS, call("weather", city="Oslo")) + after("Rain.", "Take a coat.")
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="any") as client:
            model = agents.OpenAIResponsesModel("toy", client)
            agent = agents.Agent("guide", instructions="Help.", model=model, tools=[weather])
            whole = await agents.Runner.run(agent, script)
            streamed = agents.Runner.run_streamed(agent, script)
            assert [event async for event in streamed.stream_events()]
        return whole.final_output, streamed.final_output

    assert asyncio.run(run()) == ("Take a coat.", "Take a coat.")
    assert asked == ["Oslo", "Oslo"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "computer_call"}]}, "input[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"input": "many words " * 20000}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "text.format"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "guided_regex"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param):
    status, error = server.refusal(RESPONSES, {"input": "Hi"} | fields)
    assert (status, error["param"]) == (400, param)


def test_a_stored_response_is_its_keys_alone_and_a_failed_stream_raises(toy_model):
    with (
        Server(toy_model, "--api-key=mine", "--api-key=yours") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="mine", max_retries=0) as mine,
    ):
        first, yours = mine.responses.create(input=say("Hi")), mine.with_options(api_key="yours")
        for attempt in (
            lambda: yours.responses.create(input="Hi", previous_response_id=first.id),
            lambda: yours.responses.create(input=[{"id": first.output[0].id}]),
            lambda: yours.responses.retrieve(first.id),
            lambda: yours.responses.delete(first.id),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()
        assert mine.responses.retrieve(first.id) == first
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(mine.responses.create(input=RAISE, stream=True))


def test_the_store_is_bounded_and_the_largest_key_gives_up_its_least_used():
    entry = StoredResponse(b"x" * 100, b"y" * 100)
    store = ResponseStore(max_bytes=4 * entry.num_bytes)
    quiet, busy = store.for_key("quiet"), store.for_key("busy")
    quiet.put("old", entry)
    for number in range(10):
        busy.put(str(number), entry)
        assert busy.get("0")
    assert (list(quiet.entries), sorted(busy.entries)) == (["old"], ["0", "8", "9"])


def test_harmony_takes_both_apis_efforts_and_gives_its_channels_as_parts(tmp_path):
    script = say(
        *("<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant"),
        *("<|channel|>", "commentary to=functions.weather", "<|message|>", "{}", "<|call|>"),
    ) + after("Rain.", "<|channel|>", "final", "<|message|>", "Take a coat.")
    with Server(write_model(tmp_path, "harmony")) as server:
        first = both_ways(server, input=script, tools=[WEATHER], reasoning={"effort": "xhigh"})
        thought, made = first["output"]
        assert (thought["content"][0]["text"], made["name"]) == ("Hm.", "weather")
        result = {"type": "function_call_output", "call_id": made["call_id"], "output": "Rain."}
        second = both_ways(server, input=[result], previous_response_id=first["id"])
        assert second["output"][0]["content"][0]["text"] == "Take a coat."
        reply = server.post(MESSAGES, messages=user(script), tools=[{"name": "weather"}])
        assert [block["type"] for block in reply["content"]] == [reply["stop_reason"]]
