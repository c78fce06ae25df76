"""The costs that decide about drafts: estimated from the weights, or timed."""

import itertools
from dataclasses import replace

import pytest

from tests import tiny
from tests.drafters.drafting import CPU
from tests.runner.test_runner import runner_of
from tokenjet.core.step import StepCosts
from tokenjet.runner import draft_costs

NGRAM = dict(speculative_config=dict(method="ngram"), max_num_seqs=20, max_model_len=64)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENJET_CACHE_DIR", str(tmp_path / "cache"))


def test_a_draft_is_estimated_to_cost_more_where_it_reads_more_experts(tmp_path):
    def extra(family, **sizes):
        with tiny.plain(tmp_path / family, family, **sizes).llm(**CPU, **NGRAM) as llm:
            steps = runner_of(llm).drafts.costs.steps
        return steps[3][0] - steps[0][0]

    assert extra("qwen3_moe", num_experts=32) > 2 * extra("llama") > 0


def test_steps_are_timed_at_each_size_that_the_cache_has_room_for(tmp_path, monkeypatch):
    """On a clock that a step moves by its tokens, and on a card that reads 10 bytes meanwhile."""
    model, plans = tiny.plain(tmp_path), []
    with model.llm(**CPU, **NGRAM, kv_cache_memory_bytes=96 << 10) as llm:
        runner, forward = runner_of(llm), runner_of(llm).forward
        monkeypatch.setattr(runner, "forward", lambda plan: (plans.append(plan), forward(plan)))
        clock = itertools.accumulate(plans[-1].spans.sum() for _ in itertools.count())
        monkeypatch.setattr(draft_costs, "perf_counter", clock.__next__)
        monkeypatch.setattr(draft_costs, "_bytes_per_second", lambda device: 10)
        costs = draft_costs.measure_costs(runner).drafts.costs
        assert model.errors(tiny.generate(llm, tiny.prompts(9, 20))).max() < 1e-3
    assert max(len(plan.rows) for plan in plans) < 16 < costs.sizes[-1]
    for drafts, steps in costs.steps.items():
        assert steps == pytest.approx([10 * size * (1 + drafts) for size in costs.sizes])


def test_timings_are_kept_until_they_change_by_more_than_noise(tmp_path):
    first = StepCosts((1, 4), {0: (10.0, 11.0), 3: (12.0, 14.0)}, 0.5, 0.25)
    alike, slower = (replace(first, steps=first.steps | {3: (12.0, x)}) for x in (14.5, 17.0))
    assert draft_costs._as_before(first, "a") == draft_costs._as_before(alike, "a") == first
    assert draft_costs._as_before(alike, "b") == alike
    assert draft_costs._as_before(slower, "a") == slower
    for file in (tmp_path / "cache").rglob("*.json"):
        file.write_text("{")
    assert draft_costs._as_before(alike, "a") == alike


@pytest.mark.parametrize(
    "damage",
    [
        dict(sizes=(14,)),
        dict(steps={0: (10.0,), 3: (12.0, 14.0)}),
        dict(steps={0: (10.0, 10.5), 3: (12.0, 14.0), 5: (1.0, 1.0)}),
        dict(context_token=-0.5),
    ],
)
def test_kept_timings_that_still_parse_but_do_not_fit_are_replaced(damage):
    costs = StepCosts((1, 4), {0: (10.0, 10.5), 3: (12.0, 14.0)}, 0.5, 0.25)
    draft_costs._as_before(replace(costs, **damage), "a")
    assert draft_costs._as_before(costs, "a") == costs


def test_a_step_that_is_too_short_for_any_drafts_runs_without(tmp_path):
    model, config = tiny.plain(tmp_path), dict(method="ngram", num_speculative_tokens=8)
    with model.llm(**CPU, max_num_batched_tokens=4, speculative_config=config) as llm:
        assert model.errors(tiny.generate(llm, tiny.prompts(3, 9))).max() < 1e-3


@pytest.mark.gpu
def test_a_gpu_times_its_graphs(tmp_path):
    model = tiny.plain(tmp_path)
    with model.llm(dtype="float32", device="cuda", kv_cache_memory_bytes=1 << 22, **NGRAM) as llm:
        runner = runner_of(llm)
        assert runner.limits.drafts.costs.steps != runner.drafts.costs.steps
        assert model.errors(tiny.generate(llm, tiny.prompts(9, 20))).max() < 1e-3
