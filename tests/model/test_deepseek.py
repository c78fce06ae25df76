"""Models with latent attention or sigmoid routing give transformers' logprobs."""

import json

import pytest
import torch

from tests import tiny
from tests.drafters.drafting import draft_at_will, drafter, random_requests
from tests.drafters.test_same_answers import SMALL, both
from tests.parallel.threads import llm_on_threads
from tests.runner.test_recurrent import converse
from tests.runner.test_runner import interpreted, replays, runner_of, with_graphs  # noqa: F401
from tokenjet.core.errors import CheckpointError, SettingError
from tokenjet.engine.ranks.layout import check_size
from tokenjet.runner import warm_up
from tokenjet.source import open_model

CPU = dict(device="cpu", dtype="float32")
TOLERANCE = 1e-3
WIDE_EXPERTS = dict(
    moe_intermediate_size=128, n_routed_experts=4, n_group=2, topk_group=2, num_hidden_layers=2
)
# Several blocks of 128 × 128 each, and as in the published files, half a block for the key.
BLOCKS = WIDE_EXPERTS | dict(
    q_lora_rank=256, kv_lora_rank=256, qk_nope_head_dim=32, qk_rope_head_dim=64, v_head_dim=64,
)  # fmt: skip
PUBLISHED_HEADS = dict(
    hidden_size=256, num_attention_heads=20, num_key_value_heads=20, q_lora_rank=768,
    kv_lora_rank=512, qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256,
    moe_intermediate_size=128, max_position_embeddings=1024,
)  # fmt: skip


@pytest.fixture(scope="module", params=tiny.DEEPSEEKS)
def model(request, tmp_path_factory):
    return tiny.plain(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny.plain(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")


def errors(model, **settings):
    with model.llm(**CPU | settings) as llm:
        return model.errors(
            tiny.generate(llm, tiny.prompts(1, 15, 16, 17, 40), 4, prompt_logprobs=5)
        )


def with_fixed_routes(model):
    """Biases that outweigh any score, so that no rounding gives a token another expert."""
    for folder in {model.folder, model.dequantized}:
        tensors = tiny.read_tensors(folder)
        for name in [name for name in tensors if name.endswith("correction_bias")]:
            steps = torch.arange(len(tensors[name])) * 4.0
            tensors[name] = steps.flip(0) if ".1." in name else steps
        tiny.write_tensors(folder, tensors)
    return model


def assert_as_close_as_transformers(model, outputs, dtype):
    exact = tiny.expected(model.oracle, outputs)
    theirs = tiny.expected(model.load_oracle(getattr(torch, dtype)), outputs) - exact
    assert (tiny.reported(outputs) - exact).abs().max() < 2 * theirs.abs().max()


@pytest.mark.parametrize(
    "settings",
    [{}, dict(max_num_seqs=1), dict(max_num_batched_tokens=7, block_size=3)],
    ids=["together", "alone", "chunked"],
)
def test_prompts_and_answers_match(model, settings):
    assert errors(model, **settings).max() < TOLERANCE


@pytest.mark.parametrize(
    "changes",
    [
        dict(q_lora_rank=None, rope_interleave=False, n_shared_experts=2),
        dict(attention_bias=True, norm_topk_prob=False, first_k_dense_replace=0),
    ],
)
def test_other_forms_of_deepseek_match(tmp_path, changes):
    model = tiny.plain(tmp_path, "deepseek_v3", **changes)
    with llm_on_threads(model, 2) as llm:
        assert model.errors(converse(llm, 20, 3)).max() < TOLERANCE


def test_answers_match_after_warming_up_prefix_hits_and_preemption(model, preempt_at):
    with model.llm(**CPU, max_num_seqs=5, max_num_batched_tokens=70) as llm:
        with torch.inference_mode():
            warm_up.run_every_size(runner_of(llm))
        preempted = preempt_at(3, 6)
        outputs = converse(llm, 32, 12)
    assert len(preempted) == 2 and outputs[-1].num_cached_tokens == 48
    assert model.errors(outputs).max() < TOLERANCE


def test_two_ranks_match(model):
    with llm_on_threads(model, 2) as llm:
        assert model.errors(converse(llm, 20, 3)).max() < TOLERANCE


def test_ranks_that_do_not_divide_the_heads_are_refused(deepseek):
    with pytest.raises(SettingError, match=r"4 attention heads. Use one of \[1, 2, 4\]"):
        check_size("it", open_model(deepseek.folder).spec, 3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", tiny.DEEPSEEKS)
def test_16_bits_err_at_most_twice_as_much_as_transformers(tmp_path, family, dtype):
    model = with_fixed_routes(tiny.plain(tmp_path, family))
    with model.llm(device="cpu", dtype=dtype) as llm:
        outputs = tiny.generate(llm, tiny.prompts(40, 70), 4, prompt_logprobs=5)
    assert_as_close_as_transformers(model, outputs, dtype)


@pytest.mark.parametrize(("dtype", "item_bytes"), [("auto", 4), ("fp8", 1)])
def test_a_token_caches_one_latent_and_one_key_a_layer(deepseek, dtype, item_bytes):
    with deepseek.llm(**CPU, kv_cache_dtype=dtype) as llm:
        assert runner_of(llm).layout.block_bytes == 16 * 3 * (32 + 8) * item_bytes


def test_an_fp8_cache_is_as_good_for_latents_with_a_tiny_gain(tmp_path):
    found = []
    for gain in (1, 2**-12):
        model = with_fixed_routes(tiny.plain(tmp_path / str(gain), "glm4_moe_lite"))
        gains = {"kv_a_layernorm": gain, "kv_b_proj": 1 / gain}
        tensors = tiny.read_tensors(model.folder).items()
        tiny.write_tensors(
            model.folder, {k: t * gains.get(k.split(".")[-2], 1) for k, t in tensors}
        )
        found.append(errors(model, kv_cache_dtype="fp8"))
    ordinary = with_fixed_routes(tiny.plain(tmp_path / "ordinary", "glm4_moe"))
    assert 0 < found[0].max() < 2 * errors(ordinary, kv_cache_dtype="fp8").max()
    assert found[0].median() < 0.1
    torch.testing.assert_close(*found, rtol=0, atol=TOLERANCE)


def test_fp8_blocks_load_as_the_values_that_they_stand_for(tmp_path):
    model = tiny.weight_only_fp8(tmp_path, "deepseek_v3", **BLOCKS)
    assert errors(model).max() < TOLERANCE
    with llm_on_threads(model, 2) as llm:
        assert model.errors(converse(llm, 20, 3)).max() < TOLERANCE


@pytest.mark.parametrize("layout", ["block", "static", "online"])
def test_fp8_errs_about_as_much_as_with_ordinary_attention(tmp_path, layout):
    found = []
    for family, sizes in (("glm4_moe", WIDE_EXPERTS), ("glm4_moe_lite", BLOCKS)):
        if layout == "online":
            model = tiny.plain(tmp_path / family, family, **tiny.FP8_SIZES | sizes)
        else:
            model = tiny.fp8(tmp_path / family, layout, family, **sizes)
        quantization = "fp8" if layout == "online" else None
        found.append(errors(with_fixed_routes(model), quantization=quantization).max())
    assert 0 < found[1] < 2 * found[0]


def test_the_published_spellings_load_without_the_mtp_layer(tmp_path):
    model, tensors = tiny.twins(tmp_path, "deepseek_v3")
    head = "eh_proj", "shared_head.norm", "self_attn.q_a_proj"
    tensors |= {f"model.layers.3.{name}.weight": torch.ones(4) for name in head}
    tiny.write_tensors(tmp_path, tensors)
    yarn = dict(type="yarn", factor=32, original_max_position_embeddings=16, beta_fast=32)
    tiny.edit_config(
        tmp_path,
        *("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim"),
        rope_scaling=yarn | dict(beta_slow=1, mscale=1.0, mscale_all_dim=1.0),
        **dict(rope_theta=10000, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1),
        num_nextn_predict_layers=1,
    )
    assert errors(model).max() < TOLERANCE
    tiny.edit_config(tmp_path, num_hidden_layers=2)
    with pytest.raises(CheckpointError, match=r"holds model\.layers\.3\."):
        model.llm(**CPU)


@pytest.mark.parametrize(
    "changes",
    [
        dict(scoring_func="softmax"),
        dict(topk_method="greedy"),
        dict(moe_layer_freq=2),
        dict(n_group=5),
        dict(topk_group=5),
        dict(num_experts_per_tok=7),
        dict(kv_lora_rank=1024),
        dict(mlp_layer_types=["dense"]),
    ],
)
def test_other_variants_are_refused_by_name(deepseek, tmp_path, changes):
    config = json.loads((deepseek.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match=f": {next(iter(changes))}"):
        open_model(tmp_path)


@pytest.mark.parametrize("method", ["ngram", "eagle3"])
def test_drafts_change_no_answer(deepseek, tmp_path, monkeypatch, method):
    draft_at_will(monkeypatch)
    config = drafter(method, deepseek, tmp_path / "head") | dict(num_speculative_tokens=3)
    stats, _ = both(deepseek, config, random_requests(0, 6), **SMALL)
    assert stats.num_draft_tokens > 0


def test_a_draft_model_with_latents_is_refused(deepseek):
    drafts = dict(model=str(deepseek.folder), num_speculative_tokens=3)
    with pytest.raises(SettingError, match="cannot draft"):
        deepseek.llm(**CPU, speculative_config=drafts)


@pytest.mark.usefixtures("interpreted")
def test_the_triton_kernels_run_a_whole_model_in_graphs(tmp_path, monkeypatch):
    small = dict(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
    model = tiny.plain(tmp_path, "deepseek_v3", **small, n_routed_experts=8, num_experts_per_tok=1)
    with model.llm(**CPU, max_num_seqs=2, max_num_batched_tokens=18) as llm:
        keys = replays(with_graphs(llm, monkeypatch))
        outputs = tiny.generate(llm, tiny.prompts(2, 17), 2)
    assert {key.prompts for key in keys} == {False, True}
    assert model.errors(outputs).max() < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["glm4_moe_lite", "glm4_moe"])
def test_published_head_sizes_err_at_most_twice_as_much_as_transformers(tmp_path, family):
    plain = dict(hidden_size=256, num_attention_heads=24, head_dim=128, moe_intermediate_size=128)
    sizes = PUBLISHED_HEADS if "lite" in family else plain | dict(max_position_embeddings=1024)
    model = with_fixed_routes(tiny.plain(tmp_path, family, **sizes))
    settings = dict(max_num_seqs=4, max_num_batched_tokens=256, kv_cache_memory_bytes=1 << 28)
    with model.llm(dtype="bfloat16", device="cuda", **settings) as llm:
        outputs = converse(llm, 464, 64)
    assert_as_close_as_transformers(model, outputs, "bfloat16")


@pytest.mark.gpu
def test_fp8_blocks_and_cache_err_at_most_twice_as_much_as_on_the_cpu(tmp_path):
    model = with_fixed_routes(tiny.fp8(tmp_path, "block", "glm4_moe_lite", **PUBLISHED_HEADS))
    settings = dict(kv_cache_dtype="fp8", max_num_seqs=4, max_num_batched_tokens=32)
    on_gpu = errors(
        model, device="cuda", dtype="bfloat16", kv_cache_memory_bytes=1 << 26, **settings
    )
    assert on_gpu.max() < 2 * errors(model, **settings).max()
