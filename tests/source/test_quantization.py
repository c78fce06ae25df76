"""FP8 and MXFP4 are recognised in each layout, and the rest is refused by name."""

import pytest

from tokenjet.core.errors import CheckpointError

QUERY = "model.layers.0.self_attn.q_proj"
FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True}


def compressed(weights, activations=None, **fields):
    group = {"targets": ["Linear"], "weights": FP8 | weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **fields}


def modelopt(**fields):
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": fields}}


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        {"quant_method": "fp8", "weight_block_size": None},
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        compressed({}, FP8, kv_cache_scheme=FP8, sparsity_config={}, transform_config={}),
        compressed({"strategy": "channel"}, FP8 | {"strategy": "token", "dynamic": True}),
        compressed(
            {"strategy": "block", "block_structure": [128, 128]},
            FP8 | {"strategy": "group", "group_size": 128},
        ),
    ],
)
def test_fp8_layouts_are_recognised(open_config, declared):
    assert open_config(quantization_config=declared).spec.format_of(QUERY) == "fp8"


def test_each_layer_takes_the_group_that_names_it_most_closely(open_config):
    both = {"weights": FP8, "input_activations": FP8}
    groups = {
        "a": both | {"targets": ["Linear", QUERY, "re:.*v_proj"]},
        "b": {"weights": FP8, "targets": ["re:.*self_attn"]},
    }
    spec = open_config(quantization_config=compressed({}) | {"config_groups": groups}).spec
    names = QUERY, "model.layers.1.self_attn.v_proj", "model.layers.0.mlp.up_proj"
    assert list(map(spec.format_of, names)) == ["fp8", "w8a16", "fp8"]


def test_modelopt_speaks_where_the_config_does_not(open_config):
    assert open_config().spec.format_of(QUERY) == "plain"
    files = modelopt(quant_algo="FP8", kv_cache_quant_algo=None)
    assert open_config(files).spec.format_of(QUERY) == "fp8"
    assert open_config(modelopt(quant_algo="NVFP4")).spec.format_of(QUERY) == "nvfp4"
    with pytest.raises(CheckpointError, match="NVFP4_AWQ"):
        open_config(modelopt(quant_algo="NVFP4_AWQ"))
    with pytest.raises(CheckpointError, match="INT8"):
        open_config(modelopt(quant_algo="FP8", kv_cache_quant_algo="INT8"))


@pytest.mark.parametrize(
    ("layout", "found"), [(":auto_gptq", "gptq"), (":auto_awq", "awq"), ("", "gptq_v2")]
)
def test_auto_round_names_the_layout_that_it_packed(open_config, layout, found):
    declared = {"quant_method": "auto-round", "packing_format": f"auto_round{layout}"}
    declared["extra_config"] = {"lm_head": {"bits": 16, "data_type": "fp"}}
    assert open_config(quantization_config=declared).spec.format_of(QUERY) == found


def test_gpt_oss_may_be_mxfp4(open_config):
    source = open_config(model_type="gpt_oss", quantization_config={"quant_method": "mxfp4"})
    assert source.spec.format_of("model.layers.0.mlp.experts.down_proj") == "mxfp4"


@pytest.mark.parametrize(
    ("declared", "told"),
    [
        ({"quant_method": "awq", "bits": 8}, "AWQ in 8 bits"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ in 3 bits"),
        ({"quant_method": "gptq", "dynamic": {"-:a": False, "+:b": {"bits": 2}}}, "b: GPTQ in 2"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:fake"}, "auto_round:fake"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"bits": 4}, "quant_method"),
        ({"quant_method": "mxfp4"}, "mxfp4.*llama"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "64, 64"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed({"type": "int", "num_bits": 3}), "int3"),
        (compressed({}, FP8 | {"type": "int"}), "int8"),
        (compressed({"num_bits": 4, "group_size": 32}), "FP4"),
        (compressed({"strategy": "group", "group_size": 32}), "group"),
        (compressed({"strategy": "block", "block_structure": [1, 128]}), "1, 128"),
        (compressed({}, kv_cache_scheme=FP8 | {"strategy": "attn_head"}), "attn_head"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
    ],
)
def test_other_quantizations_are_refused_by_name(open_config, declared, told):
    with pytest.raises(CheckpointError, match=told):
        open_config(quantization_config=declared)
