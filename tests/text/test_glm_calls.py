"""GLM's calls are read and enforced, whether its tags are tokens or text."""

import json
import random

import pytest

from tests.text.generated import HI, TOOLS, Model, byte_level, save, summary
from tests.text.test_xml_format import EDIT, forced
from tokenjet.core.params import SamplingParams
from tokenjet.text import ChatFormat

TEMPLATE = """\
{% if tools %}<|system|>{{ tools | tojson }}
<tool_call>f<arg_key>k</arg_key>GAP<arg_value>v</arg_value></tool_call>
{% endif %}{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|assistant|><think>"""
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
THINK = ["<think>", "</think>"]
TAGS = [f"<{end}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for end in ("", "/")]


@pytest.fixture(scope="module", params=["", "\n"], ids=["glm47", "glm45"])
def gap(request):
    return request.param


@pytest.fixture(scope="module", params=["added", "special", "text"])
def model(request, gap, tmp_path_factory):
    special, added = (TAGS * (request.param == kind) for kind in ("special", "added"))
    backend, folder = byte_level(ROLES + special, THINK + added), tmp_path_factory.mktemp("glm")
    template = TEMPLATE.replace("GAP", gap)
    return Model(save(folder, backend, eos_token="<|user|>", chat_template=template))


def call(gap, name="edit", **values):
    pairs = (f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>" for k, v in values.items())
    return f"<tool_call>{gap.join([name, *pairs])}{gap}</tool_call>"


def test_a_forced_call_fits_its_schema(model, gap):
    turn, text = forced(model, EDIT), '\nif a < "1":\n    <b>\n'
    good = [
        call(gap, text=text, line=12, note="null", unit="m", modes='["a"]'),
        gap.join([call(gap, text="", line=1), call(gap, text="7", line=2, unit="mm")]),
    ]
    bad = [
        call(gap, text="a"),
        call(gap, "other", text="a", line=1),
        call(gap, text="a", line=0),
        call(gap, text="a", line=1, unit="km"),
        call(gap, text="a", line=1, other=1),
        call(gap, text="a</arg_value>", line=1),
    ]
    grammar = turn.params.structured_outputs
    assert [t for t in good + bad if model.accepts(grammar, f"Hm.</think>{gap}{t}")] == good
    content, reasoning, calls = model.parse(turn, f"Hm.</think>{gap}{gap.join(good)}")
    assert (content, reasoning) == ("", "Hm.")
    assert [json.loads(arguments) for _, arguments in calls] == [
        dict(text=text, line=12, note=None, unit="m", modes=["a"]),
        dict(text="", line=1),
        dict(text="7", line=2, unit="mm"),
    ]


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_grammar_lets_the_answer_begin_as_the_template_writes_it(model, gap, choice):
    template = model.chat.template.source.removesuffix("<think>")
    tools = [{"name": "edit", "parameters": EDIT, "strict": True}]
    turn = ChatFormat(model.tokenizer, template + "{# <think> #}").prepare(
        HI, SamplingParams(), tools=tools, tool_choice=choice
    )
    for thought in (f"{gap}<think>Hm.</think>", ""):
        text = thought + gap + call(gap, text="a", line=1)
        assert model.accepts(turn.params.structured_outputs, text)
        assert model.parse(turn, text)[::2] == ("", [("edit", '{"text": "a", "line": 1}')])


def test_prose_about_the_tag_is_content_and_a_call_may_have_no_arguments(model, gap):
    turn = model.turn(tools=TOOLS)
    content, _, calls = model.parse(turn, f"</think>A <tool_call> tag it is.{call(gap, 'get')}")
    assert content.replace("<tool_call>", "") == "A  tag it is."
    assert calls == [("get", "{}")]
    assert model.encode("<|observation|>")[0] in turn.params.stop_token_ids


def test_a_call_that_is_cut_off_is_not_complete(model, gap):
    turn, tokens = forced(model, EDIT), model.encode("</think>" + call(gap, text="a", line=1))
    for end in range(len(tokens) + 1):
        calls = turn.parser().add(tokens[:end], "length").tool_calls
        assert any(each.complete for each in calls) == (end == len(tokens))


def test_the_end_of_the_turn_closes_a_call_between_its_values(model, gap):
    turn, text = forced(model, EDIT), "</think>" + call(gap, line=1).removesuffix("</tool_call>")
    assert model.parse(turn, text)[2] == [("edit", '{"line": 1}')]


def test_whatever_the_grammar_allows_parses_as_valid_calls(model):
    turn, rng = model.turn(tools=TOOLS, tool_choice="required"), random.Random(0)
    favourites = [model.eos, *model.encode("</think>")]
    for _ in range(5):
        tokens = model.draw(turn.params.structured_outputs, rng, favourites)
        content, _, calls = summary(turn.parser().add(tokens, "stop"))
        assert calls and not content
        for name, text in calls:
            arguments = json.loads(text)
            assert name == "get" or arguments.pop("city") in ("Paris", "北京")
            assert isinstance(arguments.pop("metric", True), bool) and not arguments
