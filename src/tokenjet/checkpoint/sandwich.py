"""Complete a Gemma: add to the standard decoder what its layers' `SandwichSpec` calls for."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from tokenjet.checkpoint.loader import Loader
from tokenjet.checkpoint.weights import load_gain, load_linear
from tokenjet.core.spec import MoESpec
from tokenjet.kernels.moe.experts import GELU
from tokenjet.layers.moe import MoE
from tokenjet.layers.norm import Norm
from tokenjet.layers.sandwich import MLPWithExperts, SandwichNorm
from tokenjet.model.decoder import Decoder, Layer
from tokenjet.model.per_layer import GatedInputLayer, PerLayerDecoder
from tokenjet.quant.stored import Projection


def add_sandwiches(
    loader: Loader, plain: Decoder, load_moe: Callable[[Loader, str, MoESpec], MoE]
) -> Decoder:
    """Each norm takes over the closing of the block before it."""
    spec, layers = loader.spec, list[Layer]()
    closing: Tensor | None = None
    factor: Tensor | None = None
    for stated, layer in zip(spec.layers, plain.layers, strict=True):
        name, sandwich = stated.name, stated.sandwich
        assert sandwich is not None
        layer = replace(
            layer,
            mixer_norm=_closing(layer.mixer_norm, closing, factor),
            mlp_norm=_closing(
                layer.mlp_norm, _norm(loader, name, "post_attention_layernorm").weight
            ),
        )
        last = _norm(loader, name, "post_feedforward_layernorm")
        closing = last.weight
        if sandwich.experts is not None:
            moe = load_moe(loader, name, sandwich.experts)
            layer = replace(layer, mlp=_add_experts(loader, name, layer, moe))
        if spec.layer_input_size:
            layer = _add_input(loader, name, layer, _closing(last, closing))
            closing = _norm(loader, name, "post_per_layer_input_norm").weight
        factor = loader.tensor(f"{name}.layer_scalar", 1) if sandwich.scaled else None
        layers.append(layer)
    # Gemma was trained with this scale rounded to the type of its activations.
    scale = torch.tensor(spec.embedding_scale, dtype=loader.dtype).item()
    model = replace(
        plain,
        spec=replace(spec, embedding_scale=scale),
        layers=tuple(layers),
        norm=_closing(plain.norm, closing, factor),
    )
    return _add_layer_embeddings(loader, model) if spec.layer_input_size else model


def _norm(loader: Loader, owner: str, name: str, size: int = 0) -> Norm:
    like = loader.spec.norm
    gain = load_gain(loader, f"{owner}.{name}", size or loader.spec.hidden_size, like.offset)
    return Norm(gain, like.eps)


def _closing(norm: Norm, weight: Tensor | None, factor: Tensor | None = None) -> SandwichNorm:
    return SandwichNorm(norm.weight, norm.eps, weight, factor)


def _parts(whole: Any) -> dict[str, Any]:
    return {field.name: getattr(whole, field.name) for field in fields(whole)}


def _add_experts(loader: Loader, name: str, layer: Layer, moe: MoE) -> MLPWithExperts:
    hidden = loader.spec.hidden_size
    gain = torch.empty(hidden, dtype=torch.float32, device=loader.device)
    stored = loader.find_plain(f"{name}.router.scale", hidden)
    loader.stream(stored, lambda rows, values: gain[rows].copy_(values.float() * hidden**-0.5))
    gains = loader.tensor(f"{name}.router.per_expert_scale", moe.spec.count)
    return MLPWithExperts(
        **_parts(layer.mlp),
        moe=replace(moe, limit=GELU, gains=gains),
        router_norm=Norm(gain, loader.spec.norm.eps),
        experts_norm=_norm(loader, name, "pre_feedforward_layernorm_2"),
        dense_gain=_norm(loader, name, "post_feedforward_layernorm_1").weight,
        sparse_gain=_norm(loader, name, "post_feedforward_layernorm_2").weight,
    )


def _add_input(loader: Loader, name: str, layer: Layer, norm: Norm) -> GatedInputLayer:
    """Every rank has all of these narrow projections, and they stay unquantized."""
    hidden, size = loader.spec.hidden_size, loader.spec.layer_input_size
    gate = Projection(f"{name}.per_layer_input_gate", size, hidden)
    out = Projection(f"{name}.per_layer_projection", hidden, size)
    return GatedInputLayer(
        **_parts(layer),
        input_norm=norm,
        input_gate=load_linear(loader, gate, plain=True),
        input_out=load_linear(loader, out, plain=True),
    )


def _add_layer_embeddings(loader: Loader, model: Decoder) -> PerLayerDecoder:
    spec, size = loader.spec, loader.spec.layer_input_size
    width = len(spec.layers) * size
    ids = torch.arange(spec.vocab_size, dtype=torch.int32, device=loader.device)[:, None]
    table = loader.tensor("model.embed_tokens_per_layer.weight", spec.vocab_size, width)
    projection = Projection("model.per_layer_model_projection", width, spec.hidden_size)
    return PerLayerDecoder(
        **_parts(replace(model, embeddings=ids)),
        ends=replace(model, layers=()),
        layer_embeddings=table,
        projection=load_linear(loader, projection, plain=True),
        projection_norm=_norm(loader, "model", "per_layer_projection_norm", size),
    )
