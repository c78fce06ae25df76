"""Checkpoints in 4 and 8 bits give the logprobs of the models that they stand for."""

from functools import partial

import pytest
import torch
import transformers

from tests import tiny
from tests.checkpoint.fp8_oracle import CPU, load_decoder
from tests.parallel.threads import llm_on_threads
from tests.runner.test_runner import interpreted  # noqa: F401
from tokenjet.core.errors import CheckpointError, SettingError
from tokenjet.parallel import collect_tensors
from tokenjet.quant.packed import Packed

oracle = pytest.importorskip("tests.checkpoint.packed_oracle")
packing = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
awq, compressed, gptq, modelopt = oracle.awq, oracle.compressed, oracle.gptq, oracle.modelopt

SIZES = tiny.FP8_SIZES | dict(num_hidden_layers=2)
DENSE = {
    "awq": partial(awq, family="qwen2"),
    "awq, fused": partial(awq, family="phi3", group=32),
    "gptq": partial(gptq, family="mistral"),
    "gptq, asymmetric": partial(gptq, sym=False, group=64),
    "gptq_v2, 8 bits, by channel": partial(gptq, bits=8, group=-1, sym=False, version=2),
    "gptq, desc_act": partial(gptq, desc_act=True, sym=False),
    "gptq, a short last group": partial(gptq, intermediate_size=320),
    "gptq, desc_act and a short group": partial(gptq, desc_act=True, intermediate_size=336),
    "gptq, bits by projection": partial(gptq, wide=("v_proj", "down_proj")),
    **{
        preset: partial(compressed, presets=preset)
        for preset in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "NVFP4")
    },
    "mixed": partial(compressed, presets={"mlp": "NVFP4A16", "o_proj": "FP8_DYNAMIC", "": "W4A16"}),
    "modelopt": modelopt,
    "modelopt, mixed": partial(modelopt, only=("model.layers.0.mlp",)),
}
OTHERS = {
    "awq experts": partial(awq, family="mixtral", group=32),
    "gptq experts, desc_act": partial(gptq, family="qwen3_moe", group=32, desc_act=True),
    "nvfp4 experts": partial(modelopt, family="qwen3_moe"),
    "w4a16 qwen3_next": partial(compressed, presets="W4A16", family="qwen3_next", group=16),
    "awq qwen3_5": partial(awq, family="qwen3_5_text", group=32),
    "nvfp4 gemma4": partial(compressed, presets="NVFP4A16", family="gemma4_text"),
    "gptq deepseek_v3": partial(gptq, family="deepseek_v3", group=16),
    "nvfp4 glm4_moe": partial(modelopt, family="glm4_moe"),
    "w4a16 gemma3": partial(compressed, presets="W4A16", family="gemma3_text", group=32),
}


def assert_right(model, *ranks):
    for count in ranks:
        with model.llm(**CPU) if count == 1 else llm_on_threads(model, count) as llm:
            outputs = tiny.generate(llm, tiny.prompts(5, 23), 2, prompt_logprobs=5)
        assert model.errors(outputs).max() < 1e-3, f"{count} ranks"


@pytest.mark.parametrize("name", DENSE)
def test_dense_layers_stay_packed_and_match(tmp_path, name):
    model = DENSE[name](tmp_path, **SIZES | getattr(DENSE[name], "keywords", {}))
    mlp = load_decoder(model).layers[0].mlp
    assert isinstance(mlp.gate_up.weight, Packed) and isinstance(mlp.down.weight, Packed)
    assert_right(model, 1, 2)


@pytest.mark.parametrize("name", OTHERS)
def test_experts_and_other_families_match(tmp_path, name):
    model = OTHERS[name](tmp_path)
    mlp = load_decoder(model).layers[0].mlp
    assert isinstance(mlp.gate_up.weight, Packed) and isinstance(mlp.down.weight, Packed)
    assert_right(model, 1, 2)


@pytest.mark.parametrize("name", ["awq", "gptq, desc_act", "W4A16_ASYM"])
def test_ranks_read_in_slabs_and_one_may_have_no_inputs(tmp_path, monkeypatch, name):
    monkeypatch.setattr("tokenjet.quant.packed._SLAB", 5000)
    monkeypatch.setattr("tokenjet.quant.packed._READ_BYTES", 1000)
    assert_right(DENSE[name](tmp_path, **SIZES | dict(head_dim=128)), 4)


def test_the_triton_kernels_run_a_whole_model(tmp_path, interpreted):  # noqa: F811
    sizes = dict(num_hidden_layers=1, hidden_size=32, num_attention_heads=2, num_key_value_heads=1)
    model = gptq(tmp_path, "qwen3_moe", group=32, sym=False, desc_act=True, **sizes)
    with model.llm(**CPU, max_num_seqs=1, max_num_batched_tokens=4) as llm:
        outputs = tiny.generate(llm, tiny.prompts(3), 2)
    assert model.errors(outputs).max() < 1e-3


def test_a_packed_model_drafts_for_a_packed_model(tmp_path):
    model, draft = awq(tmp_path / "a", **SIZES), gptq(tmp_path / "b", **SIZES)
    config = dict(method="draft_model", model=str(draft.folder), num_speculative_tokens=2)
    with model.llm(**CPU, speculative_config=config) as llm:
        assert model.errors(tiny.generate(llm, tiny.prompts(5, 9), 6)).max() < 1e-3


@pytest.mark.hub
def test_a_trained_model_in_four_bits_matches(tmp_path, smollm, monkeypatch):
    trained = transformers.AutoModelForCausalLM.from_pretrained(smollm)
    monkeypatch.setattr(tiny, "random_model", lambda *args: trained)
    assert_right(compressed(tmp_path, "W4A16_ASYM", group=64), 1)


def test_four_bits_take_a_quarter_of_the_memory(tmp_path):
    weight = load_decoder(gptq(tmp_path, **SIZES)).layers[0].mlp.down.weight
    assert (
        sum(tensor.nbytes for tensor in collect_tensors(weight)) == 256 * 384 * (4 + 32 / 128) / 8
    )


def test_fused_projections_with_different_orders_match(tmp_path):
    assert_right(gptq(tmp_path, desc_act="each", **SIZES), 1, 2)


@pytest.mark.parametrize(("version", "declared", "bits"), [(2, "gptq", 4), (1, "gptq_v2", 8)])
def test_a_symmetric_file_may_declare_the_wrong_version(tmp_path, version, declared, bits):
    model = gptq(tmp_path, version=version, bits=bits, group=32)
    config = dict(quant_method="gptq", bits=bits, sym=True, checkpoint_format=declared)
    tiny.edit_config(tmp_path, quantization_config=config)
    assert_right(model, 1)


@pytest.mark.parametrize(
    "build",
    [
        partial(gptq, **SIZES),
        partial(compressed, presets="W4A16_ASYM", family="qwen3_next", group=16),
    ],
    ids=["gptq", "asymmetric"],
)
def test_a_quantized_head_and_router_match(tmp_path, monkeypatch, build):
    monkeypatch.setattr(oracle, "PROJECTIONS", (*oracle.PROJECTIONS, "lm_head", "gate"))
    assert_right(build(tmp_path), 1, 2)


def test_a_layers_tensors_say_which_of_the_files_formats_it_has(tmp_path):
    """Exporters name a layer as it is in memory, which may not be how it is saved."""
    model = compressed(tmp_path, {"moe": "NVFP4A16", "": "W8A16"}, "mixtral", group=16)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("re:.*moe", "re:.*mlp"))
    assert_right(model, 1, 2)


@pytest.mark.parametrize("filled", [True, False])
def test_actorder_by_group_matches(tmp_path, filled):
    """Permute the inputs of `down_proj`, or give it the g_idx that was never filled in."""
    model, name = compressed(tmp_path, "W4A16", group=32), "model.layers.0.mlp.down_proj"
    order = torch.randperm(96, generator=torch.Generator().manual_seed(0))
    stored, real = tiny.read_tensors(tmp_path), tiny.read_tensors(model.dequantized)
    stored[f"{name}.weight_g_idx"] = (order // 32 if filled else order * 0 - 1).int()
    if filled:
        codes = packing.unpack_from_int32(stored[f"{name}.weight_packed"], 4, (64, 96))
        stored[f"{name}.weight_packed"] = packing.pack_to_int32(codes[:, order], 4)
        real[f"{name}.weight"] = real[f"{name}.weight"][:, order]
    tiny.write_tensors(tmp_path, stored)
    tiny.write_tensors(model.dequantized, real)
    assert_right(model, 1, 2)


def test_autogptqs_own_config_and_file_name_count(tmp_path):
    model = gptq(tmp_path, group=32, sym=False)
    tiny.edit_config(tmp_path, "quantization_config")
    with pytest.raises(CheckpointError, match=r"qweight is packed.*quantization_config"):
        load_decoder(model)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "sym": false}')
    for path in tmp_path.glob("model.safetensors"):
        path.rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_right(model, 1)


@pytest.mark.parametrize("stacked", [True, False])
def test_gemmas_experts_match_stacked_or_under_vllms_names(tmp_path, stacked):
    sizes = dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=64)
    model = compressed(tmp_path, "W4A16", "gemma4_text", group=32, **sizes)
    stored, real = tiny.read_tensors(tmp_path), tiny.read_tensors(model.dequantized)
    for name in [name for name in real if ".experts." in name]:
        (layer, kind), stack = name.split(".experts."), stored.pop(name)
        tensors, values = oracle.w4a16(stack.flatten(0, 1).float(), group=32)
        real[name], parts = values.view(stack.shape), kind.split("_")[:-1]
        for key in ("packed", "scale"):
            each = tensors[f"weight_{key}"].unflatten(0, (4, len(parts), -1))
            stored |= {f"{name}_{key}": each.flatten(1, 2)} if stacked else {
                f"{layer}.moe.experts.{i}.{part}_proj.weight_{key}": each[i, j].clone()
                for i in range(4) for j, part in enumerate(parts)
            }  # fmt: skip
    tiny.write_tensors(tmp_path, stored)
    tiny.write_tensors(model.dequantized, real)
    assert_right(model, 1, 2)


def test_mixtrals_experts_match_under_llm_compressors_names(tmp_path):
    model, stored = compressed(tmp_path, "W4A16", "mixtral", group=32), tiny.read_tensors(tmp_path)
    for old, new in dict(w1="gate_proj", w3="up_proj", w2="down_proj").items():
        stored = {name.replace(old, new): tensor for name, tensor in stored.items()}
    tiny.write_tensors(tmp_path, stored)
    assert_right(model, 1)


def test_gpt_oss_with_its_experts_one_by_one_is_refused_by_name(tmp_path):
    model, stored = tiny.plain(tmp_path, "gpt_oss"), tiny.read_tensors(tmp_path)
    apart = {name.replace(".experts.", ".experts.0."): tensor for name, tensor in stored.items()}
    tiny.write_tensors(tmp_path, apart)
    with pytest.raises(CheckpointError, match="experts must be stacked, in MXFP4"):
        load_decoder(model)


def test_ranks_may_split_a_group_of_attention(tmp_path):
    assert_right(awq(tmp_path, **SIZES), 4)


def test_a_name_for_quantization_must_be_the_checkpoints(tmp_path):
    model = gptq(tmp_path, **SIZES)
    model.llm(quantization="gptq_marlin", **CPU).close()
    with pytest.raises(SettingError, match="'awq_marlin', but the checkpoint is gptq"):
        model.llm(quantization="awq_marlin", **CPU)


@pytest.mark.parametrize(
    ("part", "damage", "told"),
    [
        ("qweight", lambda t: t[:-1], "qweight has shape"),
        ("qweight", torch.Tensor.float, "qweight is stored as"),
        ("scales", lambda t: t / 0, "not finite"),
        ("g_idx", lambda t: t + 1, "groups that have no scale"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, part, damage, told):
    model, name = gptq(tmp_path, **SIZES), f"model.layers.1.mlp.down_proj.{part}"
    tensors = tiny.read_tensors(tmp_path)
    tiny.write_tensors(tmp_path, tensors | {name: damage(tensors[name])})
    with pytest.raises(CheckpointError, match=told):
        load_decoder(model)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "build",
    [
        partial(gptq, desc_act=True, sym=False, wide=("o_proj",), **SIZES),
        partial(awq, family="mixtral", **SIZES),
    ],
    ids=["gptq", "awq experts"],
)
def test_the_card_matches(tmp_path, build):
    model = build(tmp_path)
    small = dict(max_num_seqs=4, max_num_batched_tokens=64, kv_cache_memory_bytes=1 << 26)
    with model.llm(dtype="float16", **small) as llm:
        outputs = tiny.generate(llm, tiny.prompts(5, 90), 6) + tiny.generate(llm, tiny.prompts(9))
    assert model.errors(outputs).max() < 0.01
