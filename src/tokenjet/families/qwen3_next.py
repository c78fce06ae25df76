"""Qwen3-Next: three Gated DeltaNet layers to one of gated attention, and a shared expert."""

from collections.abc import Sequence
from dataclasses import replace

from tokenjet.core.fields import Fields
from tokenjet.core.spec import DeltaNetSpec, MLPSpec, ModelSpec, MoESpec
from tokenjet.families import standard
from tokenjet.families.rope import read_rope
from tokenjet.families.standard import FULL

DEFAULTS = dict(
    vocab_size=151936, hidden_size=2048, intermediate_size=5632, num_hidden_layers=48,
    num_attention_heads=16, num_key_value_heads=2, head_dim=256, partial_rotary_factor=0.25,
    max_position_embeddings=32768, rms_norm_eps=1e-6, linear_conv_kernel_dim=4,
    linear_key_head_dim=128, linear_value_head_dim=128, linear_num_key_heads=16,
    linear_num_value_heads=32, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    num_experts=512, num_experts_per_tok=10, norm_topk_prob=True,
)  # fmt: skip
_LINEAR = "linear_attention"
_HEAD_SIZES = 16, 32, 64, 128


def read(config: Fields) -> ModelSpec:
    moe = replace(read_experts(config, least=0), normalize=config.flag("norm_topk_prob"))
    return read_hybrid(config, standard.choose_sparse_layers(config, moe), interleaved=True)


def read_experts(config: Fields, least: int = 1) -> MoESpec:
    moe = standard.read_moe(config, config.integer("moe_intermediate_size"), least)
    shared = MLPSpec(config.integer("shared_expert_intermediate_size"), name="shared_expert")
    return replace(moe, shared=shared, shared_gate="shared_expert_gate")


def read_hybrid(
    config: Fields, mlp: MLPSpec | MoESpec | Sequence[MLPSpec | MoESpec], interleaved: bool = False
) -> ModelSpec:
    if not config.flag("attn_output_gate", True):
        raise config.unsupported("attn_output_gate=false", "Use a model with gated attention.")
    for key in ("hidden_act", "output_gate_type"):
        if (name := config.text(key, "silu")) not in ("silu", "swish"):
            raise config.unsupported(f"{key}={name!r}", "Use a model with SiLU.")
    eps, rope = config.number("rms_norm_eps"), read_rope(config, partial=True)
    attention = standard.read_attention(config, config.flag("attention_bias"), rope)
    attention = replace(attention, qk_norm_eps=eps, qk_norm_offset=1.0, gated=True)
    delta_net, kinds = _read_delta_net(config, interleaved), _read_layer_types(config)

    untyped = Fields(config.where, {**config.values, "layer_types": None}, config.asked)
    spec = standard.read_decoder(untyped, attention, mlp, norm_offset=1.0)
    layers = zip(spec.layers, kinds, strict=True)
    return replace(
        spec,
        layers=tuple(x if kind == FULL else replace(x, mixer=delta_net) for x, kind in layers),
    )


def _read_delta_net(config: Fields, interleaved: bool) -> DeltaNetSpec:
    key_heads, heads = (config.integer(f"linear_num_{part}_heads") for part in ("key", "value"))
    if heads % key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of the {heads} value heads")
    size, value_size = (config.integer(f"linear_{part}_head_dim") for part in ("key", "value"))
    if size != value_size or size not in _HEAD_SIZES:
        raise config.unsupported(
            f"linear_key_head_dim={size} with linear_value_head_dim={value_size}",
            f"Use a model in which both are the same one of {list(_HEAD_SIZES)}.",
        )
    if (taps := config.integer("linear_conv_kernel_dim", least=2)) > 8:
        raise config.unsupported(f"linear_conv_kernel_dim={taps}", "Use a model with at most 8.")
    return DeltaNetSpec(key_heads, heads, size, taps, config.number("rms_norm_eps"), interleaved)


def _read_layer_types(config: Fields) -> list[str]:
    layers, interval = standard.read_layers(config), config.integer("full_attention_interval", 4)
    kinds = standard.read_layer_types(config, _LINEAR)
    kinds = kinds or [_LINEAR if (layer + 1) % interval else FULL for layer in layers]
    if FULL not in kinds:
        raise config.unsupported(f"a model without a {FULL} layer", "Use one that has some.")
    return kinds


FAMILY = standard.Family({"qwen3_next": "Qwen3Next"}, DEFAULTS, read)
