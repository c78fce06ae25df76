"""A recurrent state on the GPU's path, over ranks, and in FP8."""

import pytest
import torch

from tests import tiny
from tests.parallel.threads import llm_on_threads
from tests.runner.test_runner import interpreted, replays, runner_of, with_graphs  # noqa: F401
from tokenjet.core.errors import SettingError
from tokenjet.engine.ranks.layout import check_size
from tokenjet.runner import warm_up
from tokenjet.source import open_model

CPU = dict(device="cpu", dtype="float32")
PUBLISHED_HEADS = dict(
    hidden_size=256, head_dim=256, num_attention_heads=8, num_key_value_heads=2,
    linear_key_head_dim=128, linear_value_head_dim=128, linear_num_value_heads=8,
    moe_intermediate_size=128, shared_expert_intermediate_size=128, max_position_embeddings=1024,
)  # fmt: skip


def converse(llm, length, max_tokens, **params):
    """Prompts of which two share `length` tokens, and then the first one's next turn."""
    shared, *rest = tiny.prompts(length, 9, 3, 1)
    prompts = [shared + rest[0], shared + rest[1], rest[2]]
    outputs = tiny.generate(llm, prompts, max_tokens, **params)
    followed = prompts[0] + outputs[0].outputs[0].token_ids + rest[1]
    return outputs + tiny.generate(llm, [followed], 2)


@pytest.mark.usefixtures("interpreted")
def test_the_triton_kernels_run_a_whole_model_in_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenjet.scheduler.snapshots.FEWEST_SAVED_TOKENS", 16)
    small = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    heads = dict(linear_num_key_heads=1, linear_num_value_heads=1, num_key_value_heads=1)
    model = tiny.plain(tmp_path, "qwen3_5_text", **small, **heads)
    shared, *tails = tiny.prompts(16, 8, 8)
    with model.llm(**CPU, max_num_seqs=2, max_num_batched_tokens=32) as llm:
        keys = replays(with_graphs(llm, monkeypatch))
        outputs = tiny.generate(llm, [shared + tail for tail in tails], 2)
    assert {key.prompts for key in keys} == {False, True}
    assert [output.num_cached_tokens for output in outputs] == [0, 16]
    assert model.errors(outputs).max() < 1e-3


def test_warming_up_leaves_the_engine_right(tmp_path):
    model = tiny.plain(tmp_path, "qwen3_next")
    with model.llm(**CPU, max_num_seqs=5, max_num_batched_tokens=70) as llm, torch.inference_mode():
        warm_up.run_step(runner_of(llm), 70, costliest=True)
        warm_up.run_every_size(runner_of(llm))
        outputs = converse(llm, 80, 3)
    assert model.errors(outputs).max() < 1e-3


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_two_ranks_match_transformers(tmp_path, family):
    model = tiny.plain(tmp_path, family, linear_num_key_heads=4, linear_num_value_heads=8)
    with llm_on_threads(model, 2) as llm:
        outputs = converse(llm, 80, 3)
    assert [output.num_cached_tokens for output in outputs] == [0, 80, 0, 80]
    assert model.errors(outputs).max() < 1e-3


def test_more_ranks_than_key_heads_are_refused(tmp_path):
    spec = open_model(tiny.plain(tmp_path, "qwen3_5_text").folder).spec
    with pytest.raises(SettingError, match=r"2 key heads .* Use one of \[1, 2\]"):
        check_size("it", spec, 4)


def test_ranks_that_would_split_a_block_of_its_output_are_refused(tmp_path):
    model = tiny.fp8(tmp_path, "block", "qwen3_5_text", linear_num_value_heads=24)
    with pytest.raises(SettingError, match=r"linear_attn.out_proj .* Use one of \[1\]"):
        llm_on_threads(model, 2)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next"])
def test_fp8_blocks_load_as_the_values_that_they_stand_for(tmp_path, family):
    sizes = dict(linear_key_head_dim=64, linear_value_head_dim=64, moe_intermediate_size=128)
    model = tiny.weight_only_fp8(tmp_path, family, num_experts=4, **sizes)
    with model.llm(**CPU) as llm:
        assert model.errors(tiny.generate(llm, tiny.prompts(9), 3)).max() < 1e-3


@pytest.mark.parametrize("layout", ["static", "block", "online", "cache"])
def test_fp8_errs_about_as_much_as_in_a_model_with_attention_alone(tmp_path, layout):
    errors = []
    for family in ("qwen3", "qwen3_5_text"):
        folder, sizes = tmp_path / family, tiny.FP8_SIZES | dict(num_hidden_layers=3)
        settings = {"online": {"quantization": "fp8"}, "cache": {"kv_cache_dtype": "fp8"}}
        if layout in settings:
            model = tiny.plain(folder, family, **sizes)
        else:
            model = tiny.fp8(folder, layout, family, **sizes)
        with model.llm(**CPU, **settings.get(layout, {})) as llm:
            outputs = tiny.generate(llm, tiny.prompts(40), 3, prompt_logprobs=5)
        errors.append(model.errors(outputs).mean())
    assert 0 < errors[1] < 2 * errors[0]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_published_head_sizes_err_at_most_twice_as_much_as_transformers(tmp_path, family):
    model = tiny.plain(tmp_path, family, **PUBLISHED_HEADS)
    settings = dict(max_num_seqs=4, max_num_batched_tokens=256, kv_cache_memory_bytes=1 << 28)
    with model.llm(dtype="bfloat16", device="cuda", **settings) as llm:
        outputs = converse(llm, 464, 64)
    assert [output.num_cached_tokens for output in outputs] == [0, 464, 0, 512]
    exact = tiny.expected(model.oracle, outputs)
    theirs = tiny.expected(model.load_oracle(torch.bfloat16), outputs) - exact
    assert (tiny.reported(outputs) - exact).abs().mean() < 2 * theirs.abs().mean()
