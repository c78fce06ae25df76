"""config.json to a `ModelSpec`: what its family reads, and what any checkpoint may declare."""

from dataclasses import replace
from typing import Any, Literal

from tokenjet.core.fields import Fields
from tokenjet.core.spec import ModelSpec
from tokenjet.families.standard import Family
from tokenjet.source.quantization import read_quantization

_DTYPES: tuple[Literal["bfloat16", "float16", "float32"], ...] = ("bfloat16", "float16", "float32")
# Keys with which some family or engine changes the maths, and the value that changes nothing.
_NEUTRAL: dict[str, Any] = dict(
    alibi=False, attention_chunk_size=None, attention_multiplier=None, attn_logit_softcapping=None,
    clip_qkv=None, embedding_multiplier=1, final_logit_softcapping=None, hidden_activation="silu",
    interleaved_sliding_window=None, is_causal=True, llama_4_scaling=None, logit_scale=1,
    logits_scaling=1, no_rope_layers=None, parallel_attn=False, query_pre_attn_scalar=None,
    residual_multiplier=1, rope_interleaved=False, rope_local_base_freq=None,
    rope_traditional=False, rotary_pct=1, scale_depth=None, scale_emb=1,
    sliding_window_pattern=None, use_bidirectional_attention=False,
    rope_interleave=False, rope_ratio=1, use_dynamic_ntk=False, use_logn_attn=False,
    use_parallel_residual=False,
)  # fmt: skip
_NEUTRAL_EXPERTS: dict[str, Any] = dict(
    n_group=1, norm_topk_prob=True, routed_scaling_factor=1, scoring_func="softmax", swiglu_limit=0
)


def read_spec(family: Family, config: Fields, modelopt: Fields) -> ModelSpec:
    """`config` has the family's defaults filled in, and `modelopt` is hf_quant_config.json."""
    quantization = read_quantization(config, modelopt)
    spec = replace(family.read(config), dtype=_read_dtype(config), quantization=quantization)
    if spec.dtype == "float16" and family.overflows_float16:
        spec = replace(spec, dtype="bfloat16")
    for key, neutral in (_NEUTRAL | (_NEUTRAL_EXPERTS if spec.has_experts else {})).items():
        if key not in config.asked and (value := config.get(key, neutral)) != neutral:
            raise config.unsupported(
                f"{key}={value!r} in this family",
                "Remove the key only if the model was trained without it.",
            )
    return spec


def _read_dtype(config: Fields) -> Literal["bfloat16", "float16", "float32"]:
    key = "torch_dtype" if config.get("dtype") is None else "dtype"
    name = config.text(key, "bfloat16").removeprefix("torch.")
    for dtype in _DTYPES:
        if name == dtype:
            return dtype
    raise config.invalid(key, f"one of {', '.join(_DTYPES)}")
