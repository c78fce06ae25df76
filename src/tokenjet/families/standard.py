"""What families share: Llama's decoder, read from the keys and tensor names of transformers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenjet.core.fields import Fields
from tokenjet.core.spec import (
    AttentionSpec,
    CacheSpec,
    LatentAttentionSpec,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    NormSpec,
    RopeSpec,
)
from tokenjet.families.rope import check_head_size, read_max_len, read_rope

_MAX_LAYERS = 4096
FULL, _SLIDING = "full_attention", "sliding_attention"
_SPARES = (
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",  # made from the config
    r"(^|\.)(mtp|mtp_layers|v_head)\.",  # heads for drafts and for values
    r"(^|\.)(visual|vision_tower|vision_model|multi_modal_projector)\.",
    r"(^|\.)(audio_tower|embed_audio|embed_vision|vision_embedder)\.",
    r"\.(q|k|v|kv|prob|prob_output|[qkv]_proj\.output)_scale$",  # for attention in FP8
    r"_quantizer\._amax$",  # calibration's record, from which the scales were made
)


@dataclass(frozen=True, slots=True)
class Family:
    classes: Mapping[str, str]  # for each model_type, how its classes' names start in transformers
    defaults: Mapping[str, Any]  # for absent keys, not for nulls: `"sliding_window": null` is none
    read: Callable[[Fields], ModelSpec]
    # As `classes`, for multimodal models whose `text_config` is of this family by default.
    wrappers: Mapping[str, str] = field(default_factory=dict)
    overflows_float16: bool = False  # then a config that states it, as AWQ's do, means bfloat16


def read_layers(config: Fields) -> range:
    if (count := config.integer("num_hidden_layers")) > _MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {_MAX_LAYERS}")
    return range(count)


def read_attention(
    config: Fields, bias: bool = False, rope: RopeSpec | None = None
) -> AttentionSpec:
    hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} query heads")
    if config.get("head_dim") is None and hidden_size % (2 * heads):
        raise config.invalid("hidden_size", f"an even multiple of the {heads} attention heads")
    size = config.integer("head_dim", hidden_size // heads)
    if size % 2:
        raise config.invalid("head_dim", "even, as RoPE turns pairs")
    rope = rope or read_rope(config)
    check_head_size(config, rope, size)
    return AttentionSpec(heads, kv_heads, size, size**-0.5, rope, bias, bias)


def read_mlp(config: Fields, bias: bool = False) -> MLPSpec:
    if (name := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise config.unsupported(f"the activation {name!r}", "Use a model with SiLU.")
    return MLPSpec(config.integer("intermediate_size"), bias)


def read_moe(config: Fields, inner_size: int, least: int = 1) -> MoESpec:
    key = "num_local_experts" if config.get("num_experts") is None else "num_experts"
    count, per_token = config.integer(key, least=least), config.integer("num_experts_per_tok")
    if 0 < count < per_token:
        raise config.invalid("num_experts_per_tok", f"at most the {count} experts")
    return MoESpec(count, per_token, inner_size)


def choose_sparse_layers(config: Fields, moe: MoESpec) -> list[MLPSpec | MoESpec]:
    """As Qwen does: `moe` on every so many layers, and an MLP on the rest."""
    layers, step = read_layers(config), config.integer("decoder_sparse_step", 1)
    sparse = {*layers[step - 1 :: step]} - {*config.items("mlp_only_layers", int)}
    mlp = read_mlp(config)
    return [moe if moe.count and layer in sparse else mlp for layer in layers]


def read_layer_types(config: Fields, other: str) -> list[str]:
    """Full attention or `other` for each layer, or nothing if the config does not say."""
    kinds, count = config.items("layer_types", str), len(read_layers(config))
    for kind in kinds:
        if kind not in (FULL, other):
            raise config.unsupported(f"the layer type {kind!r}", f"Use {FULL} or {other}.")
    if kinds and len(kinds) != count:
        raise config.invalid("layer_types", f"{count} entries, one for each layer")
    return kinds


def read_windows(config: Fields, window: int, slides: Callable[[int], bool]) -> list[int]:
    """Each layer's window: by `layer_types`, or where the config has none, by `slides`."""
    kinds = [kind == _SLIDING for kind in read_layer_types(config, _SLIDING)]
    return [window * sliding for sliding in kinds or map(slides, read_layers(config))]


def read_decoder(
    config: Fields,
    mixer: AttentionSpec | LatentAttentionSpec | Sequence[AttentionSpec],
    mlp: MLPSpec | MoESpec | Sequence[MLPSpec | MoESpec],
    window: int | Sequence[int] = 0,
    norm_offset: float = 0.0,
) -> ModelSpec:
    """Layers with a norm before each half. Each of its parts is for all, or one for each."""
    count, eps = len(read_layers(config)), config.number("rms_norm_eps")
    mixers = mixer if isinstance(mixer, Sequence) else [mixer] * count
    mlps = mlp if isinstance(mlp, Sequence) else [mlp] * count
    windows = window if isinstance(window, Sequence) else [window] * count
    if read_layer_types(config, _SLIDING) not in ([], [_SLIDING if w else FULL for w in windows]):
        raise config.invalid("layer_types", "what sliding_window and use_sliding_window allow")
    _check_longrope(config, mixers)
    first = NormSpec("input_layernorm", eps, norm_offset)
    second = NormSpec("post_attention_layernorm", eps, norm_offset)
    return ModelSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        max_len=max(read_max_len(config, each.rope) for each in mixers),
        layers=tuple(
            LayerSpec(f"model.layers.{i}", first, mixers[i], second, mlps[i], CacheSpec(windows[i]))
            for i in range(count)
        ),
        norm=NormSpec("model.norm", eps, norm_offset),
        tied_embeddings=config.flag("tie_word_embeddings"),
        spares=_SPARES,
    )


def _check_longrope(config: Fields, mixers: Sequence[AttentionSpec | LatentAttentionSpec]) -> None:
    """A sequence takes its short angles by a shift of its positions, which all layers see."""
    if any(mixer.rope.kind == "longrope" for mixer in mixers):
        first, *others = {mixer.rope for mixer in mixers}
        if others or first.query_beta or isinstance(mixers[0], LatentAttentionSpec):
            raise config.unsupported(
                "longrope on only some layers, with scaled queries or with latent attention",
                "Use another kind of RoPE.",
            )
