"""A template that asks for XML has its forced calls written in XML."""

import json
import random

import pytest

from tests.text.generated import TOOLS, Model, byte_level, joined, save, summary

TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }} Call as <tool_call><function=f><parameter=key>...<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>
"""
EDIT = {
    "$defs": {"mode": {"enum": ["a", "b"]}},
    "properties": {
        "text": {"type": "string"},
        "line": {"type": "integer", "minimum": 1},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"type": "string", "enum": ["m", "mm"]},
        "modes": {"type": "array", "items": {"$ref": "#/$defs/mode"}},
    },
    "required": ["text", "line"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    backend, folder = byte_level(["<|im_start|>", "<|im_end|>"], tags), tmp_path_factory.mktemp("x")
    return Model(save(folder, backend, eos_token="<|im_end|>", chat_template=TEMPLATE))


def forced(model, parameters):
    tool = {"type": "function", "function": {"name": "edit", "parameters": parameters}}
    return model.turn(tools=[tool], tool_choice="required")


def call(**values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"Hm.\n</think>\n\n<tool_call>\n<function=edit>\n{body}</function>\n</tool_call>"


def test_a_forced_call_is_xml_that_fits_its_schema(model):
    turn, text = forced(model, EDIT), 'if a < "1":\n    <b>\n'
    good = [call(text=text, line=12, note="null", unit="m", modes='["a"]'), call(text="", line=1)]
    bad = [
        call(text="a"),
        call(text="a", line=0),
        call(text="a", line=1, unit="km"),
        call(text="a", line=1, modes='["c"]'),
        call(text="a", line=1, other=1),
        call(text="a</parameter>", line=1),
    ]
    assert [t for t in good + bad if model.accepts(turn.params.structured_outputs, t)] == good
    _, reasoning, [(name, arguments)] = model.parse(turn, good[0])
    expected = dict(text=text, line=12, note=None, unit="m", modes=["a"])
    assert (reasoning, name, json.loads(arguments)) == ("Hm.", "edit", expected)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/Version", "description": "As pydantic writes an Enum."},
        {"anyOf": [{"$ref": "#/$defs/Version"}, {"type": "null"}]},
        {"oneOf": [{"const": "3.10"}, {"const": "3.11"}]},
        {"enum": ["3.10", "3.11"]},
    ],
)
def test_a_string_that_looks_like_a_number_stays_a_string(model, schema):
    version = {"type": "string", "enum": ["3.10", "3.11"]}
    turn = forced(model, {"$defs": {"Version": version}, "properties": {"python": schema}})
    assert json.loads(model.parse(turn, call(python="3.10"))[2][0][1]) == {"python": "3.10"}
    rng, favourites = random.Random(0), [model.eos, *model.encode("</think>")]
    for _ in range(5):
        tokens = model.draw(turn.params.structured_outputs, rng, favourites)
        for _, text in summary(turn.parser().add(tokens, "stop"))[2]:
            assert json.loads(text).get("python") in ("3.10", "3.11", None)


def test_a_forced_call_may_have_pythons_words_where_the_schema_takes_them(model):
    types = dict(a={"type": "boolean"}, b={"type": ["integer", "null"]}, c={"const": True})
    turn, good = forced(model, {"properties": types}), call(a=False, b=None)
    texts = [good, call(a=None), call(b=True), call(c=False)]
    assert [t for t in texts if model.accepts(turn.params.structured_outputs, t)] == [good]
    assert model.parse(turn, good)[2] == [("edit", '{"a": false, "b": null}')]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["None", "All"]}, "None", "None"),
        ({"type": "array"}, "[1e999]", [float("inf")]),
        ({"type": "integer"}, "1" * 400 + "+1j", "1" * 400 + "+1j"),
        ({"type": "array"}, '["</parameter></function>"]', ["</parameter></function>"]),
        ({"type": "array"}, '["a]', '["a]'),
    ],
    ids=["word", "huge", "overflow", "tags", "broken"],
)
def test_a_value_is_what_the_model_wrote(model, schema, text, value):
    turn = forced(model, {"properties": {"a": schema}})
    assert json.loads(model.parse(turn, call(a=text))[2][0][1]) == {"a": value}


def test_definitions_are_not_copied_for_each_of_many_references(model):
    properties = {f"p{i}": {"$ref": "#/$defs/a"} for i in range(100)}
    schema = {"$defs": {"a": {"type": "integer", "title": "a" * 20_000}}, "properties": properties}
    assert len(forced(model, schema).params.structured_outputs.grammar) < 30_000


def test_a_string_with_a_pattern_is_held_to_it_in_json(model):
    turn = forced(model, {"properties": {"id": {"type": "string", "pattern": "^a+$"}}})
    start = '</think>\n\n<tool_call>\n{"name": "edit", "arguments": {"id": '
    texts = [start + '"aa"}}\n</tool_call>', start + '"b"}}\n</tool_call>', call(id="b")]
    assert [t for t in texts if model.accepts(turn.params.structured_outputs, t)] == texts[:1]


def made(model, text, strict=False):
    tool = {"name": "edit", "parameters": EDIT, "strict": strict}
    answer = joined(model.turn(tools=[tool]), [*model.encode(text), model.eos], "stop")
    assert all(each.complete for each in answer.tool_calls)
    return answer.content, [json.loads(each.arguments) for each in answer.tool_calls]


def test_a_call_needs_no_opening_tag_if_it_names_a_tool(model):
    untagged = call(text="a", line=0).replace("<tool_call>\n", "So.\n")
    assert made(model, untagged) == ("So.\n", [dict(text="a", line=0)])
    assert made(model, untagged, strict=True)[1] == []
    for prose in (
        "Write <function=edit> to edit.",
        "It begins <function=edit>\n",
        "It begins <tool_call>",
        "<function=other>\n</function>",
    ):
        assert made(model, f"</think>{prose}") == (prose, [])


@pytest.mark.parametrize(
    "text", ["<parameter>1</parameter>\n<b>", "<function>\n</function>\n", "a\n<parameter=b>\nc"]
)
def test_a_value_may_hold_the_calls_own_tags(model, text):
    assert made(model, call(text=text, line=1)) == ("", [dict(text=text, line=1)])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n</parameter>", ""),
        ("\n</parameter>", "</parameter>"),
        ("</parameter>\n</function>\n", ""),
        ("\n</function>\n</tool_call>", ""),
        ("=edit>", '="edit">'),
        ("=edit>", "=edit"),
    ],
)
def test_untidy_tags_give_the_same_call(model, old, new):
    assert made(model, call(text="a", line=1).replace(old, new)) == ("", [dict(text="a", line=1)])


def test_a_value_that_cannot_be_text_may_be_written_in_python(model):
    text = call(modes=["a", None], line="1,000", note=["a"], unlisted=["a"])
    expected = dict(modes=["a", None], line="1,000", note="['a']", unlisted="['a']")
    assert made(model, text) == ("", [expected])


def test_whatever_the_grammar_allows_parses_as_valid_calls(model):
    turn, rng = model.turn(tools=TOOLS, tool_choice="required"), random.Random(0)
    favourites = [model.eos, *model.encode("</think>")]
    for _ in range(20):
        tokens = model.draw(turn.params.structured_outputs, rng, favourites)
        content, _, calls = summary(turn.parser().add(tokens, "stop"))
        assert calls and not content
        for name, text in calls:
            arguments = json.loads(text)
            assert name == "get" or arguments.pop("city") in ("Paris", "北京")
            assert isinstance(arguments.pop("metric", True), bool) and not arguments
