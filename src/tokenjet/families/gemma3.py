"""Gemma 3: norms on both sides of each half that scale by 1 + w, GELU, and RoPE by layer type."""

from collections.abc import Sequence
from dataclasses import replace

from tokenjet.core.fields import Fields
from tokenjet.core.spec import AttentionSpec, MLPSpec, ModelSpec, RopeSpec, SandwichSpec
from tokenjet.families import standard
from tokenjet.families.rope import read_rope

DEFAULTS: dict[str, object] = dict(
    vocab_size=262208, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26,
    num_attention_heads=8, num_key_value_heads=4, head_dim=256, max_position_embeddings=131072,
    rms_norm_eps=1e-6, eos_token_id=1, tie_word_embeddings=True, query_pre_attn_scalar=256,
    sliding_window=4096,
)  # fmt: skip


def read_windows(config: Fields) -> list[int]:
    period = config.integer("sliding_window_pattern", 6)
    window = config.integer("sliding_window", 0, least=0)
    return standard.read_windows(config, window, lambda layer: (layer + 1) % period > 0)


def read_mlp(config: Fields) -> MLPSpec:
    if (name := config.text("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise config.unsupported(f"the activation {name!r}", "Use a Gemma with gelu_pytorch_tanh.")
    return MLPSpec(config.integer("intermediate_size"), activation="gelu")


def read_gemma(
    config: Fields,
    mixers: Sequence[AttentionSpec],
    mlps: MLPSpec | Sequence[MLPSpec],
    sandwich: SandwichSpec,
    norm_offset: float = 0.0,
) -> ModelSpec:
    spec = standard.read_decoder(config, mixers, mlps, read_windows(config), norm_offset)
    second = replace(spec.norm, name="pre_feedforward_layernorm")
    return replace(
        spec,
        max_len=config.integer("max_position_embeddings"),  # it counts any stretching already
        layers=tuple(replace(layer, mlp_norm=second, sandwich=sandwich) for layer in spec.layers),
        embedding_scale=spec.hidden_size**0.5,
        logits_cap=config.number("final_logit_softcapping", 0, zero=True),
    )


def _read_ropes(config: Fields) -> tuple[RopeSpec, RopeSpec]:
    """Of full layers and of sliding ones. Older configs have `rope_scaling`, for the full ones."""
    by_type, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    full, sliding = by_type.section("full_attention"), by_type.section("sliding_attention")
    if by_type.values and not (full.values or sliding.values):
        raise config.invalid("rope_parameters", "an object for each layer type")
    full = Fields(
        scaling.where if scaling.values else full.where, {**full.values, **scaling.values}
    )
    theta = config.number("rope_local_base_freq", 1e4)
    sliding = Fields(sliding.where, {"rope_theta": theta, **sliding.values})
    return read_rope(config, 1e6, rope=full), read_rope(config, rope=sliding)


def read(config: Fields) -> ModelSpec:
    full, sliding = _read_ropes(config)
    attention = replace(
        standard.read_attention(config, config.flag("attention_bias"), full),
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        qk_norm_eps=config.number("rms_norm_eps"),
        qk_norm_offset=1.0,
    )
    mixers = [replace(attention, rope=sliding if w else full) for w in read_windows(config)]
    return read_gemma(config, mixers, read_mlp(config), SandwichSpec(), norm_offset=1.0)


FAMILY = standard.Family(
    {"gemma3_text": "Gemma3"}, DEFAULTS, read, {"gemma3": "Gemma3"}, overflows_float16=True
)
