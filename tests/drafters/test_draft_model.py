"""A draft model rests while drafts are stopped, and then caches what it has missed."""

import pytest

from tests import tiny
from tests.drafters.drafting import CPU, draft_at_will, stats_of
from tests.runner.test_runner import DEVICES
from tokenjet import SamplingParams
from tokenjet.drafters.draft_model import DraftModel
from tokenjet.scheduler.drafts import DraftPolicy

SMALL = dict(max_num_seqs=6, max_num_batched_tokens=36, max_model_len=64, block_size=4)


def sampled(llm, prompts, n=1):
    params = [
        SamplingParams(seed=i, n=n, top_p=0.9, max_tokens=7 + 5 * i % 19, ignore_eos=True)
        for i in range(len(prompts))
    ]
    return llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)


@pytest.fixture
def caught_up(monkeypatch):
    """The number of tokens in each pass that catches up."""
    counts, cache = [], DraftModel._cache

    def counting(self, view, rows, positions):
        counts.append(len(rows))
        cache(self, view, rows, positions)

    monkeypatch.setattr(DraftModel, "_cache", counting)
    return counts


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, monkeypatch, device):
    """Whatever was missed: in stops, in prefixes that others cached, in blocks that were reused."""
    draft_at_will(monkeypatch, stops=4)
    monkeypatch.setattr("tokenjet.scheduler.scheduler.HEADROOM_TOKENS", 0)
    model, (start, *owns) = tiny.plain(tmp_path), tiny.prompts(21, *range(1, 13))
    settings = SMALL | dict(dtype="float32", device=device, kv_cache_memory_bytes=100 << 10)
    with model.llm(**settings, speculative_config=dict(model=str(tmp_path))) as llm:
        outputs = sampled(llm, [start[: 21 * (len(own) % 3) // 2] + own for own in owns], n=2)
        sampled(llm, [each.prompt_token_ids + each.outputs[0].token_ids for each in outputs[:2]])
        stats = stats_of(llm)
    assert stats.preemptions and stats.prefix_cache_hits
    assert sum(stats.accepted_by_position) == stats.num_draft_tokens > 100


def test_it_runs_only_for_drafts_and_a_shared_prefix_once(tmp_path, monkeypatch, caught_up):
    model, (start, own) = tiny.plain(tmp_path), tiny.prompts(21, 5)
    with model.llm(**CPU, **SMALL, speculative_config=dict(model=str(tmp_path))) as llm:
        monkeypatch.setattr(DraftPolicy, "choose", lambda *_: 0)
        sampled(llm, [start])
        assert not llm._client.core._runner.caches[-1].pages.any()
        monkeypatch.setattr(DraftPolicy, "choose", lambda *_: 3)
        sampled(llm, [start], n=3)
        sampled(llm, [start[:20] + own])
    assert caught_up == [20, 4]


def test_it_drafts_to_the_end_of_a_context_that_ends_within_a_wide_block(tmp_path, monkeypatch):
    """Gemma 4's full layers have several pages to a block, here of which some lie past the end."""
    draft_at_will(monkeypatch)
    model, settings = tiny.plain(tmp_path, "gemma4_text"), SMALL | dict(max_model_len=43)
    with model.llm(**CPU, **settings, speculative_config=dict(model=str(tmp_path))) as llm:
        assert llm._client.core.limits.cache_groups[-1].span > 1
        outputs = tiny.generate(llm, tiny.prompts(20), 23)
        assert stats_of(llm).num_draft_tokens
    assert model.errors(outputs).max() < 1e-3
