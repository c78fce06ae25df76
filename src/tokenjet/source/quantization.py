"""Which quantization a checkpoint declares. All but FP8 and MXFP4 are refused by name."""

from typing import Literal

from tokenjet.core.shape import Family
from tokenjet.source.fields import Fields

_REMEDY = "Use the model's unquantized or FP8 (e4m3) checkpoint."
_BLOCK = [128, 128]
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def read_quantization(
    config: Fields, modelopt: Fields, family: Family
) -> Literal["fp8", "mxfp4"] | None:
    """`modelopt` is hf_quant_config.json, which may speak where config.json says nothing."""
    beside = _read_modelopt(modelopt.section("quantization"))
    if config.get("quantization"):
        raise config.unsupported("MLX quantization", _REMEDY)
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    declared = config.section(key)
    if not declared.values:
        return beside

    method = declared.text("quant_method", "").lower()
    if method == "fp8":
        return _read_plain(declared)
    if method == "compressed-tensors":
        return _read_compressed_tensors(declared)
    if method == "modelopt" or (not method and declared.get("quant_algo")):
        return (
            _read_modelopt(declared) or _read_modelopt(declared.section("quantization")) or beside
        )
    if method == "mxfp4":
        if family != "gpt_oss":
            raise declared.unsupported(f"mxfp4 quantization of a {family} model", _REMEDY)
        return "mxfp4"
    if declared.get("load_in_4bit") or declared.get("load_in_8bit"):
        method = "bitsandbytes"
    if not method:
        raise declared.invalid("quant_method", "the name of the quantization")
    raise declared.unsupported(f"{method} quantization", _REMEDY)


def _read_plain(declared: Fields) -> Literal["fp8"]:
    if (fmt := declared.text("fmt", "e4m3")) not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise declared.unsupported(f"FP8 format {fmt}", _REMEDY)
    if declared.text("activation_scheme", "dynamic").lower() not in ("static", "dynamic"):
        raise declared.invalid("activation_scheme", "'static' or 'dynamic'")
    _check_block(declared, declared.get("weight_block_size", _BLOCK))
    return "fp8"


def _read_modelopt(declared: Fields) -> Literal["fp8"] | None:
    cache = declared.text("kv_cache_quant_algo", "FP8")
    if cache.upper() not in ("FP8", "NONE"):
        raise declared.unsupported(f"ModelOpt {cache} quantization of the KV cache", _REMEDY)
    algorithm = declared.text("quant_algo", "")
    if algorithm and algorithm.upper() not in _MODELOPT_FP8:
        raise declared.unsupported(f"ModelOpt {algorithm} quantization", _REMEDY)
    return "fp8" if algorithm else None


def _read_compressed_tensors(declared: Fields) -> Literal["fp8"] | None:
    sparsity = declared.section("sparsity_config").text("format", "dense")
    if sparsity != "dense":
        raise declared.unsupported(f"the sparse format {sparsity}", _REMEDY)
    if declared.get("transform_config"):
        raise declared.unsupported("transform_config (rotated weights)", _REMEDY)
    _check_fp8(declared.section("kv_cache_scheme"), ("tensor",))

    groups = declared.section("config_groups")
    quantized = False
    for name in groups.values:
        group = groups.section(name)
        weights = group.section("weights")
        _check_fp8(weights, ("tensor", "channel", "block"))
        _check_fp8(group.section("input_activations"), ("tensor", "token", "group"))
        quantized |= bool(weights.values)
    return "fp8" if quantized else None


def _check_fp8(scheme: Fields, strategies: tuple[str, ...]) -> None:
    if not scheme.values:
        return
    kind, bits = scheme.text("type", "int"), scheme.integer("num_bits", 8)
    if (kind, bits) != ("float", 8):
        name = f"{kind}{bits}"
        if name == "float4":
            name = "NVFP4" if scheme.get("group_size") == 16 else "FP4"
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
