"""The forward pass that every supported model shares."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenjet.core.shape import ModelShape
from tokenjet.layers.attention import Attention, Batch
from tokenjet.layers.linear import Activation, Linear, Norm
from tokenjet.layers.mlp import MLP, Mixture


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: MLP | Mixture

    def attend(self, residual: Tensor, delta: Tensor | None, batch: Batch) -> Tensor:
        """The half that mixes tokens. Adds the last layer's `delta` to `residual` first."""
        attention = self.attention
        qkv = attention.qkv(self.attention_norm(residual, delta, attention.qkv))
        return batch.attend(attention, qkv, attention.out.input_scale)

    def feed(self, residual: Tensor, attended: Tensor, slots: Tensor | None) -> Tensor:
        """The half that takes each token alone. Returns what a norm is to add to `residual`."""
        out = self.attention.out
        delta = out(Activation(attended, out.input_scale))
        return self.mlp(self.mlp_norm(residual, delta, self.mlp.first), slots)


@dataclass(frozen=True, slots=True)
class Decoder:
    """Logits are `head(finish(hidden, trunk(hidden, batch)))`, for `hidden = embeddings[ids]`.

    The pass is cut after the last attention because the rest takes each token alone, and so need
    run only on those whose logits are wanted.
    """

    shape: ModelShape
    embeddings: Tensor
    layers: tuple[Layer, ...]
    norm: Norm
    lm_head: Linear

    def embed(self, found: Tensor) -> Tensor:
        """The residual, from the tokens' rows of `embeddings`. With one rank it is those rows."""
        return found

    def trunk(self, residual: Tensor, batch: Batch) -> Tensor:
        """Update `residual` in place, and return the last attention's output."""
        delta = None
        for layer in self.layers[:-1]:
            delta = layer.feed(residual, layer.attend(residual, delta, batch), batch.slots)
        return self.layers[-1].attend(residual, delta, batch)

    def finish(
        self,
        residual: Tensor,
        attended: Tensor,
        slots: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """The final hidden states: of all tokens, or of those that `wanted` indexes."""
        if wanted is not None:
            residual = residual.index_select(0, wanted)
            attended = attended.view(torch.uint8).index_select(0, wanted).view(attended.dtype)
        return self.norm(residual, self.layers[-1].feed(residual, attended, slots), None).values

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(Activation(hidden))
