"""Which quantization a checkpoint declares. One that no weight format reads is refused by name."""

import re
from pathlib import Path

from tokenjet.core.fields import Fields
from tokenjet.core.spec import FormatRule
from tokenjet.source.files import GPTQ_CONFIG, read_fields

_REMEDY = "Use the model's unquantized checkpoint, or one in FP8 (e4m3), AWQ, GPTQ or NVFP4."
_BLOCK = [128, 128]
_MODELOPT = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}
_AUTO_ROUND = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}


def read_quantization(config: Fields, modelopt: Fields) -> tuple[FormatRule, ...]:
    """`modelopt` is hf_quant_config.json, which may speak where config.json says nothing."""
    beside = _read_modelopt(modelopt.section("quantization"))
    if config.get("quantization"):
        raise config.unsupported("MLX quantization", _REMEDY)
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    declared, usual = config.section(key), ""
    if not declared.values:  # AutoGPTQ used to write only a file of its own
        declared = read_fields(Path(modelopt.where).with_name(GPTQ_CONFIG))
        usual = "gptq"
    if not declared.values:
        return beside

    method = declared.text("quant_method", usual).lower()
    if method == "fp8":
        return _read_plain(declared)
    if method == "compressed-tensors":
        return _read_compressed_tensors(declared)
    if method == "awq":
        return _read_awq(declared)
    if method == "gptq":
        return _read_gptq(declared)
    if method == "auto-round":
        return _read_auto_round(declared)
    if method in ("modelopt", "modelopt_fp4", "modelopt_mixed") or (
        not method and declared.get("quant_algo")
    ):
        return (
            _read_modelopt(declared) or _read_modelopt(declared.section("quantization")) or beside
        )
    if method == "mxfp4":
        if (family := config.text("model_type", "gpt_oss")) != "gpt_oss":
            raise declared.unsupported(f"mxfp4 quantization of a {family} model", _REMEDY)
        return (FormatRule("mxfp4"),)
    if declared.get("load_in_4bit") or declared.get("load_in_8bit"):
        method = "bitsandbytes"
    if not method:
        raise declared.invalid("quant_method", "the name of the quantization")
    raise declared.unsupported(f"{method} quantization", _REMEDY)


def _read_plain(declared: Fields) -> tuple[FormatRule, ...]:
    if (fmt := declared.text("fmt", "e4m3")) not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise declared.unsupported(f"FP8 format {fmt}", _REMEDY)
    if declared.text("activation_scheme", "dynamic").lower() not in ("static", "dynamic"):
        raise declared.invalid("activation_scheme", "'static' or 'dynamic'")
    _check_block(declared, declared.get("weight_block_size", _BLOCK))
    return (FormatRule("fp8"),)


def _read_awq(declared: Fields) -> tuple[FormatRule, ...]:
    if (bits := declared.integer("bits", declared.integer("w_bit", 4))) != 4:
        raise declared.unsupported(f"AWQ in {bits} bits", _REMEDY)
    for key in ("version", "format", "checkpoint_format"):
        if (layout := declared.text(key, "gemm")).lower() != "gemm":
            raise declared.unsupported(
                f"AWQ's {layout} layout", "Use a checkpoint in its gemm one."
            )
    return (FormatRule("awq"),)


def _check_bits(declared: Fields, method: str, exceptions: str) -> None:
    """Which layers the `exceptions` are for shows in their tensors."""
    layers = declared.section(exceptions)
    for each in (declared, *(layers.section(key) for key in layers.values if key[:2] != "-:")):
        if (bits := each.integer("bits", 4)) not in (4, 8, 16, 32):
            raise each.unsupported(f"{method} in {bits} bits", "Use a checkpoint in 4 or 8 bits.")


def _read_auto_round(declared: Fields) -> tuple[FormatRule, ...]:
    _check_bits(declared, "AutoRound", "extra_config")
    layout, kind = declared.text("packing_format"), declared.text("data_type", "int")
    if layout not in _AUTO_ROUND or kind != "int":
        raise declared.unsupported(f"AutoRound's {kind} weights in the {layout} layout", _REMEDY)
    return (FormatRule(_AUTO_ROUND[layout]),)


def _read_gptq(declared: Fields) -> tuple[FormatRule, ...]:
    _check_bits(declared, "GPTQ", "dynamic")
    layout = declared.text("checkpoint_format", declared.text("format", "gptq")).lower()
    if declared.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise declared.unsupported(
            f"GPTQ's {layout} layout", "Use a checkpoint in gptq or gptq_v2."
        )
    return (FormatRule(layout),)


def _read_modelopt(declared: Fields) -> tuple[FormatRule, ...]:
    cache = declared.text("kv_cache_quant_algo", "FP8")
    if cache.upper() not in ("FP8", "NONE"):
        raise declared.unsupported(f"ModelOpt {cache} quantization of the KV cache", _REMEDY)
    if not (algorithm := declared.text("quant_algo", "")):
        return ()
    if algorithm.upper() != "MIXED_PRECISION":
        return (FormatRule(_modelopt_format(declared)),)
    layers = declared.section("quantized_layers")
    kinds = {_modelopt_format(layers.section(name)) for name in layers.values}
    return tuple(map(FormatRule, sorted(kinds)))


def _modelopt_format(declared: Fields) -> str:
    algorithm = declared.text("quant_algo", "")
    if algorithm.upper() not in _MODELOPT:
        raise declared.unsupported(f"ModelOpt {algorithm} quantization", _REMEDY)
    return _MODELOPT[algorithm.upper()]


def _read_compressed_tensors(declared: Fields) -> tuple[FormatRule, ...]:
    sparsity = declared.section("sparsity_config").text("format", "dense")
    if sparsity != "dense":
        raise declared.unsupported(f"the sparse format {sparsity}", _REMEDY)
    if declared.get("transform_config"):
        raise declared.unsupported("transform_config (rotated weights)", _REMEDY)
    _check_fp8(declared.section("kv_cache_scheme"), ("tensor",))

    groups = declared.section("config_groups")
    targets = {}
    for group in map(groups.section, groups.values):
        kind = _compressed_format(group, group.text("format", declared.text("format", "")))
        if group.section("weights").values:
            for target in group.items("targets", str) or ["Linear"]:
                targets[target] = kind
    kinds = set(targets.values())
    if not kinds >= {"fp8", "w8a16"}:  # only these two have the same tensors
        return tuple(map(FormatRule, sorted(kinds)))
    # As in compressed-tensors: a layer's own name, then patterns in sorted order, then its class.
    ordered = sorted(targets, key=lambda target: (target[:1].isupper(), "re:" in target, target))
    return tuple(FormatRule(targets[target], _pattern(groups, target)) for target in ordered)


def _compressed_format(group: Fields, layout: str) -> str:
    weights, inputs = group.section("weights"), group.section("input_activations")
    kind = weights.text("type", "int"), weights.integer("num_bits", 8)
    _check_fp8(group.section("output_activations"), ("tensor", "token", "group"))
    if kind == ("float", 4) and weights.get("group_size") == 16:
        return "nvfp4"
    if weights.values and kind in (("int", 4), ("int", 8)):
        if (strategy := weights.text("strategy", "tensor")) not in ("tensor", "channel", "group"):
            raise weights.unsupported(f"integer weights with the strategy {strategy!r}", _REMEDY)
        if layout == "marlin-24":
            raise group.unsupported(f"the sparse format {layout}", _REMEDY)
        return "compressed_int"
    _check_fp8(weights, ("tensor", "channel", "block"))
    _check_fp8(inputs, ("tensor", "token", "group"))
    return "fp8" if inputs.values else "w8a16"


def _pattern(groups: Fields, target: str) -> str:
    if not target.startswith("re:"):
        return "" if target[:1].isupper() else rf"(model\.)?{re.escape(target)}\Z"
    try:
        return re.compile(target.removeprefix("re:")).pattern
    except re.error as error:
        raise groups.unsupported(f"the target {target!r} ({error})", "Correct it.") from None


def _check_fp8(scheme: Fields, strategies: tuple[str, ...]) -> None:
    if not scheme.values:
        return
    kind, bits = scheme.text("type", "int"), scheme.integer("num_bits", 8)
    if (kind, bits) != ("float", 8):
        name = "FP4" if (kind, bits) == ("float", 4) else f"{kind}{bits}"
        raise scheme.unsupported(f"compressed-tensors {name} quantization", _REMEDY)
    if not scheme.flag("symmetric", True):
        raise scheme.unsupported("asymmetric FP8", _REMEDY)
    strategy = scheme.text("strategy", "tensor")
    if strategy not in strategies:
        raise scheme.unsupported(f"FP8 with the strategy {strategy!r}", _REMEDY)
    if strategy == "group" and (size := scheme.integer("group_size")) != _BLOCK[1]:
        raise scheme.unsupported(f"FP8 in groups of {size}", _REMEDY)
    if strategy == "block":
        block = scheme.get("block_structure")
        _check_block(scheme, _BLOCK if block == "128x128" else block)


def _check_block(declared: Fields, block: object) -> None:
    if block != _BLOCK:
        raise declared.unsupported(
            f"FP8 in blocks of {block}", "Use a checkpoint with blocks of 128 x 128."
        )
