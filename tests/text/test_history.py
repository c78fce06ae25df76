"""Every part of a chat reaches the model, whatever its template has a branch for."""

import re

import pytest

from tests.text.generated import HI, TOOLS
from tokenjet.core.errors import RequestError
from tokenjet.core.params import SamplingParams
from tokenjet.text import ChatFormat


def showing(*roles):
    shown = f"{{% for m in messages if m.role in {list(roles)} %}}"
    return shown + "({{ m.role }}: {{ m.content }}){% endfor %}"


# As Llama 3.1's does, it refuses two calls in a message, and drops the text beside one.
ONE_CALL = """\
{{ tools | tojson }}{% for m in messages %}
{% if m.tool_calls | length > 1 %}{{ raise_exception("one call at once") }}{% endif %}
({{ m.role }}: {{ m.tool_calls[0].function.name if m.tool_calls else m.content }}){% endfor %}"""
LAST_SYSTEM = """\
{{ (messages | selectattr("role", "eq", "system") | list)[-1].content }}""" + showing("user")

CALLS = [{"id": id_, "function": {"name": f"call_{id_}", "arguments": '{"a": 1}'}} for id_ in "ab"]
CALLED = [
    *HI,
    {"role": "assistant", "content": "Looking.", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": id_, "content": f"result_{id_}"} for id_ in "ba"),
]
TWO_SYSTEMS = [{"role": "system", "content": "A"}, *HI, {"role": "developer", "content": "B"}]


@pytest.fixture
def prepare(text_model):
    def prepare(template, messages, family="qwen", parser=None, **request):
        chat = ChatFormat(text_model(family).tokenizer, template, parser)
        return chat.prepare(messages, SamplingParams(), **request)

    return prepare


def test_two_calls_and_the_text_beside_them_can_be_sent_back(prepare):
    assert re.findall(r"\((.*?)\)", prepare(ONE_CALL, CALLED, tools=TOOLS).prompt) == [
        "user: Hi",
        "assistant: Looking.",
        "assistant: call_a",
        "tool: result_a",
        "assistant: call_b",
        "tool: result_b",
    ]


@pytest.mark.parametrize(
    ("family", "parser"), [("qwen", "hermes"), ("llama", "llama3_json"), ("mistral", "mistral")]
)
def test_tools_that_are_never_shown_are_written_as_the_parser_reads_them(
    prepare, text_model, family, parser
):
    messages = [*HI, {"role": "assistant", "tool_calls": CALLS[:1]}, CALLED[-1]]
    tools = [*TOOLS, {"name": "call_a"}]
    turn = prepare(showing("user", "assistant"), messages, family, parser, tools=tools)
    first, call, result = re.findall(r"(?s)\(\w+: (.*?)\)", turn.prompt)
    assert '"enum": ["Paris", "北京"]' in first and first.endswith("\n\nHi")
    assert text_model(family).parse(turn, call) == ("", "", [("call_a", '{"a": 1}')])
    assert call.partition('"name"')[0] in first
    assert "result_a" in result


def test_deepseeks_template_chooses_its_parser(prepare, text_model):
    turn = prepare("{# tool▁calls▁begin #}" + showing("user"), HI, tools=TOOLS)
    assert "<tool_call>" in turn.prompt
    assert text_model("qwen").parse(turn, '{"name": "get", "arguments": {}}')[2] == [("get", "{}")]


@pytest.mark.hub
def test_smollm_sees_its_tools_and_keeps_its_own_system_message(smollm_tokenizer):
    prompt = ChatFormat(smollm_tokenizer).prepare(CALLED, SamplingParams(), tools=TOOLS).prompt
    for part in ("named SmolLM", "get_weather", "Looking.", "call_b", "result_a"):
        assert part in prompt


def test_system_messages_are_joined_for_a_template_that_shows_one(prepare):
    assert prepare(LAST_SYSTEM, TWO_SYSTEMS).prompt == "A\n\nB(user: Hi)"


def test_system_messages_join_the_user_for_a_template_that_shows_none(prepare):
    assert prepare(showing("user"), TWO_SYSTEMS).prompt == "(user: A\n\nB\n\nHi)"
    assert "get_weather" in prepare(showing("user"), TWO_SYSTEMS, tools=TOOLS).prompt


def refusing(condition):
    """Shows all, but raises at a message `m` that meets the condition."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        f"{{% if {condition} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"
        "({{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name }}{{ c.function.arguments | items | list }}{% endfor %}){% endfor %}"
    )


def test_system_messages_that_the_template_refuses_keep_their_place(prepare):
    template = refusing("m.role == 'system' and not loop.first")
    late = {"role": "system", "content": "C"}
    messages = [TWO_SYSTEMS[2], late, *CALLED, late, {"role": "assistant", "content": "So."}, late]
    prompt = prepare(template, messages).prompt
    assert prompt.startswith(prepare(template, messages[:-1]).prompt)
    assert prompt.startswith("(system: B\n\nC)(user: Hi)(assistant: Looking.call_a[('a', 1)]call_b")
    assert prompt.endswith("(tool: result_a\n\nC)(assistant: So.)(user: C)")


def test_turns_are_joined_for_a_template_that_wants_them_to_alternate(prepare):
    template = refusing("not m.content or (m.role == 'user') != (loop.index is odd)")
    thought = {"role": "assistant", "reasoning": "Cut off"}
    assert prepare(template, [*HI, *HI, thought, *HI]).prompt == "(user: Hi\n\nHi\n\nHi)"


def test_users_whose_turns_are_joined_keep_their_names(prepare):
    ann, bo = ({"role": "user", "name": name, "content": "Hi"} for name in ("Ann", "Bo"))
    assert prepare(refusing("not loop.first"), [ann, bo]).prompt == "(user: Ann: Hi\n\nBo: Hi)"


def test_a_call_that_was_cut_short_leaves_the_others_in_the_templates_form(prepare):
    tools = [{"name": "f", "parameters": {"properties": {}, "type": "object"}}]
    cut = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a'}}]}
    prompt = prepare(refusing("false"), [*CALLED, cut], tools=tools).prompt
    assert prompt.startswith(prepare(refusing("false"), CALLED, tools=tools).prompt)
    assert '{"a' in prompt


def test_a_tool_gets_the_parameters_that_its_template_goes_through(prepare):
    template = "{% for t in tools %}{{ t.function.name }}{{ t.function.parameters.properties }}"
    prompt = prepare(template + "{% endfor %}" + showing("user"), HI, tools=TOOLS[1:]).prompt
    assert prompt == "get{}(user: Hi)"


# As Gemma 4's do, it puts the text beside a call after the result, and ends the turn there. The
# earlier ones show reasoning only beside a call.
TEXT_LAST = """\
{% for m in messages if m.role != "tool" %}
{{- m.reasoning_content if m.tool_calls or any_thought }}
{%- for c in m.tool_calls %}{{ c.function.name }}=
{%- for r in messages if r.tool_call_id == c.id %}{{ r.content }};{% endfor %}{% endfor %}
{{- m.content + "|" if m.content }}
{%- endfor %}"""


def calling(id_, content, result="1", **more):
    call = {"id": id_, "function": {"name": id_, "arguments": {}}}
    answer = {"role": "tool", "tool_call_id": id_, "content": result}
    return [{"role": "assistant", "content": content, "tool_calls": [call], **more}, answer]


@pytest.mark.parametrize(
    ("history", "any_thought", "expected"),
    [
        (calling("a", "So"), False, "Hi|So|a=1;"),
        (calling("a", "So", result=""), False, "Hi|So|a=;"),
        (calling("a", "\n"), False, "Hi|a=1;"),
        (calling("a", "So") + calling("b", "And"), False, "Hi|a=1;So|And|b=1;"),
        (calling("a", "So", reasoning="Hm "), True, "Hi|Hm So|a=1;"),
        (calling("a", "So", reasoning="Hm "), False, "Hi|So|Hm a=1;"),
    ],
)
def test_text_that_would_end_the_answers_turn_moves_before_its_call(
    prepare, history, any_thought, expected
):
    variables = {"any_thought": any_thought}
    assert prepare(TEXT_LAST, HI + history, chat_template_kwargs=variables).prompt == expected


@pytest.mark.parametrize(("rest", "generates"), [([], False), (HI, True), (calling("b", ""), True)])
def test_any_other_text_beside_a_call_stays_where_transformers_puts_it(
    prepare, text_model, rest, generates
):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(text_model("qwen").tokenizer.folder)
    messages, request = HI + calling("a", "So") + rest, {"add_generation_prompt": generates}
    expected = theirs.apply_chat_template(messages, chat_template=TEXT_LAST, **request)
    assert prepare(TEXT_LAST, messages, **request).prompt_token_ids == expected["input_ids"]


def test_a_later_mistral_gets_calls_as_text_in_its_own_form(prepare):
    prompt = prepare(showing("user", "assistant"), CALLED, "tekken", "mistral").prompt
    assert '[TOOL_CALLS]call_a[ARGS]{"a": 1}' in prompt


@pytest.mark.parametrize(
    ("known", "asked", "given"),
    [
        (["low", "medium", "xhigh"], dict(reasoning_effort="high"), "xhigh"),
        (["low", "medium", "xhigh"], dict(reasoning_effort="medium"), "medium"),
        (["none", "high"], dict(reasoning_effort="low"), "high"),
        (["none", "high"], dict(reasoning_effort="low", enable_thinking=False), "none"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(prepare, known, asked, given):
    template = "{{ reasoning_effort }}" + refusing(f"reasoning_effort not in {known}")
    assert prepare(template, HI, chat_template_kwargs=asked).prompt == f"{given}(user: Hi)"


def test_a_role_that_the_template_skips_is_refused(prepare):
    with pytest.raises(RequestError, match="leaves out a message with the role 'critic'"):
        prepare(showing("user"), [*HI, {"role": "critic", "content": "Hi"}])


def test_a_refusal_that_no_form_avoids_is_passed_on(prepare):
    with pytest.raises(RequestError, match="Never"):
        prepare("{{ raise_exception('Never') }}", CALLED)


def test_a_refusal_and_an_older_function_call_reach_the_model(text_model):
    messages = [
        {"role": "assistant", "content": None, "refusal": "I cannot."},
        {"role": "assistant", "function_call": CALLS[0]["function"]},
        {"role": "function", "name": "call_a", "content": "result_a"},
    ]
    prompt = text_model("qwen").turn(messages=messages).prompt
    assert re.findall(r"I cannot|\w+_a\b", prompt) == ["I cannot", "call_a", "result_a"]


def test_users_with_different_names_stay_apart(prepare):
    ann, bo = ({"role": "user", "name": name, "content": "Hi"} for name in ("Ann", "Bo"))
    assert prepare(showing("user"), [ann, bo]).prompt == "(user: Ann: Hi)(user: Bo: Hi)"
    assert prepare(showing("user"), [ann, ann]).prompt == "(user: Hi)(user: Hi)"
    named = "{% for m in messages %}({{ m.name }} says {{ m.content }}){% endfor %}"
    assert prepare(named, [ann, bo]).prompt == "(Ann says Hi)(Bo says Hi)"


def test_a_chat_compiles_no_pattern(text_model, monkeypatch):
    chat = ChatFormat(text_model("qwen").tokenizer)
    chat.prepare(HI, SamplingParams())
    with monkeypatch.context() as patch:
        patch.setattr(re._compiler, "compile", None)
        chat.prepare(HI, SamplingParams())
