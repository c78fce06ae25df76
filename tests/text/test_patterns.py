"""Patterns that would take llguidance the square of their length."""

import json

import pytest

from tokenjet.core.errors import RequestError
from tokenjet.core.params import StructuredOutputsParams
from tokenjet.text import lark, strict
from tokenjet.text.deep_stack import on_deep_stack

DOUBLING = 'T0: "a"? "b"?\n' + "".join(f"T{i + 1}: T{i} T{i}\n" for i in range(17))
ESCAPED = json.dumps({"pattern": "a?" * 5000}).replace("?", r"\u003f")


def submit(**constraint):
    text = f"start: {lark.constraint(StructuredOutputsParams(**constraint))}"
    return on_deep_stack(len, text, "structured_outputs")


@pytest.mark.parametrize(
    "constraint",
    [
        dict(regex="a?" * 120_000),
        dict(regex="(a|)" * 5000),
        dict(json={"type": "string", "pattern": "a*" * 5000}),
        dict(json={"patternProperties": {"a{0,1}" * 5000: {}}}),
        dict(grammar=f"start: %json {ESCAPED}"),
        dict(grammar=f"start: T17\n{DOUBLING}"),
        dict(grammar=f'# a lone "\nstart: T17\n{DOUBLING}'),
        dict(grammar="start: T\nT: " + '["a"] ' * 5000),
        dict(grammar='start: word\nword[stop="]"]: ' + '"a"? ' * 5000),
        dict(grammar='start: "x"\n%ignore ' + '"a"? ' * 5000),
    ],
    ids=range(10),
)
def test_a_long_run_of_optional_parts_is_refused(constraint):
    with pytest.raises(RequestError, match="over 4,096 groups and optional parts"):
        submit(**constraint)


def test_large_constraints_of_other_kinds_are_taken():
    words = [f"why{i}? (yes*)" for i in range(10_000)]
    fields = {f"f{i}": {"type": "string", "pattern": "^(a|b)?c*$"} for i in range(5000)}
    assert submit(choice=words) and submit(json={"enum": words})
    assert submit(json={"properties": fields})
    assert submit(grammar='start: item\nitem[capture]: "a" item?')
    assert submit(regex="(a?){20000}") and submit(regex="|".join(map(str, range(20_000))))
    assert submit(grammar="start: WORD\nWORD: " + " | ".join(map(json.dumps, words)))


def test_an_answers_checks_stop_when_their_time_is_spent(monkeypatch):
    schemas = strict.compile_schemas((("f", lark.json_value({"type": "object"})),))
    ticks = iter(range(10**6))
    monkeypatch.setattr(strict, "thread_time", lambda: next(ticks) / 1000)
    check = strict.checks_for_answer(schemas)["f"]
    found = [check('{"a": 1}') for _ in range(10)]
    assert found[0] and not found[-1]
    assert strict.checks_for_answer(schemas)["f"]('{"a": 1}')
