"""Assemble the decoder that a spec describes from a checkpoint's tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from tokenjet.checkpoint.delta import load_delta_net
from tokenjet.checkpoint.latent import load_latent_attention
from tokenjet.checkpoint.loader import Loader
from tokenjet.checkpoint.sandwich import add_sandwiches
from tokenjet.checkpoint.weights import (
    check_split,
    input_unit,
    load_experts,
    load_gain,
    load_linear,
    stored_format,
)
from tokenjet.core.errors import CheckpointError
from tokenjet.core.spec import (
    AttentionSpec,
    DeltaNetSpec,
    LatentAttentionSpec,
    LayerSpec,
    MLPSpec,
    MoESpec,
    NormSpec,
)
from tokenjet.kernels.moe.route import GATE_LOGITS
from tokenjet.layers.attention import Attention
from tokenjet.layers.gated_attention import GatedAttention
from tokenjet.layers.linear import Linear
from tokenjet.layers.mixer import Mixer
from tokenjet.layers.mlp import MLP, GeluMLP
from tokenjet.layers.moe import MoE, SharedExpert
from tokenjet.layers.norm import Norm
from tokenjet.layers.rope import query_scales, rope_table
from tokenjet.model.decoder import Decoder, Layer
from tokenjet.quant.fp8 import read_scale
from tokenjet.quant.packed import Packed
from tokenjet.quant.plain import Plain
from tokenjet.quant.stored import Projection, Share, scaled

# A rank's share is a multiple of these, for the FP8 GEMMs, the bulk copy engine and MXFP4.
_ALIGNED, _EXPERTS_ALIGNED = 16, 32


def build_decoder(loader: Loader, max_len: int) -> Decoder:
    """The model, for positions below `max_len`. Its weights arrive as `loader` reads them.

    With several ranks it is one rank's slice, for `model.sharded.join_ranks` to complete.
    """
    spec = loader.spec
    embeddings, lm_head = _embeddings_and_head(loader)
    layers = build_layers(loader, spec.layers, max_len)
    model = Decoder(spec, embeddings, layers, _norm(loader, "", spec.norm), lm_head)
    if spec.layers[0].sandwich is not None:
        model = add_sandwiches(loader, model, _moe)
    loader.refuse_unused(spec.spares)
    return model


def build_layers(loader: Loader, specs: Sequence[LayerSpec], max_len: int) -> tuple[Layer, ...]:
    angles = cache(partial(rope_table, length=max_len, device=loader.device))

    def load_mixer(index: int, layer: LayerSpec) -> Mixer:
        if isinstance(mixer := layer.mixer, DeltaNetSpec):
            return load_delta_net(loader, index, layer.name, mixer)
        if isinstance(mixer, LatentAttentionSpec):
            cos_sin = angles(mixer.rope, mixer.rope_size)
            return load_latent_attention(loader, index, layer.name, mixer, cos_sin)
        return _attention(loader, index, layer, angles(mixer.rope, mixer.head_size))

    return tuple(
        Layer(
            _norm(loader, f"{layer.name}.", layer.mixer_norm),
            load_mixer(index, layer),
            _norm(loader, f"{layer.name}.", layer.mlp_norm),
            _moe(loader, layer.name, layer.mlp)
            if isinstance(layer.mlp, MoESpec)
            else _mlp(loader, layer.name, layer.mlp),
            loader.spec.residual_scale,
        )
        for index, layer in enumerate(specs)
    )


def _embeddings_and_head(loader: Loader) -> tuple[Tensor, Linear]:
    spec, tied = loader.spec, loader.spec.tied_embeddings
    table, head = f"{spec.embeddings_name}.weight", f"{spec.head_name}.weight"
    shape, share = (
        (spec.vocab_size, spec.hidden_size),
        loader.shard.split(spec.vocab_size, _ALIGNED),
    )
    if tied and head in loader and table in loader:
        # As in transformers, a stored head that differs from the embeddings overrides the config.
        tied = loader.find(table, shape).equals(loader.find(head, shape))
    elif tied and head in loader:
        table = head
    embeddings = loader.tensor(table, *shape, share=share)
    projection = Projection(spec.head_name, *shape, share)
    if tied:
        return embeddings, Linear(Plain(embeddings), parts=(projection,))
    return embeddings, load_linear(loader, projection, plain=True)


def _norm(loader: Loader, prefix: str, spec: NormSpec) -> Norm:
    gain = load_gain(loader, f"{prefix}{spec.name}", loader.spec.hidden_size, spec.offset)
    return Norm(gain, spec.eps)


def _within(name: str, *parts: Projection) -> list[Projection]:
    """`parts`, where the checkpoint stores them one under another as `name`."""
    total, first, found = sum(part.rows for part in parts), 0, []
    for part in parts:
        own = part.outputs or Share(0, part.rows)
        share = Share(first + own.start, own.size)
        found.append(replace(part, name=name, rows=total, outputs=share))
        first += part.rows
    return found


def _attention(loader: Loader, index: int, layer: LayerSpec, cos_sin: Tensor) -> Attention:
    spec, hidden, shard = layer.mixer, loader.spec.hidden_size, loader.shard
    assert isinstance(spec, AttentionSpec)
    name, size, normed = f"{layer.name}.{spec.name}", spec.head_size, spec.qk_norm_eps > 0
    heads, kv_heads = shard.heads(spec.num_heads), shard.heads(spec.num_kv_heads)
    q = Projection(f"{name}.q_proj", spec.num_heads * size, hidden, scaled(heads, size))
    k = Projection(f"{name}.k_proj", spec.num_kv_heads * size, hidden, scaled(kv_heads, size))
    v = k if spec.values_from_keys else replace(k, name=f"{name}.v_proj")
    source = layer.cache.shared_from
    parts = _within(f"{name}.qkv_proj", q, k, v) if spec.fused else [q, k, v]
    writer = name if source is None else f"{loader.spec.layers[source].name}.{spec.name}"
    q_norm = k_norm = None
    if normed:
        q_norm = k_norm = load_gain(loader, f"{name}.q_norm", size, spec.qk_norm_offset)
    if normed and source is None:
        k_norm = load_gain(loader, f"{name}.k_norm", size, spec.qk_norm_offset)
    out = Projection(f"{name}.o_proj", hidden, q.rows, inputs=q.outputs)
    check_split(loader, out, spec.rank_counts)
    build: Callable[..., Attention] = Attention
    if spec.gated:
        own = heads or Share(0, spec.num_heads)
        halves = range(2 * own.start, 2 * (own.start + own.size))
        both = [replace(q, rows=2 * q.rows, outputs=Share(half * size, size)) for half in halves]
        parts[:1] = both[::2]
        build = partial(GatedAttention, gate=load_linear(loader, *both[1::2], bias=spec.qkv_bias))
    return build(
        index=index,
        num_heads=q.shape[0] // size,
        num_kv_heads=k.shape[0] // size,
        head_size=size,
        scale=spec.scale,
        window=layer.cache.window,
        qkv=load_linear(loader, *(parts if source is None else [q]), bias=spec.qkv_bias),
        out=load_linear(loader, out, bias=spec.out_bias),
        cos_sin=cos_sin,
        norm_eps=spec.qk_norm_eps,
        q_norm=q_norm,
        k_norm=k_norm,
        sinks=loader.tensor(f"{name}.sinks", spec.num_heads, share=heads) if spec.sinks else None,
        k_scale=_cache_scale(loader, writer, "k"),
        v_scale=_cache_scale(loader, writer, "v"),
        q_scales=query_scales(spec.rope, len(cos_sin), loader.device),
        v_norm=spec.v_norm,
        shares_cache=source is not None,
    )


def _cache_scale(loader: Loader, name: str, part: str) -> float:
    spellings = (
        f"{name}.{part}_scale",  # compressed-tensors
        f"{name}.{part}_proj.{part}_scale",  # ModelOpt
        f"{name}.{part}_proj.output_scale",  # Quark, and early compressed-tensors
        f"{name}.attn.{part}_scale",  # vLLM's own modules
        f"{name}.qkv_proj.{part}_scale",
        f"{name}.kv_scale",  # AutoFP8
        f"{name}.attn.kv_scale",
    )
    scales = (read_scale(loader, spelling) for spelling in spellings if spelling in loader)
    return next((float(scale.max()) for scale in scales), 0.0) or 1.0


def _gated_parts(
    loader: Loader, names: list[str], inner: int, aligned: int
) -> tuple[Projection, Projection, Projection]:
    """The gate, up and down of an MLP, split so that a rank's down takes its own gates."""
    (gate, up, down), hidden = names, loader.spec.hidden_size
    share = loader.shard.split(inner, math.lcm(aligned, input_unit(loader, down)))
    return (
        Projection(gate, inner, hidden, share),
        Projection(up, inner, hidden, share),
        Projection(down, hidden, inner, inputs=share),
    )


def _mlp(loader: Loader, layer: str, spec: MLPSpec) -> MLP:
    names = [f"{layer}.{spec.name}.{part}" for part in spec.parts]
    gate, up, down = _gated_parts(loader, names, spec.inner_size, _ALIGNED)
    if gate.name == up.name:
        gate, up = _within(gate.name, gate, up)
    fused = spec.activation == "silu"  # into the GEMM
    gate_up = load_linear(loader, gate, up, bias=spec.bias, gated=fused)
    return (MLP if fused else GeluMLP)(gate_up, load_linear(loader, down, bias=spec.bias))


def _moe(loader: Loader, layer: str, spec: MoESpec) -> MoE:
    stored = (name for name in spec.names if f"{layer}.{name}.{spec.router}.weight" in loader)
    name, count = f"{layer}.{next(stored, spec.names[-1])}".rstrip("."), spec.count
    scores = [Projection(f"{name}.{spec.router}", count, loader.spec.hidden_size)]
    gate_row = replace(scores[0], name=f"{name}.{spec.shared_gate}", rows=1)
    ups, downs = _expert_parts(loader, f"{name}.experts", spec)
    shared = choice_bias = None
    if own := _shared_parts(loader, name, spec, ups[0], downs[0]):
        ups, downs, count = [*ups, *own[:2]], [*downs, own[2]], count + 1
        scores += [replace(gate_row, outputs=Share(0, GATE_LOGITS))] * bool(spec.shared_gate)
    elif spec.shared is not None:
        gate = load_linear(loader, gate_row, plain=True).weight.values if spec.shared_gate else None
        shared = SharedExpert(_mlp(loader, name, spec.shared), gate)
    router = load_linear(loader, *scores, bias=spec.bias, plain=True)
    if spec.sigmoid is not None:  # 16 bits would round its differences away
        choice_bias = torch.empty(spec.count, dtype=torch.float32, device=loader.device)
        bias_name = f"{scores[0].name}.e_score_correction_bias"
        loader.copy(loader.find_plain(bias_name, spec.count), choice_bias)
    both = [load_experts(loader, parts, count, spec.bias) for parts in (ups, downs)]
    packed = [isinstance(each.weight, Packed) for each in both]
    if any(packed) != all(packed):
        raise CheckpointError(
            f"Only some projections of {name}.experts can stay in 4 or 8 bits. Quantize all of a "
            "layer's experts alike, or none."
        )
    # With several ranks the norm also sums their parts, and so must run on its own.
    alone = loader.shard.ranks == 1 and not (shared or any(packed))
    fuses_norm = loader.device.type == "cuda" and alone
    return MoE(spec, router, both[0], both[1], fuses_norm, spec.swiglu_limit, shared, choice_bias)


def _expert_parts(
    loader: Loader, experts: str, spec: MoESpec
) -> tuple[list[Projection], list[Projection]]:
    """The gates and ups of the routed experts, and their downs."""
    if spec.interleaved and not _has(loader, f"{experts}.gate_up_proj", "", "_blocks"):
        raise CheckpointError(
            f"The checkpoint has no {experts}.gate_up_proj. This family's experts must be stacked, "
            "in MXFP4 or unquantized, and not in another format. Use the model as it was published."
        )
    # llm-compressor gives the usual names even to Mixtral's, which has its own.
    usual = _has(loader, f"{experts}.0.gate_proj", ".weight", ".weight_packed", ".qweight")
    parts = ("gate_proj", "up_proj", "down_proj") if usual else spec.parts
    names = [f"{experts}.0.{part}" for part in parts]
    gate, _, down = _gated_parts(loader, names, spec.inner_size, _EXPERTS_ALIGNED)
    if spec.interleaved or f"{experts}.gate_up_proj" in loader:
        stack = partial(replace, stacked=spec.count, interleaved=spec.interleaved)
        ups = stack(gate, name=f"{experts}.gate_up_proj", rows=2 * gate.rows, gated=True)
        return [ups], [stack(down, name=f"{experts}.down_proj")]
    each = [f"{experts}.{expert}" for expert in range(spec.count)]
    return (
        [replace(gate, name=f"{one}.{part}") for one in each for part in parts[:2]],
        [replace(down, name=f"{one}.{parts[2]}") for one in each],
    )


def _has(loader: Loader, name: str, *endings: str) -> bool:
    return any(name + ending in loader for ending in endings)


def _shared_parts(
    loader: Loader, name: str, spec: MoESpec, up: Projection, down: Projection
) -> tuple[Projection, ...]:
    """The shared expert's gate, up and down, if it can follow routed ones with such parts."""
    if spec.shared is None or spec.shared.inner_size != spec.inner_size or loader.adapted:
        return ()
    names = [f"{name}.{spec.shared.name}.{part}" for part in spec.shared.parts]
    own = _gated_parts(loader, names, spec.inner_size, _EXPERTS_ALIGNED)
    first, *others = {stored_format(loader, part) for part in (*own, up, down)}
    alike = not others and not issubclass(first, Packed) and own[2].inputs == down.inputs
    return own if alike else ()
