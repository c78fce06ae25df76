"""Gemma 4's calls and Python's are read, whole and streamed, and can be enforced."""

import json
import random

import jsonschema
import pytest

from tests.text.generated import HI, TOOLS, Model, byte_level, joined, save, summary
from tokenjet.text import ChatFormat

Q = '<|"|>'
TAGS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", Q, "<|tool_response>"]
GEMMA = """\
{{ tools | tojson if tools }}
{%- for m in messages %}<|turn>{{ m.role }} {{ m.content }}
{%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}<tool_call|>{% endfor %}<turn|>
{%- endfor %}<|turn>model
{% if enable_thinking is false %}<|channel>thought
<channel|>{% elif open_thought %}<|channel>thought
{% endif %}"""
PYTHON = """\
{{ tools | tojson if tools }} Call them as [func_name1(a=1)].
{% for m in messages %}<|turn>{{ m.content }}<turn|>{% endfor %}"""
NESTED = {
    "type": "object",
    "$defs": {"level": {"type": "integer", "minimum": 1, "maximum": 3}},
    "properties": {
        "text": {"type": "string"},
        "from": {"type": "string", "enum": ["a", "a b"]},
        "code": {"type": "string", "pattern": "^[a-c\"']{2}$"},
        "level": {"$ref": "#/$defs/level"},
        "either": {"anyOf": [{"type": "null"}, {"type": "boolean"}]},
        "rows": {
            "type": "array",
            "items": {"type": "object", "properties": {"on": {"type": "boolean"}}},
        },
    },
    "required": ["level"],
}
SPACED = {"type": "object", "properties": {"a b": {"type": "boolean"}}, "required": ["a b"]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def made(template):
        backend = byte_level(["<|turn>", "<turn|>", *TAGS, "<|python_start|>", "<|python_end|>"])
        folder = tmp_path_factory.mktemp("text")
        return Model(save(folder, backend, eos_token="<turn|>", chat_template=template))

    return {"gemma4": made(GEMMA), "pythonic": made(PYTHON)}


def call(arguments, name="get"):
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel>thought\nHm.\n<channel|>So.", ("So.", "Hm.", [])),
        ("<|channel>thought\n<channel|>thought", ("thought", "", [])),
        (call("") + "<|tool_response>", ("", "", [("get", "{}")])),
        (
            call(f'a:{Q}北 "x",}}\n\\{Q},d:{Q}{Q}'),
            ("", "", [("get", '{"a": "北 \\"x\\",}\\n\\\\", "d": ""}')]),
        ),
        (call("b:[-2e3,true,{c:null}]"), ("", "", [("get", '{"b": [-2e3, true, {"c": null}]}')])),
        (
            call(f'{Q}a b{Q}: None, "c": "x,y", d: it\'s'),
            ("", "", [("get", '{"a b": null, "c": "x,y", "d": "it\'s"}')]),
        ),
        ("One." + call("") + call("", "new"), ("One.", "", [("get", "{}"), ("new", "{}")])),
        ("<|channel>thought\nNow." + call("a:1"), ("", "Now.", [("get", '{"a": 1}')])),
        ("call:get{a:1}", ("", "", [("get", '{"a": 1}')])),
        (f"<|tool_call>call:get{{a:{Q}cut", ("", "", [("get", '{"a": "cut')])),
        (call("a:[").replace("}", "") + call(""), ("", "", [("get", '{"a": ['), ("get", "{}")])),
        (call("a:[1]").replace("}", "") + "So.", ("So.", "", [("get", '{"a": [1]}')])),
        ("<|tool_call>:get{}<tool_call|>", ("", "", [("get", "{}")])),
        (call(f"a:Oslo, [NO]{Q},b:5{Q}"), ("", "", [("get", '{"a": "Oslo, [NO]", "b": "5"}')])),
        (call(f"a:bare,b:{Q}x{Q}"), ("", "", [("get", '{"a": "bare", "b": "x"}')])),
        ("So.<|channel>thought\nHm.\n<channel|>" + call(""), ("So.", "Hm.", [("get", "{}")])),
        ("call: me", ("call: me", "", [])),
    ],
)  # fmt: skip
def test_gemmas_answers(models, text, expected):
    model = models["gemma4"]
    assert model.parse(model.turn(tools=TOOLS), text) == expected


def test_gemmas_template_may_open_the_thought_or_skip_it(models):
    model = models["gemma4"]
    begun = model.turn(chat_template_kwargs={"open_thought": True})
    assert model.parse(begun, "thought so<channel|>Yes.") == ("Yes.", "thought so", [])
    for text in ("Yes.", "<|channel>thought\n<channel|>Yes."):
        assert model.parse(model.turn(reasoning_effort="none"), text) == ("Yes.", "", [])
    assert model.tokenizer.added_token_id("<|tool_response>") in begun.params.stop_token_ids


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[get()]", ("", "", [("get", "{}")])),
        (
            "[get(a='x, \\')', b=[1, None], c={\"d\": true}), get_weather(\n from = False,\n)] So.",
            (" So.", "", [("get", '{"a": "x, \')", "b": [1, null], "c": {"d": true}}'),
                          ("get_weather", '{"from": false}')]),
        ),
        ("Now.<|python_start|>[get(a=1)]<|python_end|>", ("Now.", "", [("get", '{"a": 1}')])),
        ("[get(a=open('x'))]", ("", "", [("get", '{"a": "open(\'x\')"}')])),
        ("[get(a='''it's,\n''')]", ("", "", [("get", '{"a": "it\'s,\\n"}')])),
        ("[get(a=r'x,)', b={'c': null})]", ("", "", [("get", '{"a": "x,)", "b": {"c": null}}')])),
        ("[get(a=1, b='cut", ("", "", [("get", '{"a": 1')])),
        *((t, (t, "", [])) for t in ["[1, 2]", "[ get(it) ]", "[other(a=1)]", "Use [get()]"]),
    ],
)  # fmt: skip
def test_pythons_answers(models, text, expected):
    model = models["pythonic"]
    assert model.parse(model.turn(tools=TOOLS), text) == expected


@pytest.mark.parametrize("name", ["gemma4", "pythonic"])
def test_a_forced_call_fits_its_schema(models, name):
    model, rng, schemas = models[name], random.Random(0), {"a-1": NESTED, "b": SPACED, "c": {}}
    tools = [
        {"type": "function", "function": dict(name=n, parameters=s)} for n, s in schemas.items()
    ]
    turn, keys = model.turn(tools=tools, tool_choice="required"), set()
    liked = [model.encode(text)[0] for text in ("<channel|>", Q, '"', "}", "]")]
    for _ in range(40):
        answer = joined(turn, model.draw(turn.params.structured_outputs, rng, liked), "stop")
        assert answer.tool_calls
        assert not answer.content
        for made in answer.tool_calls:
            assert made.complete
            jsonschema.validate(arguments := json.loads(made.arguments), schemas[made.name])
            keys |= arguments.keys()
    assert keys == {*NESTED["properties"], "a b"}


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("gemma4", "So." + call(f"level:2,text:{Q}x{Q}"), call("level:7")),
        ("pythonic", '[get(text="x", level=2)]', "[get(level=7)]"),
    ],
)
def test_a_strict_tool_takes_the_models_own_form_or_prose(models, name, good, bad):
    model = models[name]
    tool = {"type": "function", "function": dict(name="get", parameters=NESTED, strict=True)}
    structured = model.turn(tools=[tool]).params.structured_outputs
    assert all(model.accepts(structured, text) for text in (good, "[get] it", "Hello"))
    assert not model.accepts(structured, bad)


def test_optional_and_defined_values_are_forced_in_gemmas_own_form(models):
    node = {"type": "object", "properties": {"name": {"type": ["string", "null"]}}}
    node["properties"]["next"] = {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}
    tool, model = dict(name="get", parameters=node | {"$defs": {"node": node}}), models["gemma4"]
    structured = model.turn(tools=[tool], tool_choice="required").params.structured_outputs
    assert model.accepts(structured, call(f"name:null,next:{{name:{Q}a{Q},next:{{next:null}}}}"))
    assert not model.accepts(structured, call("next:{name:1}"))
    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(600)} | {"d600": {"const": 1}}
    tool["parameters"] = {"$defs": chain, "properties": {"a": {"$ref": "#/$defs/d0"}}}
    structured = model.turn(tools=[tool], tool_choice="required").params.structured_outputs
    assert model.accepts(structured, call('"a": 1'))


@pytest.mark.parametrize("name", ["gemma4", "pythonic"])
def test_no_output_breaks_a_reader(models, name):
    model, rng = models[name], random.Random(0)
    pieces = [
        *TAGS,
        *"{}[](),:='\"\\ a1",
        "call:get{",
        "[get(",
        "a=",
        "**",
        "<|tool_call>call:get{",
    ]
    turn = model.turn(tools=TOOLS)
    for _ in range(300):
        tokens = model.encode("".join(rng.choices(pieces[-5:], k=1) + rng.choices(pieces, k=12)))
        for made in joined(turn, tokens, "length").tool_calls:
            assert not made.complete or isinstance(json.loads(made.arguments), dict)


def test_a_template_without_tools_shows_calls_in_python(models):
    template = "{% for m in messages %}<|turn>{{ m.content }}<turn|>{% endfor %}"
    model = models["pythonic"]
    made = {"id": "1", "type": "function", "function": dict(name="get", arguments='{"a": "b"}')}
    history = [*HI, {"role": "assistant", "tool_calls": [made]}]
    chat = ChatFormat(model.tokenizer, template, tool_call_parser="pythonic")
    turn = chat.prepare(history, model.turn().params, tools=TOOLS)
    written = turn.prompt.rsplit("<|turn>", 1)[1].removesuffix("<turn|>")
    assert summary(turn.parser().add(model.encode(written), "length"))[2] == [("get", '{"a": "b"}')]
