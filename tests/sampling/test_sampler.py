import math

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as oracle

from tests.kernels.conftest import device  # noqa: F401
from tokenjet import SamplingParams
from tokenjet.core.step import NON_FINITE, Admission, StepPlan, TokenMasks
from tokenjet.kernels.sampling import adjust, cutoff, gumbel
from tokenjet.sampling import sampler as module
from tokenjet.sampling.sampler import CELLS, Sampler

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.1, 1.7, -4.0, 0.9, 0.0, 1.4, -0.5, 0.6, -2.0])


def admitted(params, rows, place="cpu", tokens=(0,), prompt=1, ends=(), masked=False):
    state = torch.zeros(rows, CELLS, dtype=torch.int32, device=place)
    sampler, ids = Sampler(state, len(LOGITS)), np.int32(tokens)
    cells = [
        sampler.admit(Admission(r, ids, prompt, params, r, ends, None, masked)) for r in range(rows)
    ]
    state.copy_(torch.frombuffer(bytearray().join(cells), dtype=torch.int32).view(rows, CELLS))
    return sampler


@pytest.mark.parametrize("settings", [{"logit_bias": {1: 2.0}}, {"presence_penalty": 1.0}])
def test_a_row_keeps_nothing_of_its_last_request(settings):
    sampler = admitted(SamplingParams(logprobs=1, **settings), 2)
    sampler.admit(Admission(0, np.int32([0]), 1, SamplingParams(), 0, (), None))
    for row in (0, 1):
        rows, one = np.int32([row]), np.int32([1])
        plan = StepPlan(rows, one, one, one > 0, (), np.zeros((0, 4), np.int32))
        scores = sampler.score(plan, LOGITS[None], torch.zeros(1, dtype=torch.int32))
        assert (sampler.defer(plan, None) is None, scores is None) == (row == 0, row == 0)


def expected_odds(params):
    scores = LOGITS[None] / params.temperature
    if params.min_p:
        scores = oracle.MinPLogitsWarper(params.min_p)(None, scores)
    if params.top_k:
        scores = oracle.TopKLogitsWarper(params.top_k)(None, scores)
    return oracle.TopPLogitsWarper(params.top_p)(None, scores).softmax(1)[0]


def assert_sampled_from(tokens, odds):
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
def test_samples_follow_the_distribution(place, varied, settings):
    params, count = SamplingParams(**settings), 3000
    sampler = admitted(params, count if varied == "seeds" else 1, place)
    counting = torch.arange(count, dtype=torch.int32, device=place)
    rows, positions = (counting, counting * 0) if varied == "seeds" else (counting * 0, counting)
    tokens = sampler.sample(LOGITS.to(place).repeat(count, 1), rows, positions)
    assert_sampled_from(tokens, expected_odds(params))


def use_kernels(monkeypatch):
    monkeypatch.setattr(module, "adjust_logits", adjust.adjust_logits_triton)
    monkeypatch.setattr(module, "find_cutoffs", cutoff.find_cutoffs_triton)
    monkeypatch.setattr(module, "sample_tokens", gumbel.sample_tokens_triton)


def step(sampler, count, length, masks=None, logits=LOGITS, samples=True):
    """The tokens of the first `count` rows."""
    rows, place = np.arange(count, dtype=np.int32), sampler.last_tokens.device
    plan = StepPlan(rows, rows * 0 + length - 1, rows * 0 + 1, np.full(count, samples), (), rows)
    logits, rows = logits.to(place).repeat(count, 1), torch.from_numpy(rows).to(place)
    tokens = sampler.sample(logits, rows, lengths := rows * 0 + length)
    sampler.sample_deferred(plan, logits, lengths, tokens, masks)
    return tokens.tolist()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"presence_penalty": 1.5, "logit_bias": {5: 4}, "min_tokens": 2}]
)
def test_the_kernels_sample_what_the_cpu_does(device, monkeypatch, settings, masked):  # noqa: F811
    params = SamplingParams(temperature=1.3, top_p=0.9, **settings)
    masks = TokenMasks(np.int32([3, 0]), np.int32([[0b101100], [0xF00]])) if masked else None

    def run(place):
        sampler = admitted(params, 5, place, ends=(1,), masked=masked)
        return [step(sampler, 5, length, masks) for length in range(1, 6)]

    expected = run("cpu")
    use_kernels(monkeypatch)
    assert run(device) == expected


@pytest.mark.parametrize(("top_p", "top_k"), [(0.02, 0), (0.4, 0), (0.8, 0), (0.5, 6)])
def test_draws_outside_the_nucleus_give_way_to_the_best_inside(device, top_p, top_k):  # noqa: F811
    count, vocab = (8, 9000) if device.type == "cpu" else (96, 151_936)
    logits, rows = (2 * torch.randn(count, vocab)).bfloat16(), torch.arange(count).int()
    logits[::2, 5000:5020] += 10  # most of the mass in one block
    logits[1::4] /= 16
    state = torch.randint(2**31, (count, CELLS), dtype=torch.int32)
    state[:, 1:5].view(torch.float32)[:] = torch.tensor([0.9, 0, 0, 1])

    def draw(op, place, cutoffs):
        cells, tokens = state.to(place), rows.to(place, copy=True)
        by_row = cells[:, 1:5].view(torch.float32), cells[:, 5:7], None, cells[:, 0], None
        op(*(x.to(place) for x in (logits, cutoffs, rows, rows)), tokens, *by_row)
        return tokens.tolist()

    least = logits.float().topk(top_k)[0].amin(1) if top_k else torch.full((count,), -math.inf)
    scores = logits.double().masked_fill(logits < least[:, None], -math.inf) / 0.9
    kept = oracle.TopPLogitsWarper(top_p)(None, scores).isfinite()
    expected = draw(gumbel.sample_tokens, "cpu", logits.float().where(kept, math.inf).amin(1))
    state[:, 4].view(torch.float32)[:] = top_p
    assert draw(gumbel.sample_tokens_triton, device, least) == expected


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.9, "repetition_penalty": 2}])
def test_a_non_finite_logit_shows_in_the_token(device, monkeypatch, bad, masked, settings):  # noqa: F811
    logits, masks = LOGITS.clone(), TokenMasks(np.int32([0]), np.int32([[0b11]]))
    logits[7] = bad
    for place in ("cpu", device):
        sampler = admitted(SamplingParams(**settings), 1, place, masked=masked)
        assert step(sampler, 1, 1, masks if masked else None, logits) == [NON_FINITE]
        assert sampler.last_tokens.tolist() == [0]
        use_kernels(monkeypatch)


def test_a_chunk_that_does_not_sample_counts_for_no_penalty():
    sampler = admitted(SamplingParams(temperature=0, presence_penalty=2), 1)
    assert step(sampler, 1, 1, samples=False) == [0]
    assert greedy_run(sampler, 1, 2) == [1, 4]


def greedy_run(sampler, known, steps, masks=None):
    return [step(sampler, 1, length, masks)[0] for length in range(known, known + steps)]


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
    assert greedy_run(admitted(params, 1, ends=(1,), masked=True), 1, 1, only_the_end) == [1]
