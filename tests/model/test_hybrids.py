"""Models with Gated DeltaNet give transformers' logprobs, however their states come about."""

import json
import logging
import re

import pytest
import torch

from tests import tiny
from tests.drafters.drafting import draft_at_will
from tokenjet.core.errors import CheckpointError, SettingError
from tokenjet.source import open_model

CPU = dict(device="cpu", dtype="float32")
TOLERANCE = 1e-3


@pytest.fixture(scope="module", params=tiny.HYBRIDS)
def model(request, tmp_path_factory):
    return tiny.plain(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.plain(tmp_path_factory.mktemp("dense"), "qwen3_5_text")


def hits(outputs):
    return [output.num_cached_tokens for output in outputs]


@pytest.mark.parametrize(
    "settings",
    [{}, dict(max_num_seqs=1), dict(max_num_batched_tokens=7, block_size=3)],
    ids=["together", "alone", "chunked"],
)
def test_prompts_and_answers_match(model, settings):
    with model.llm(**CPU, **settings) as llm:
        outputs = tiny.generate(llm, tiny.prompts(1, 2, 3, 4, 63, 64, 65), 4, prompt_logprobs=5)
    assert model.errors(outputs).max() < TOLERANCE


@pytest.mark.parametrize("budget", [512, 81, 1])
def test_a_next_turn_that_rewrites_the_prompts_end_resumes_near_it(dense, budget):
    prompt, more = tiny.prompts(99, 20)
    with dense.llm(**CPU, max_num_batched_tokens=budget) as llm:
        outputs = [tiny.generate(llm, [p], 3)[0] for p in (prompt, prompt[:-4] + more, prompt)]
    assert hits(outputs) == [0, 80, 80]
    assert dense.errors(outputs).max() < TOLERANCE


@pytest.mark.parametrize("drafts", [None, dict(method="ngram", prompt_lookup_min=1)])
def test_a_next_turn_resumes_within_the_last_answer(dense, drafts, monkeypatch):
    draft_at_will(monkeypatch, stops=0)
    prompt, more = tiny.prompts(240, 5)
    with dense.llm(**CPU, speculative_config=drafts) as llm:
        outputs = tiny.generate(llm, [prompt], 24)
        outputs += tiny.generate(llm, [prompt + outputs[0].outputs[0].token_ids + more], 3)
    assert hits(outputs) == [0, 256]
    assert dense.errors(outputs).max() < TOLERANCE


def test_requests_that_arrive_together_compute_their_prefix_once(model):
    shared, *tails = tiny.prompts(70, 90, 5, 30)
    with model.llm(**CPU) as llm:
        outputs = tiny.generate(llm, [shared + tail for tail in tails], 3)
    assert hits(outputs) == [0, 64, 64]
    assert model.errors(outputs).max() < TOLERANCE


def test_a_prefix_that_comes_a_second_time_is_kept(dense):
    shared, *tails = tiny.prompts(70, 40, 30, 20)
    with dense.llm(**CPU) as llm:
        outputs = [tiny.generate(llm, [shared + tail], 3)[0] for tail in tails]
    assert hits(outputs) == [0, 0, 64]
    assert dense.errors(outputs).max() < TOLERANCE


def test_the_samples_of_one_prompt_are_those_without_the_cache(dense):
    drawn = []
    for caching in (True, False):
        with dense.llm(**CPU, enable_prefix_caching=caching) as llm:
            [output] = tiny.generate(llm, tiny.prompts(90), 5, n=3, temperature=1, seed=1)
        drawn.append([sample.token_ids for sample in output.outputs])
    assert drawn[0] == drawn[1]


def test_an_embedding_is_the_last_hidden_state(dense):
    [prompt] = tiny.prompts(90)
    with dense.llm(**CPU, runner="pooling", max_num_batched_tokens=64) as llm:
        outputs = llm.embed([{"prompt_token_ids": prompt}] * 2, use_tqdm=False)
    with torch.no_grad():
        last = dense.oracle.model(torch.tensor([prompt])).last_hidden_state[0, -1]
    found = torch.tensor([output.outputs.embedding for output in outputs])
    assert (found - last / last.norm()).abs().max() < 1e-4


@pytest.mark.parametrize("caching", [False, True])
def test_answers_match_after_preemption(model, caching, preempt_at):
    preempted = preempt_at(2, 9)
    with model.llm(**CPU, max_num_batched_tokens=80, enable_prefix_caching=caching) as llm:
        outputs = tiny.generate(llm, tiny.prompts(9, 90), 12)
    assert len(preempted) == 2
    assert model.errors(outputs).max() < TOLERANCE


def test_states_and_keys_share_a_small_pool(dense, step_stats, caplog):
    # A block is 8 KiB. Several requests start in 36 of them, and cannot all end.
    settings = dict(max_model_len=256, kv_cache_memory_bytes=36 << 13)
    with caplog.at_level(logging.INFO, "tokenjet"), dense.llm(**CPU, **settings) as llm:
        outputs = tiny.generate(llm, tiny.prompts(75, 9, 20, 75), 150)
    assert "fit at once: 1, of 256 tokens" in caplog.text
    assert step_stats[-1].preemptions > 0 and step_stats[-1].kv_cache_usage == 0
    assert dense.errors(outputs).max() < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_err_at_most_twice_as_much_as_transformers(model, dtype):
    with model.llm(device="cpu", dtype=dtype) as llm:
        outputs = tiny.generate(llm, tiny.prompts(40, 70), 4, prompt_logprobs=5)
    exact = tiny.expected(model.oracle, outputs)
    theirs = tiny.expected(model.load_oracle(getattr(torch, dtype)), outputs) - exact
    assert (tiny.reported(outputs) - exact).abs().mean() < 2 * theirs.abs().mean()


@pytest.mark.parametrize(("kind", "name"), [("qwen3_5", "Qwen3_5"), ("qwen3_5_moe", "Qwen3_5Moe")])
def test_the_published_layout_loads_without_its_tower_and_draft_head(tmp_path, kind, name):
    model, tensors = tiny.twins(tmp_path, f"{kind}_text")
    stored = {
        re.sub(r"^model.(language_model.)?", "model.language_model.", k): v
        for k, v in tensors.items()
    }
    spares = "model.visual.patch_embed.proj.weight", "mtp.layers.0.self_attn.q_proj.weight"
    tiny.write_tensors(tmp_path, stored | {spare: torch.ones(4) for spare in spares})
    text = json.loads((tmp_path / "config.json").read_text())
    text["rope_parameters"] |= dict(mrope_interleaved=True, mrope_section=[2, 1, 1])
    text |= dict(attn_output_gate=True, mtp_num_hidden_layers=1, architectures=None)
    outer = dict(model_type=kind, architectures=[f"{name}ForConditionalGeneration"])
    (tmp_path / "config.json").write_text(json.dumps(outer | dict(text_config=text)))
    with model.llm(**CPU) as llm:
        assert model.errors(tiny.generate(llm, tiny.prompts(9), 3)).max() < TOLERANCE


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(attn_output_gate=False), "attn_output_gate"),
        (dict(linear_value_head_dim=32), "linear_value_head_dim=32"),
        (dict(linear_num_key_heads=3), "linear_num_key_heads"),
        (dict(layer_types=["linear_attention"] * 3), "without a full_attention"),
        (dict(layer_types=["sliding_attention"] * 3), "sliding_attention"),
    ],
)
def test_other_variants_are_refused_by_name(dense, tmp_path, changes, named):
    config = json.loads((dense.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match=named):
        open_model(tmp_path)


def test_pages_too_small_for_a_state_are_refused(tmp_path):
    model = tiny.plain(tmp_path, "qwen3_5_text", head_dim=8, num_key_value_heads=1)
    with pytest.raises(SettingError, match="block_size=1"):
        model.llm(device="cpu", dtype="bfloat16", block_size=1)
