"""Qwen3-MoE: Qwen3's attention, and experts on all layers or some."""

from dataclasses import replace

from tokenjet.core.fields import Fields
from tokenjet.core.spec import ModelSpec
from tokenjet.families import qwen2, standard

DEFAULTS = qwen2.DEFAULTS | dict(
    hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_key_value_heads=4,
    moe_intermediate_size=768, num_local_experts=128, num_experts_per_tok=8,
)  # fmt: skip


def read(config: Fields) -> ModelSpec:
    attention = standard.read_attention(config, config.flag("attention_bias"))
    attention = replace(attention, qk_norm_eps=config.number("rms_norm_eps"))
    moe = standard.read_moe(config, config.integer("moe_intermediate_size"), least=0)
    moe = replace(moe, normalize=config.flag("norm_topk_prob"))
    mlps = standard.choose_sparse_layers(config, moe)
    return standard.read_decoder(config, attention, mlps, qwen2.read_window(config))


FAMILY = standard.Family({"qwen3_moe": "Qwen3Moe"}, DEFAULTS, read)
