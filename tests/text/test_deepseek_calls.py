"""DeepSeek's models are asked for calls, held to them and shown them in their own form."""

import json
import random

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.text.generated import HI, TOOLS, WEATHER, Model, byte_level, joined, save
from tests.text.test_controls import added, request_saying
from tokenjet.core.params import SamplingParams
from tokenjet.server.protocols.parts import reasoning_variables
from tokenjet.text import ChatFormat

TAGS = OPEN, BEGIN, SEP, END, CLOSE = [
    f"<｜tool▁{words}｜>" for words in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]
FORMS = {"v3": f"function{SEP}NAME\n```json\nJSON\n```", "v3.1": f"NAME{SEP}JSON"}
# As the published ones do, it shows no tools and adds a call's type and arguments to a string.
TEMPLATE = """\
{% if not thinking is defined %}{% set thinking = false %}{% endif %}
{% for m in messages %}({{ m.role }}){{ m.content }}{% if m.tool_calls %}OPEN\
{% for c in m.tool_calls %}BEGIN{{ 'FORM' }}END{% endfor %}CLOSE{% endif %}{% endfor %}
{{ "<think>" if thinking else "</think>" }}"""
CALL = {"type": "function", "function": {"name": "get", "arguments": '{"a":"\\u5317"}'}}
CALLED = [
    *HI,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "1"},
]


@pytest.fixture(scope="module", params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture(scope="module")
def model(form, tmp_path_factory):
    jinja = form.replace("function", "' + c.type + '").replace("NAME", "' + c.function.name + '")
    parts = dict(OPEN=OPEN, BEGIN=BEGIN, END=END, CLOSE=CLOSE, FORM=jinja)
    template = TEMPLATE
    for word, text in (parts | {"JSON": "' + c.function.arguments + '"}).items():
        template = template.replace(word, text)
    backend = byte_level(["<|end|>"], [*TAGS, "<think>", "</think>"])
    folder = tmp_path_factory.mktemp("deepseek")
    return Model(save(folder, backend, eos_token="<|end|>", chat_template=template))


def calls(form, *pairs):
    each = [BEGIN + form.replace("NAME", n).replace("JSON", text) + END for n, text in pairs]
    return OPEN + ("\n" * ("```" in form)).join(each) + CLOSE


def test_tools_are_shown_in_the_system_message_with_a_call_that_the_parser_reads(model, form):
    turn = model.turn(tools=TOOLS)
    system, example = turn.prompt.removesuffix("(user)Hi</think>").split(OPEN)
    assert system.startswith("(system)## Tools") and "### get_weather" in system
    assert OPEN + example == calls(form, ("tool_name", '{"parameter": "value"}'))
    assert added(model, turn) == [*TAGS, "</think>"]


def test_earlier_calls_have_transformers_ids(model):
    reference = AutoTokenizer.from_pretrained(model.tokenizer.folder)
    expected = reference.apply_chat_template(CALLED, add_generation_prompt=True)["input_ids"]
    assert model.turn(messages=CALLED).prompt_token_ids == expected


def test_a_template_that_skips_calls_gets_them_as_text_and_keeps_its_results(model, form):
    template = model.chat.template.source.replace("if m.tool_calls", "if m.content is none")
    prompt = ChatFormat(model.tokenizer, template).prepare(CALLED, SamplingParams()).prompt
    call = calls(form, ("get", '{"a": "北"}'))
    assert prompt == f"(user)Hi(assistant){call}(tool)1</think>"


def test_no_field_of_a_chat_adds_a_control_token(model):
    turn, harmless = (model.turn(**request_saying(text)) for text in ("".join(TAGS), "x"))
    assert added(model, turn) == added(model, harmless)


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_takes_the_models_own_form_and_no_other(model, form, choice):
    tools = [WEATHER["function"] | {"strict": True}, {"name": "function"}, {"name": "a b"}]
    pairs = [("get_weather", '{"city": "北京"}'), ("function", "{}"), ("a b", "{}")]
    turn, good = model.turn(tools=tools, tool_choice=choice), calls(form, *pairs)
    texts = [
        *(calls(other, *pairs) for other in FORMS.values()),
        calls(form, ("get_weather", "{}")),
        '<tool_call>\n{"name": "function", "arguments": {}}\n</tool_call>',
    ]
    assert [t for t in texts if model.accepts(turn.params.structured_outputs, t)] == [good]
    assert model.parse(turn, good) == ("", "", pairs)
    assert turn.parser().add(model.encode(good.partition("北")[0])).tool_calls  # it streams


def test_whatever_the_grammar_allows_parses_as_valid_calls(model):
    turn, rng = model.turn(tools=[WEATHER], tool_choice="required"), random.Random(0)
    for _ in range(10):
        answer = joined(turn, model.draw(turn.params.structured_outputs, rng), "stop")
        assert answer.tool_calls and not answer.content
        for call in answer.tool_calls:
            jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])


def test_prose_about_a_tag_is_content(model):
    text = f"After {OPEN} comes {BEGIN}, a name, {SEP} and {{…}}."
    assert model.parse(model.turn(tools=TOOLS), text) == (text, "", [])


def test_a_distill_has_no_tokens_for_the_form_and_is_asked_for_hermess(model, text_model):
    chat = ChatFormat(text_model("qwen").tokenizer, model.chat.template.source)
    turn = chat.prepare(CALLED, SamplingParams(), tools=TOOLS, tool_choice="required")
    assert turn.prompt.count("<tool_call>") == 2 and OPEN not in turn.prompt
    text = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
    assert text_model("qwen").accepts(turn.params.structured_outputs, text)


@pytest.mark.parametrize("default", [False, True])
@pytest.mark.parametrize(
    ("asked", "thinks"),
    [
        (dict(reasoning_effort="high"), True),
        (dict(reasoning_effort="none"), False),
        (dict(chat_template_kwargs=reasoning_variables("high", "effort")), True),
        (dict(chat_template_kwargs=reasoning_variables("none", "effort")), False),
        (dict(reasoning_effort="none", chat_template_kwargs={"thinking": True}), True),
    ],
)
def test_an_effort_sets_the_templates_thinking(model, default, asked, thinks):
    chat = ChatFormat(model.tokenizer, default_variables={"thinking": default})
    assert chat.prepare(HI, SamplingParams(), **asked).prompt.endswith("<think>") == thinks
