import numpy as np
import pytest
import torch
from transformers.generation import logits_process as oracle

from tests.kernels.conftest import device  # noqa: F401
from tokenjet import SamplingParams
from tokenjet.core.step import Admission, StepPlan, TokenMasks
from tokenjet.kernels import cutoff, draw
from tokenjet.sampling import sampler as module
from tokenjet.sampling.sampler import CELLS, Sampler

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.1, 1.7, -4.0, 0.9, 0.0, 1.4, -0.5, 0.6, -2.0])


def admitted(params, rows, place="cpu", tokens=(0,), prompt=1, ends=()):
    state = torch.zeros(rows, CELLS, dtype=torch.int32, device=place)
    sampler, ids = Sampler(state, len(LOGITS)), np.int32(tokens)
    cells = [sampler.admit(Admission(r, ids, prompt, params, r, ends, None)) for r in range(rows)]
    state.copy_(torch.from_numpy(np.stack(cells)))
    return sampler


def expected_odds(params):
    scores = LOGITS[None] / params.temperature
    if params.min_p:
        scores = oracle.MinPLogitsWarper(params.min_p)(None, scores)
    if params.top_k:
        scores = oracle.TopKLogitsWarper(params.top_k)(None, scores)
    return oracle.TopPLogitsWarper(params.top_p)(None, scores).softmax(1)[0]


def assert_drawn_from(tokens, odds):
    counts = tokens.cpu().bincount(minlength=len(odds))
    assert not counts[odds == 0].any()
    expected = odds[odds > 0] * len(tokens)
    # Chi-squared with 11 degrees of freedom passes 35 once in 4,000 times.
    assert ((counts[odds > 0] - expected) ** 2 / expected).sum() < 35


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.1, "top_k": 7, "top_p": 0.9},
    ],
)
def test_draws_follow_the_distribution(place, varied, settings):
    params, count = SamplingParams(**settings), 3000
    sampler = admitted(params, count if varied == "seeds" else 1, place)
    counting = torch.arange(count, dtype=torch.int32, device=place)
    rows, positions = (counting, counting * 0) if varied == "seeds" else (counting * 0, counting)
    tokens = sampler.draw(LOGITS.to(place).repeat(count, 1), rows, positions)
    assert_drawn_from(tokens, expected_odds(params))


def test_the_kernels_draw_what_the_cpu_draws(device, monkeypatch):  # noqa: F811
    params, rows = SamplingParams(temperature=1.3, top_p=0.9), torch.arange(24, dtype=torch.int32)
    logits = LOGITS.repeat(len(rows), 1)
    expected = admitted(params, len(rows)).draw(logits, rows, rows)
    monkeypatch.setattr(module, "find_cutoffs", cutoff.find_cutoffs_triton)
    monkeypatch.setattr(module, "draw_tokens", draw.draw_tokens_triton)
    got = admitted(params, len(rows), device).draw(*(t.to(device) for t in (logits, rows, rows)))
    assert got.tolist() == expected.tolist()


def greedy_run(sampler, known, steps, masks=None):
    drawn = []
    for length in range(known, known + steps):
        plan = StepPlan(*np.int32([[0], [length - 1], [1]]), np.array([True]), (), np.zeros((0, 4)))
        token = LOGITS.argmax()[None].int()
        sampler.redraw(plan, LOGITS[None], token, masks)
        drawn.append(int(token))
    return drawn


def test_penalties_and_biases_follow_their_definitions():
    penalties = dict(repetition_penalty=1.3, frequency_penalty=0.2, presence_penalty=0.35)
    params = SamplingParams(temperature=0, logit_bias={5: 5.25}, **penalties)
    prompt, output = [1, 1, 2], [4]  # as after a preemption
    sampler = admitted(params, 1, tokens=prompt + output, prompt=len(prompt))
    for token in greedy_run(sampler, 4, 25):
        scores = LOGITS[None] + 5.25 * (torch.arange(12) == 5)
        scores = oracle.RepetitionPenaltyLogitsProcessor(1.3)(
            torch.tensor([prompt + output]), scores
        )
        counts = torch.tensor(output).bincount(minlength=12)
        assert token == (scores - 0.2 * counts - 0.35 * (counts > 0)).argmax()
        output.append(token)


def test_the_end_is_banned_until_min_tokens_unless_nothing_else_is_allowed():
    params = SamplingParams(temperature=0, min_tokens=2)
    assert greedy_run(admitted(params, 1, ends=(1,)), 1, 3) == [4, 4, 1]
    only_the_end = TokenMasks(np.int32([0]), np.int32([[0b10]]))
    assert greedy_run(admitted(params, 1, ends=(1,)), 1, 1, only_the_end) == [1]
