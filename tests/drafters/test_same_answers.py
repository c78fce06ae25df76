"""In float32, drafts change no token under any settings, however they are scheduled."""

import pytest

from tests import tiny
from tests.drafters.drafting import (
    CPU,
    assert_same_answers,
    draft_at_will,
    drafter,
    random_requests,
    stats_of,
)
from tests.runner.test_runner import interpreted, replays, with_graphs  # noqa: F401
from tokenjet import SamplingParams

METHODS = "ngram", "draft_model", "eagle3"
HEADS = "eagle3", "mtp"
SMALL = dict(max_num_seqs=6, max_num_batched_tokens=36, max_model_len=64, block_size=4)


def both(model, config, requests, monkeypatch=None, **settings):
    """Asserts that they agree. Returns the statistics and the graphs of the run with drafts."""
    with model.llm(**CPU | settings) as llm:
        expected = llm.generate(*requests, use_tqdm=False)
    with model.llm(**CPU | settings, speculative_config=config) as llm:
        keys = replays(with_graphs(llm, monkeypatch)) if monkeypatch else []
        assert_same_answers(llm.generate(*requests, use_tqdm=False), expected)
        return stats_of(llm), keys


@pytest.mark.parametrize(
    ("seed", "family", "method"),
    [(seed, "llama", method) for seed, method in enumerate(METHODS)]
    + [
        (3, "mistral", "draft_model"),
        (4, "mistral", "eagle3"),
        (5, "gpt_oss", "draft_model"),
        (6, "qwen3_moe", "ngram"),
        (7, "gemma3_text", "draft_model"),
        (8, "gemma4_text", "eagle3"),
        (9, "qwen3_5_text", "ngram"),
        (10, "qwen3_5_moe_text", "mtp"),
        (11, "glm4_moe_lite", "mtp"),
        (12, "glm4_moe_lite", "ngram"),
    ],
)
def test_any_settings_give_the_tokens_of_plain_decoding(
    tmp_path, monkeypatch, seed, family, method
):
    draft_at_will(monkeypatch)
    model = tiny.plain(tmp_path / "model", family)
    config = drafter(method, model, tmp_path / "drafter") | dict(
        num_speculative_tokens=2 + seed % 4
    )
    stats, keys = both(model, config, random_requests(seed, 14), monkeypatch, **SMALL)
    assert {key.prompts for key in keys if key.drafts} == {False, True}
    assert stats.num_draft_tokens > sum(stats.accepted_by_position)
    assert stats.accepted_by_position[1] or method in HEADS
    assert stats.prefix_cache_hits or family in tiny.HYBRIDS


@pytest.mark.parametrize("method", METHODS)
def test_preemption_changes_no_token(tmp_path, monkeypatch, method):
    draft_at_will(monkeypatch)
    monkeypatch.setattr("tokenjet.scheduler.scheduler.HEADROOM_TOKENS", 0)
    model = tiny.plain(tmp_path / "model")
    config = drafter(method, model, tmp_path / "drafter")
    few_blocks = SMALL | dict(kv_cache_memory_bytes=(80 if method == "draft_model" else 50) << 10)
    stats, _ = both(model, config, random_requests(9, 10), **few_blocks)
    assert stats.preemptions and stats.num_drafts


def test_a_recurrent_state_survives_drafts_prefix_hits_and_preemption(tmp_path, monkeypatch):
    draft_at_will(monkeypatch)
    monkeypatch.setattr("tokenjet.scheduler.scheduler.HEADROOM_TOKENS", 0)
    for name, tokens in dict(FEWEST_SAVED_TOKENS=4, OPENING_TOKENS=1, ANSWER_INTERVAL=16).items():
        monkeypatch.setattr(f"tokenjet.scheduler.snapshots.{name}", tokens)
    model, config = tiny.plain(tmp_path, "qwen3_5_text"), drafter("ngram", None, None)
    few_blocks = SMALL | dict(kv_cache_memory_bytes=180 << 10)
    stats, _ = both(model, config, random_requests(13, 16, 60), **few_blocks)
    assert stats.preemptions and stats.prefix_cache_hits and stats.accepted_by_position[1]


def test_a_prompt_of_one_token_beside_drafts_starts_from_an_empty_state(tmp_path, monkeypatch):
    """The third request takes the blocks of the second one's state."""
    draft_at_will(monkeypatch, stops=0, shorter=0)
    model, config = tiny.plain(tmp_path, "qwen3_5_text"), drafter("ngram", None, None)
    prompts = [{"prompt_token_ids": ids} for ids in tiny.prompts(5, 9, 1)]
    params = [SamplingParams(temperature=0, logprobs=3, max_tokens=n) for n in (30, 2, 8)]
    both(model, config, (prompts, params), **SMALL | dict(max_num_seqs=2))


def test_a_penalized_prompt_that_runs_in_chunks_beside_drafts_loses_none(tmp_path, monkeypatch):
    """The second prompt's last chunk leaves the third one a token, which nothing samples."""
    draft_at_will(monkeypatch, stops=0, shorter=0)
    monkeypatch.setattr("tokenjet.scheduler.budget.DOUBLE_COST_POSITION", 1)
    model, config = tiny.plain(tmp_path, "qwen3_5_text"), drafter("ngram", None, None)
    prompts = [{"prompt_token_ids": ids} for ids in tiny.prompts(15, 8, 6)]
    params = [SamplingParams(temperature=0, logprobs=3, repetition_penalty=x) for x in (1, 1, 1.3)]
    both(model, config, (prompts, params), **SMALL | dict(max_num_batched_tokens=16))


def test_fp8_weights_and_cache_change_no_token(tmp_path, monkeypatch):
    draft_at_will(monkeypatch)
    model = tiny.fp8(tmp_path / "model", "static", kv_scales=(0.02, 0.03))
    config = drafter("draft_model", model, tmp_path / "drafter")
    stats, _ = both(model, config, random_requests(10, 4, 12), **SMALL, kv_cache_dtype="fp8")
    assert stats.accepted_by_position[0]


@pytest.mark.parametrize(("family", "method"), [("llama", "eagle3"), ("qwen3_5_text", "mtp")])
def test_two_ranks_change_no_token(tmp_path, monkeypatch, family, method):
    draft_at_will(monkeypatch)
    model, requests = tiny.plain(tmp_path / "model", family), random_requests(11, 7, 12)
    config = drafter(method, model, tmp_path / "drafter")
    with model.llm(**CPU, **SMALL) as llm:
        expected = llm.generate(*requests, use_tqdm=False)
    with model.llm(**CPU, **SMALL, tensor_parallel_size=2, speculative_config=config) as llm:
        assert_same_answers(llm.generate(*requests, use_tqdm=False), expected)
        assert stats_of(llm).num_drafts


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    "only_7", [dict(allowed_token_ids=[7]), dict(logit_bias={7: 50}, presence_penalty=1)]
)
def test_the_triton_kernels_verify_drafts_in_graphs(tmp_path, monkeypatch, only_7):
    draft_at_will(monkeypatch, stops=0)
    model = tiny.plain(tmp_path, num_hidden_layers=1)
    config = dict(method="ngram", prompt_lookup_min=1, num_speculative_tokens=2)
    with model.llm(
        **CPU, max_num_seqs=1, max_num_batched_tokens=3, speculative_config=config
    ) as llm:
        keys = replays(with_graphs(llm, monkeypatch))
        (output,) = tiny.generate(llm, [[7, 7]], 4, **only_7)
        assert stats_of(llm).accepted_by_position == (1, 1)
    assert output.outputs[0].token_ids == [7] * 4
    assert [key.drafts for key in keys] == [0, 2]
    assert model.errors([output]).max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", "draft_model"),
        ("llama", "eagle3"),
        ("qwen3_5_text", "ngram"),
        ("glm4_moe_lite", "mtp"),
    ],
)
def test_drafts_change_no_token_on_a_gpu(tmp_path, monkeypatch, family, method):
    draft_at_will(monkeypatch)
    model, requests = tiny.plain(tmp_path / "model", family), random_requests(0, 14)
    config = drafter(method, model, tmp_path / "drafter")
    with model.llm(**CPU, **SMALL) as llm:
        expected = llm.generate(*requests, use_tqdm=False)
    settings = SMALL | dict(dtype="float32", device="cuda", kv_cache_memory_bytes=1 << 22)
    given = None if method == "mtp" else config  # a checkpoint's own head is the default
    with model.llm(**settings, speculative_config=given) as llm:
        keys = replays(with_graphs(llm, monkeypatch))
        assert_same_answers(llm.generate(*requests, use_tqdm=False), expected)
        assert stats_of(llm).accepted_by_position[1] or method in HEADS
    assert {key.prompts for key in keys if key.drafts} == {False, True}
