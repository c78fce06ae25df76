"""Drafts from an EAGLE-3 head: one layer of Llama's over three of the target's residuals."""

import torch
from torch import Tensor

from tokenjet.checkpoint import Loader
from tokenjet.checkpoint.weights import load_linear
from tokenjet.core.errors import CheckpointError
from tokenjet.core.spec import AttentionSpec, MLPSpec, ModelSpec
from tokenjet.drafters.base import Placed, Sizes, StepView, beside
from tokenjet.drafters.head import Head
from tokenjet.kernels.heads import join_pairs
from tokenjet.layers.attention import Attention
from tokenjet.layers.mlp import MLP
from tokenjet.layers.norm import Norm
from tokenjet.layers.rope import rope_table
from tokenjet.model.decoder import Decoder
from tokenjet.quant.format import Activation
from tokenjet.quant.stored import Projection
from tokenjet.source.drafts import HeadSpec

_SPARES = r"^t2d$", r"^verifier_"  # for training


class Eagle3(Head):
    def __init__(self, loader: Loader, head: HeadSpec, target: ModelSpec, sizes: Sizes) -> None:
        super().__init__(loader, sizes)
        spec, layer = loader.spec, loader.spec.layers[0]
        width, tapped = spec.hidden_size, len(head.taps) * target.hidden_size
        # The loader takes a file with `layers.0` for a base model, and puts that prefix back.
        top = "" if "midlayer.hidden_norm.weight" in loader else "model."
        name = "model.layers.0" if top else "midlayer"
        assert isinstance(layer.mixer, AttentionSpec) and isinstance(layer.mlp, MLPSpec)

        def norm(name: str, size: int = width) -> Norm:
            return Norm(loader.tensor(f"{name}.weight", size), spec.norm.eps)

        self.taps, self._head = head.taps, head
        self._taps_norm = norm(f"{top}input_norm", tapped) if head.norm_before_fc else None
        normed = range(len(head.taps) * head.fc_norm)
        self._tap_norms = [norm(f"{top}fc_norm.{i}", target.hidden_size) for i in normed]
        self._fc = load_linear(
            loader, Projection(f"{top}fc", width, tapped), bias=f"{top}fc.bias" in loader
        )
        self._gains = norm(f"{name}.input_layernorm").weight, norm(f"{name}.hidden_norm").weight
        self._mlp_norm, self._norm = norm(f"{name}.post_attention_layernorm"), norm(f"{top}norm")
        attention = _load_attention(loader, f"{name}.self_attn", layer.mixer, sizes.max_len)
        self._attention = beside(attention, target)
        self.mixers = (self._attention,)
        self._mlp = _load_mlp(loader, f"{name}.mlp", layer.mlp)
        self._lm_head = load_linear(loader, Projection("lm_head", head.vocab_size, width))
        self.token_ids = _load_target_ids(loader, f"{top}d2t", head.vocab_size)
        if (table := f"{top}embed_tokens.weight") in loader or width != target.hidden_size:
            self.embeddings = loader.tensor(table, spec.vocab_size, width)
        loader.refuse_unused((*_SPARES, *spec.spares))

    def weights(self, target: Decoder) -> object:
        return self._attention, self._mlp, self._lm_head

    def read(self, states: Tensor) -> Tensor:
        if self._taps_norm:
            states = self._taps_norm(states, None, None).values
        if self._tap_norms:
            each = zip(self._tap_norms, states.chunk(len(self.taps), 1), strict=True)
            states = torch.cat([norm(tap.contiguous(), None, None).values for norm, tap in each], 1)
        return self._fc(Activation(states))

    def mix(self, pairs: Placed, features: Tensor) -> tuple[Tensor, Tensor]:
        layer, eps = self._attention, self._norm.eps
        joined = join_pairs(pairs.found, features, *self._gains, eps)
        mixed = pairs.batch.attend(layer, layer.qkv(Activation(joined)), None)
        return joined.chunk(2, 1)[1] if self._head.norm_before_residual else features, mixed

    def finish(
        self, view: StepView, pairs: Placed, residual: Tensor, mixed: Tensor
    ) -> tuple[Tensor, Tensor]:
        residual, attended = residual.contiguous(), self._attention.out(Activation(mixed))
        delta = self._mlp(self._mlp_norm, residual, attended, None)
        normed = self._norm(residual, delta, None)
        return normed.values if self._head.norm_output else residual, self._lm_head(normed)


def _load_attention(loader: Loader, name: str, spec: AttentionSpec, max_len: int) -> Attention:
    width, size = loader.spec.hidden_size, spec.head_size
    heads = {"q": spec.num_heads, "k": spec.num_kv_heads, "v": spec.num_kv_heads}
    qkv = [Projection(f"{name}.{part}_proj", n * size, 2 * width) for part, n in heads.items()]
    out = Projection(f"{name}.o_proj", width, spec.num_heads * size)
    return Attention(
        index=0,
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_size=size,
        scale=spec.scale,
        window=0,
        qkv=load_linear(loader, *qkv, bias=spec.qkv_bias),
        out=load_linear(loader, out, bias=spec.out_bias),
        cos_sin=rope_table(spec.rope, size, max_len, loader.device),
        norm_eps=0.0,
    )


def _load_mlp(loader: Loader, name: str, spec: MLPSpec) -> MLP:
    (gate, up, down), width = (f"{name}.{part}" for part in spec.parts), loader.spec.hidden_size
    widening = (Projection(part, spec.inner_size, width) for part in (gate, up))
    gate_up = load_linear(loader, *widening, bias=spec.bias, gated=True)
    return MLP(
        gate_up, load_linear(loader, Projection(down, width, spec.inner_size), bias=spec.bias)
    )


def _load_target_ids(loader: Loader, name: str, count: int) -> Tensor | None:
    """The target's id for each of the head's, unless they are the same. `d2t` holds offsets."""
    vocab_size = loader.spec.vocab_size
    if count == vocab_size and name not in loader:
        return None
    ids = loader.find(name, (count,)).read().long() + torch.arange(count)
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < count:
        raise CheckpointError(
            f"The EAGLE-3 head's d2t does not lead to {count:,} different tokens of the model's "
            f"{vocab_size:,}. Use a head that was trained for this model."
        )
    return ids.to(loader.device, torch.int32)
