"""Gemma, Phi, Ministral and SmolLM3 give transformers' logprobs, from their published layouts."""

import json

import pytest
import torch
import transformers

from tests import tiny
from tests.checkpoint.fp8_oracle import assert_within_fp8_error, with_fp8_cache
from tests.parallel.threads import llm_on_threads
from tests.runner.test_runner import interpreted, runner_of, with_graphs  # noqa: F401
from tokenjet.core.errors import CheckpointError
from tokenjet.runner import warm_up
from tokenjet.source import open_model

CPU = dict(device="cpu", dtype="float32")
S, F = "sliding_attention", "full_attention"
ORIGINAL = dict(original_max_position_embeddings=16)
FACTORS = dict(short_factor=[1, 1.1, 1.2, 1.5, 2, 3], long_factor=[1, 2, 3, 5, 8, 13])
LONGROPE = dict(type="longrope", **FACTORS)
MODELS = {
    "gemma3": ("gemma3_text", {}),
    "gemma4": ("gemma4_text", {}),  # its full layers' pages are half as wide
    "gemma4 experts": ("gemma4_text", dict(
        enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=32)),
    "gemma4 small": ("gemma4_text", dict(  # its window layers' pages are
        num_hidden_layers=5, layer_types=[S, F, S, S, F], num_kv_shared_layers=2,
        use_double_wide_mlp=True, hidden_size_per_layer_input=16, attention_k_eq_v=False)),
    "phi3": ("phi3", {}),
    "ministral3": ("ministral3", {}),
    "smollm3": ("smollm3", {}),
}  # fmt: skip
UNIFIED = "gemma4_unified_text"  # it has nothing that "gemma4" lacks


def made(folder, name, **changes):
    family, config = MODELS.get(name, (name, {}))
    return tiny.plain(folder, family, **config | changes)


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return made(tmp_path_factory.mktemp("model"), request.param)


def answers(llm, *lengths, max_tokens=3):
    with llm:
        return tiny.generate(llm, tiny.prompts(*lengths or (9, 40)), max_tokens, prompt_logprobs=2)


@pytest.mark.parametrize(
    "settings",
    [{}, dict(max_num_seqs=1), dict(max_num_batched_tokens=7, block_size=3)],
    ids=["together", "alone", "chunked"],
)
def test_prompts_and_answers_match(model, settings):
    assert model.errors(answers(model.llm(**CPU, **settings), 1, 7, 8, 9, 40)).max() < 1e-3


def test_answers_match_after_cache_hits_and_preemption(model, preempt_at):
    preempted, (shared, *tails) = preempt_at(5, 9), tiny.prompts(29, 1, 14)
    prompts = [shared + tail for tail in tails]
    with model.llm(**CPU, block_size=4, max_num_batched_tokens=32) as llm:
        first, again = tiny.generate(llm, prompts, 12), tiny.generate(llm, prompts, 2)
    assert len(preempted) == 2
    assert again[0].num_cached_tokens in (24, 28)  # narrow pages come in pairs
    assert again[1].num_cached_tokens == 40
    assert model.errors(first + again).max() < 1e-3


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_match(model, size):
    assert model.errors(answers(llm_on_threads(model, size), 20)).max() < 1e-3


def test_bfloat16_errs_at_most_twice_as_much_as_transformers(model):
    outputs = answers(model.llm(device="cpu", dtype="bfloat16"), 40, 70)
    exact = tiny.expected(model.oracle, outputs)
    theirs = tiny.expected(model.load_oracle(torch.bfloat16), outputs) - exact
    assert (tiny.reported(outputs) - exact).abs().mean() < 2 * theirs.abs().mean()


@pytest.mark.parametrize("name", ["gemma4", "gemma4 small"])
def test_pages_of_two_shapes_share_a_small_pool(tmp_path, name, step_stats, monkeypatch):
    monkeypatch.setattr("tokenjet.scheduler.scheduler.FEWEST_SAVED_READS", 8)
    model, (shared, *tails) = made(tmp_path, name), tiny.prompts(17, 1, 4, 9)
    settings = dict(block_size=2, max_num_batched_tokens=8, max_model_len=96)
    with model.llm(**CPU, **settings) as llm:
        layout = runner_of(llm).layout
    assert {group.span for group in layout.groups} == {1, 2}
    least = layout.blocks_for(96) * layout.block_bytes
    with model.llm(**CPU, **settings, kv_cache_memory_bytes=least) as llm:
        outputs = tiny.generate(llm, [shared + tail for tail in tails], 60)
    assert max(stats.kv_cache_usage for stats in step_stats) > 0.7
    assert model.errors(outputs).max() < 1e-3


def test_warming_up_leaves_padded_steps_right(model, monkeypatch):
    with model.llm(**CPU, max_num_seqs=4, max_num_batched_tokens=16) as llm:
        with torch.inference_mode():
            warm_up.run_every_size(runner_of(llm))
        with_graphs(llm, monkeypatch)
        outputs = tiny.generate(llm, tiny.prompts(3, 18, 1), 3)
    assert model.errors(outputs).max() < 1e-3


def test_the_triton_kernels_run_a_whole_gemma(tmp_path, interpreted):  # noqa: F811
    config = dict(num_hidden_layers=3, layer_types=[S, F, F], num_kv_shared_layers=1)
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1)
    model = made(tmp_path, "gemma4 small", **config, **sizes)
    with model.llm(**CPU, max_num_seqs=1, max_num_batched_tokens=9) as llm:
        outputs = tiny.generate(llm, tiny.prompts(9), 2)
    assert model.errors(outputs).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "layout"), [("gemma3", "block"), ("gemma4", "dynamic"), ("phi3", "block")]
)
def test_fp8_weights_are_within_fp8s_error(tmp_path, name, layout):
    family, config = MODELS[name]
    config = config | (dict(rope_parameters=None) if name == "phi3" else {})
    model = tiny.fp8(tmp_path, layout, family, **config)
    assert_within_fp8_error(model, span=128 if layout == "block" else 1 << 20)


def test_mistrals_names_for_fp8_scales_give_the_same_answers(tmp_path):
    model = tiny.fp8(tmp_path, "static", "ministral3")
    usual, stored = answers(model.llm(**CPU), 9), {}
    for name, tensor in tiny.read_tensors(tmp_path).items():
        name = name.replace("weight_scale", "weight_scale_inv")
        stored[name.replace("input_scale", "activation_scale")] = tensor
    tiny.write_tensors(tmp_path, stored)
    assert tiny.reported(answers(model.llm(**CPU), 9)).equal(tiny.reported(usual))


def test_the_fp8_cache_is_within_fp8s_error(model):
    outputs = answers(model.llm(**CPU, kv_cache_dtype="fp8"), 40, 70)
    exact = tiny.expected(model.oracle, outputs)
    inherent = tiny.expected(with_fp8_cache(model, 1.0, 1.0), outputs) - exact
    assert (tiny.reported(outputs) - exact).abs().mean() < 1.25 * inherent.abs().mean()


@pytest.mark.parametrize(
    ("name", "wrapper", "prefixes", "removed", "added"),
    [
        ("gemma3", "Gemma3", ("language_model.model.", ""), ["rope_parameters", "layer_types"],
         dict(rope_scaling=dict(rope_type="linear", factor=8.0), rope_theta=500.0,
              rope_local_base_freq=100.0, sliding_window_pattern=3)),
        ("gemma4", "Gemma4", ("model.language_model.", "model."), ["per_layer_config"],
         dict(global_head_dim=32, num_global_key_value_heads=1,
              use_bidirectional_attention="vision")),
        (UNIFIED, "Gemma4Unified", ("model.language_model.", "model."), [], {}),
        ("ministral3", "Mistral3", ("language_model.model.", ""), [], {}),
    ],
)  # fmt: skip
def test_a_multimodal_file_gives_its_text_model(tmp_path, name, wrapper, prefixes, removed, added):
    model, (text, beside) = made(tmp_path, name), prefixes
    oracle, stored = model.oracle, {f"{beside}vision_tower.patch.weight": torch.ones(2, 2)}
    for key, tensor in tiny.read_tensors(tmp_path).items():
        stored[key.replace("model.", text, 1).replace("lm_head", "language_model.lm_head")] = tensor
    tiny.write_tensors(tmp_path, stored)
    tiny.edit_config(tmp_path, "architectures", *removed, **added)
    outer = dict(
        architectures=[f"{wrapper}ForConditionalGeneration"],
        model_type=wrapper.lower().replace("unified", "_unified"),
        eos_token_id=[1, 106],
        text_config=json.loads((tmp_path / "config.json").read_text()),
    )
    (tmp_path / "config.json").write_text(json.dumps(outer))
    assert open_model(tmp_path).eos_token_ids == (1, 106)
    assert tiny.errors(oracle, answers(model.llm(**CPU))).max() < 1e-3


@pytest.mark.parametrize("name", ["gemma3", "gemma4 small", "qwen3_5_text"])
def test_a_text_model_that_was_saved_without_its_head_loads(tmp_path, name):
    whole = made(tmp_path / "whole", name, tie_word_embeddings=True)
    whole.oracle.model.save_pretrained(tmp_path / "bare")
    bare = tiny.Tiny(tmp_path / "bare", whole.folder)
    assert whole.errors(answers(bare.llm(**CPU), 9)).max() < 1e-3


def test_a_multimodal_type_without_a_text_config_takes_its_own_keys(tmp_path):
    made(tmp_path, "gemma3")
    usual = open_model(tmp_path).spec
    tiny.edit_config(tmp_path, model_type="gemma3")
    assert open_model(tmp_path).spec == usual


@pytest.mark.parametrize("experts", ["experts", "moe.experts"])
def test_gemmas_experts_load_one_by_one_as_quantizers_store_them(tmp_path, experts):
    model = made(tmp_path, "gemma4 experts")
    oracle, stored = model.oracle, tiny.read_tensors(tmp_path)
    for layer in (f"model.layers.{i}" for i in range(3)):
        gates, ups = stored.pop(f"{layer}.experts.gate_up_proj").chunk(2, dim=1)
        downs = stored.pop(f"{layer}.experts.down_proj")
        for part, stack in dict(gate_proj=gates, up_proj=ups, down_proj=downs).items():
            stored |= {
                f"{layer}.{experts}.{i}.{part}.weight": w.clone() for i, w in enumerate(stack)
            }
    tiny.write_tensors(tmp_path, stored)
    assert tiny.errors(oracle, answers(model.llm(**CPU), 9)).max() < 1e-3


def test_a_gemma_3_that_states_float16_runs_in_bfloat16(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text", "dtype": "float16"}')
    assert open_model(tmp_path).spec.dtype == "bfloat16"


def test_the_unused_keys_of_layers_that_share_a_cache_are_skipped(tmp_path):
    model = made(tmp_path, "gemma4 small")
    oracle, stored = model.oracle, tiny.read_tensors(tmp_path)
    for part in ("k_proj", "v_proj", "k_norm"):
        stored[f"model.layers.4.self_attn.{part}.weight"] = torch.ones(2)
    tiny.write_tensors(tmp_path, stored)
    assert tiny.errors(oracle, answers(model.llm(**CPU), 9)).max() < 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(max_num_batched_tokens=7),
        dict(
            speculative_config=dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
        ),
    ],
    ids=["together", "chunked", "drafted"],
)
def test_longrope_takes_the_factors_of_each_sequences_length(tmp_path, settings):
    rope = dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75, **FACTORS)
    model, (text,) = made(tmp_path, "phi3", rope_parameters=rope, **ORIGINAL), tiny.prompts(40)
    prompts = [text[:length] for length in (40, 5, 12, 16, 17)]  # each could hit the others' blocks
    with model.llm(**CPU, block_size=4, **settings) as llm:
        outputs = tiny.generate(llm, prompts) + tiny.generate(llm, prompts[::-1])
    assert [output.num_cached_tokens for output in outputs[5:8]] == [16, 12, 8]
    for output in outputs:
        tokens, answer = list(output.prompt_token_ids), output.outputs[0]
        assert len(answer.token_ids) == 8
        for token, reported in zip(answer.token_ids, answer.logprobs, strict=True):
            exact = model.oracle(torch.tensor([tokens])).logits[0, -1].log_softmax(0)
            assert abs(reported[token].logprob - exact[token]) < 1e-3
            tokens.append(token)
    assert model.errors(answers(model.llm(**CPU, max_model_len=16), 12)).max() < 1e-3


@pytest.mark.parametrize("family", sorted({UNIFIED, *(family for family, _ in MODELS.values())}))
def test_every_default_is_that_of_transformers(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    bare = open_model(tmp_path)
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert open_model(tmp_path) == bare


@pytest.mark.parametrize(
    ("config", "told"),
    [
        (dict(model_type="gemma3n"), "gemma3n"),
        (dict(model_type="kimi_k2", architectures=["DeepseekV3ForCausalLM"]), "k2.*deepseek_v3"),
        (dict(model_type="smollm3", head_dim=12, rope_scaling=LONGROPE), "only some layers"),
        (dict(model_type="gemma3_text", attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (dict(model_type="gemma3_text", use_bidirectional_attention=True), "bidirectional"),
        (dict(model_type="gemma4_text", use_bidirectional_attention="all"), "bidirectional"),
        (dict(model_type="gemma4_text", hidden_activation="relu"), "relu"),
        (dict(model_type="gemma4_text", num_kv_shared_layers=30), "num_kv_shared_layers"),
        (dict(model_type="gemma4_text", per_layer_config={"01": {"skip": []}}), "skip for one"),
        (dict(model_type="mistral3", text_config=dict(model_type="mistral4")), "mistral4"),
        (dict(model_type="phi3", rope_scaling=LONGROPE), "list of 48"),
        (dict(model_type="phi3", partial_rotary_factor=0.01), "whole pairs"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, config, told):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=told):
        open_model(tmp_path)


REAL_HEADS = {
    "gemma3": dict(head_dim=256, query_pre_attn_scalar=256),
    "gemma4 experts": dict(head_dim=256, global_head_dim=512),
    "gemma4 small": dict(head_dim=256, global_head_dim=512),
    "phi3": dict(hidden_size=768),  # heads of 96
    "ministral3": dict(head_dim=128),
    "smollm3": dict(hidden_size=1024),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_HEADS)
def test_real_head_sizes_on_a_gpu_err_at_most_twice_as_much_as_transformers(tmp_path, name):
    sizes = dict(hidden_size=256, intermediate_size=384) | REAL_HEADS[name]
    sizes |= dict(num_attention_heads=8, sliding_window=300, max_position_embeddings=1024)
    model, prompts = made(tmp_path, name, **sizes), tiny.prompts(7, 1, 299, 301, 700)
    small = dict(max_num_seqs=6, max_num_batched_tokens=256, kv_cache_memory_bytes=1 << 28)
    with model.llm(**small) as llm:
        outputs = tiny.generate(llm, prompts, 12, prompt_logprobs=2)
        outputs += tiny.generate(llm, prompts, 12)
    assert outputs[-1].num_cached_tokens > 600
    exact = tiny.expected(model.oracle, outputs)
    theirs = tiny.expected(model.load_oracle(torch.bfloat16).cuda(), outputs) - exact
    assert (tiny.reported(outputs) - exact).abs().mean() <= 2 * theirs.abs().mean()
