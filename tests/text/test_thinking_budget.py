"""A budget ends the reasoning, and leaves the answer as free or as bound as it was."""

import pytest

from tests.text.generated import TOOLS
from tokenjet.core.errors import RequestError
from tokenjet.core.params import SamplingParams, StructuredOutputsParams

UNBOUNDED = SamplingParams(max_tokens=None)
YES = SamplingParams(max_tokens=None, structured_outputs=StructuredOutputsParams(choice=["yes"]))
LOOSE_CALL = '<tool_call>{"arguments":{"other":1},"name":"get"}</tool_call>'
THOUGHT = "<|channel|>analysis<|message|>@<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("family", "fields", "text"),
    [
        ("qwen", {}, "<think>@</think>\n\nHi"),
        ("qwen", {"chat_template_kwargs": {"open_thought": True}}, "@</think>"),
        ("qwen", {"tools": TOOLS}, f"<think>@</think>So{LOOSE_CALL}{LOOSE_CALL}"),
        ("qwen", {"params": YES}, "<think>@</think>yes"),
        ("harmony", {}, THOUGHT + "final<|message|>Hi"),
        ("harmony", {"tools": TOOLS}, THOUGHT + "commentary to=functions.get json<|message|>{}"),
    ],
)
def test_reasoning_has_no_more_tokens_than_its_budget(text_model, family, fields, text):
    model = text_model(family)
    turn = model.turn(**{"params": UNBOUNDED} | fields, thinking_budget=5)
    assert len(model.encode("z" * 6)) == 6
    texts = [text.replace("@", "z" * count) for count in (0, 5, 6)]
    assert [model.accepts(turn.params.structured_outputs, t) for t in texts] == [True, True, False]


def test_reasoning_may_be_left_out_but_not_begun_again(text_model):
    model = text_model("qwen")
    grammar = model.turn(UNBOUNDED, thinking_budget=5).params.structured_outputs
    assert model.accepts(grammar, "z" * 20)
    assert not model.accepts(grammar, "\n<think>" + "z" * 20)


def test_a_budget_that_cannot_be_passed_costs_no_mask(text_model):
    for family, params in (("qwen", SamplingParams(max_tokens=6)), ("llama", UNBOUNDED)):
        turn = text_model(family).turn(params, tools=TOOLS, thinking_budget=5)
        assert turn.params.structured_outputs is None


def test_a_budget_is_refused_where_no_token_ends_the_reasoning(text_model):
    with pytest.raises(RequestError, match="</think> is not one token"):
        text_model("spelled").turn(UNBOUNDED, thinking_budget=5)
