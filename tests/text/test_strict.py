"""Under `auto`, a complete call of a strict tool fits its schema, in whatever form it came."""

import functools
import json
import random

import jsonschema
import pytest

from tests.text.generated import CHATML, HI, Model, byte_level, family, joined, save
from tests.text.test_grammar import allowing
from tests.text.test_keyword_calls import NESTED, TAGS, Q
from tokenjet.core.params import SamplingParams, StructuredOutputsParams
from tokenjet.text import ChatFormat
from tokenjet.text.stream import Cursor

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "maximum": 3}, "a": {"type": "string"}},
    "required": ["n"],
}
GOOD = [{"n": 1}, {"n": 2, "a": "é"}, {"a": "f", "n": 3}]
BAD = [{}, {"n": 7}, {"n": "one"}, {"a": "x"}, {"n": 1.5}]
COMMON = '{"name": "f", "arguments": JSON}'
BEGIN, SEP, END = (
    f"<\uff5ctool\u2581{w}\uff5c>" for w in ("call\u2581begin", "sep", "call\u2581end")
)
UNTAGGED = [
    COMMON,
    '{"name": "f", "parameters": JSON}',
    '{\n  "name" : "\\u0066",\n  "arguments" : JSON\n}',
    '{"arguments": JSON, "name": "f"}',
    '{"name": "f", "id": "1", "arguments": STRING}',
    '{"function": "f", "arguments": JSON}',
    f'{{"type": "function", "function": {COMMON}}}',
    '{"name": "f"}',
    "[f(PYTHON)]",
    "[g(), f.call(PYTHON)]",
    "call:f{GEMMA}",
    f"{BEGIN}function{SEP}f\n```json\nJSON\n```{END}",
]
TAGGED = [
    f"<tool_call>\n{COMMON}\n</tool_call>",
    f"[TOOL_CALLS][{COMMON}]",
    "<function=f>JSON</function>",
    "<|tool_call>call:f{GEMMA}<tool_call|>",
    "<tool_call>\n<function=f>\nXML</function>\n</tool_call>",
    "<tool_call>fGLM</tool_call>",
    "<|end|><|start|>assistant<|channel|>commentary to=functions.f json<|message|>JSON<|call|>",
]
WRAPPINGS = ["@", "@", "[@]", "```json\n@\n```", "So, f: @", "<think>a</think>@", "<think>@"]
JSON_PARSERS = ["hermes", "deepseek_v3", "qwen3_coder", "glm45", "glm47", "llama3_json", "mistral"]
PARSERS = [*JSON_PARSERS, "gemma4", "pythonic"]
TOKENS = [*TAGS, "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def made(parser, spelled=False):
        folder = tmp_path_factory.mktemp("strict")
        if parser == "openai":
            return Model(family("harmony", folder))
        backend = byte_level(["<|im_start|>", "<|im_end|>"], [] if spelled else TOKENS)
        model = Model(save(folder, backend, eos_token="<|im_end|>", chat_template=CHATML))
        model.chat = ChatFormat(model.tokenizer, tool_call_parser=parser)
        return model

    return made


def tools(schema=SCHEMA, strict=True):
    f = {"name": "f", "parameters": schema, "strict": strict}
    return [{"type": "function", "function": function} for function in (f, {"name": "g"})]


def written(form, arguments):
    pairs, text = arguments.items(), json.dumps(arguments, ensure_ascii=False)
    spellings = {
        "JSON": text,
        "STRING": json.dumps(text),
        "PYTHON": ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in pairs),
        "GEMMA": ",".join(f"{k}:{Q + v + Q if isinstance(v, str) else v}" for k, v in pairs),
        "XML": "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in pairs),
        "GLM": "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in pairs),
    }
    for word, spelling in spellings.items():
        form = form.replace(word, spelling)
    return form


def read(model, turn, text):
    return joined(turn, [*model.encode(text), model.eos], "stop")


@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize("parser", [*PARSERS, "openai"])
def test_a_complete_call_fits_in_any_form(models, parser, spelled):
    model, rng, made = models(parser, spelled), random.Random(0), 0
    anything = SamplingParams(structured_outputs=StructuredOutputsParams(regex="(?s:.+)"))
    begun = [*HI, {"role": "assistant", "content": "So"}]
    turns = [
        model.turn(tools=tools()),
        model.turn(anything, tools=tools()),
        model.turn(messages=begun, continue_final_message=True, tools=tools()),
    ]
    for _ in range(600):
        forms = rng.choices(UNTAGGED + TAGGED, k=rng.choice((1, 1, 2)))
        calls = rng.choice(("\n", ", ")).join(written(f, rng.choice(GOOD + BAD)) for f in forms)
        turn, text = rng.choice(turns), rng.choice(WRAPPINGS).replace("@", calls)
        if (grammar := turn.params.structured_outputs) and not model.accepts(grammar, text):
            continue
        for call in read(model, turn, text).tool_calls:
            # With nothing but the tools' own grammar, no bad call even begins.
            if call.name == "f" and (call.complete or turn is turns[0]):
                jsonschema.validate(json.loads(call.arguments), SCHEMA)
                made += 1
    assert made


@pytest.mark.parametrize("parser", JSON_PARSERS)
@pytest.mark.parametrize("wrapping", ["@", "```json\n@\n```", "[@]"])
def test_an_untagged_call_that_fits_is_a_call_and_any_other_is_content(models, parser, wrapping):
    model = models(parser)
    turn, lax = model.turn(tools=tools()), model.turn(tools=tools(strict=False))
    for arguments in GOOD + BAD:
        text = wrapping.replace("@", written(COMMON, arguments))
        call = ("", "", [("f", written("JSON", arguments))])
        assert model.parse(turn, text) == (call if arguments in GOOD else (text, "", []))
        assert model.parse(lax, text) == call
    good, bad = written(COMMON, GOOD[0]), written(COMMON, BAD[1])
    assert model.parse(turn, f"{good}\n{bad}") == (f"\n{bad}", "", [("f", '{"n": 1}')])
    for text in (good, 'I would call "f", whose "name" is f(n).'):
        assert model.accepts(turn.params.structured_outputs, text)


@pytest.mark.parametrize(
    "arguments",
    [
        '{"rows":   [{"b": 1, "on": true}],\n\n"level" : 2}',
        '{"text": "\\u5317\\ud83d\\ude42\\/\x7f", "level": 1}',
        '{"small": 0.00000001, "level": 1}',
        '{"small": 1.0, "level": 2.0}',
    ],
)
def test_order_spaces_escapes_and_a_zero_fraction_do_not_matter(models, arguments):
    small = {"small": {"type": "number", "minimum": 0, "maximum": 1}}
    model, schema = models("hermes"), NESTED | {"properties": NESTED["properties"] | small}
    answer = read(model, model.turn(tools=tools(schema)), COMMON.replace("JSON", arguments))
    assert [(call.arguments, call.complete) for call in answer.tool_calls] == [(arguments, True)]


@pytest.mark.parametrize("parser", PARSERS)
def test_whatever_the_grammar_enforced_passes_the_check(models, parser):
    model, rng = models(parser), random.Random(0)
    plain = {key: value for key, value in NESTED["properties"].items() if key != "code"}
    liked = [model.encode(text)[0] for text in (Q, '"', "}", "]")]
    # A walk would never spell out the closing tag of a bare string.
    if parser in ("qwen3_coder", "glm45", "glm47"):
        del plain["text"]
    for schema in (NESTED, NESTED | {"properties": plain}):
        request = {"tools": tools(schema)[:1], "reasoning_effort": "none"}
        forced, free = model.turn(tool_choice="required", **request), model.turn(**request)
        for _ in range(15):
            tokens = model.draw(forced.params.structured_outputs, rng, liked)
            calls = joined(free, tokens, "stop").tool_calls
            assert calls and all(call.complete for call in calls)


@pytest.mark.parametrize("parser", ["llama3_json", "pythonic"])
def test_prose_keeps_a_python_tag_that_is_text(models, parser):
    model, text = models(parser), "Write <|python_tag|> first."
    assert model.parse(model.turn(tools=tools(strict=False)), text) == (text, "", [])


def test_a_strict_tool_that_is_not_allowed_is_not_called(models):
    model = models("deepseek_v3", spelled=True)
    turn = model.turn(tools=tools(), tool_choice=allowing("auto", "g"))
    text = written(UNTAGGED[-1], BAD[1])
    assert model.parse(turn, text) == (text, "", [])


def test_a_tagged_call_streams_and_an_untagged_one_waits_for_its_end(models):
    model = models("hermes")
    turn, start = model.turn(tools=tools()), '{"name": "f", "arguments": {"n": 1'
    assert turn.parser().add(model.encode(f"<tool_call>\n{start}")).tool_calls
    assert not turn.parser().add(model.encode(start))
    assert model.parse(turn, start, "length") == (start, "", [])


@pytest.mark.parametrize(
    ("parser", "start", "loop"),
    [
        ("deepseek_v3", "", "{"),
        ("deepseek_v3", "", BEGIN),
        ("hermes", "", '<tool_call>[{"id":'),
        ("qwen3_coder", "", "<function=f>\n<parameter=a>\n"),
        ("gemma4", "<|tool_call>call:g{", "a:x,"),
    ],
)
def test_a_model_that_loops_costs_steps_in_proportion(models, monkeypatch, parser, start, loop):
    model, read, counts = models(parser), Cursor._ahead, [0, 0]

    def counted(cursor, count):
        counts[index] += len(text := read(cursor, count))
        return text

    monkeypatch.setattr(Cursor, "_ahead", counted)
    for index, times in enumerate((400, 1600)):  # noqa: B007
        joined(model.turn(tools=tools()), model.encode(start + loop * times), "stop")
    assert counts[1] < 6 * counts[0]


def test_a_call_is_found_after_text_that_was_read_many_times(models):
    model, call = models("gemma4"), "<|tool_call>call:g{%s}<tool_call|>"
    made = model.parse(model.turn(tools=tools()), call % f"a:[{'x,' * 500}]" + call % "")[2]
    assert [json.loads(text) for _, text in made] == [{"a": ["x"] * 500}, {}]
    model, prose = models("deepseek_v3"), "{{ " * 500
    text = prose + written(COMMON, GOOD[0])
    assert model.parse(model.turn(tools=tools()), text) == (prose, "", [("f", '{"n": 1}')])
