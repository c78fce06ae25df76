"""Give a decoder on one GPU fewer kernels for its shortest steps. It stays plain itself."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenjet.layers.linear import Activation
from tokenjet.layers.mlp import MLP
from tokenjet.models.decoder import Decoder, Layer


@dataclass(frozen=True, slots=True)
class FusedLayer(Layer):
    def feed(self, residual: Tensor, attended: Tensor, slots: Tensor | None) -> Tensor:
        mlp, out = self.mlp, self.attention.out
        if isinstance(mlp, MLP) or not mlp.is_short(residual):
            return Layer.feed(self, residual, attended, slots)
        delta = out(Activation(attended, out.input_scale))
        return mlp.with_norm(self.mlp_norm, residual, delta, slots)


def fuse(model: Decoder) -> Decoder:
    """Not for one rank's slice, whose norms also sum over the ranks."""
    layers = tuple(
        FusedLayer(layer.attention_norm, layer.attention, layer.mlp_norm, layer.mlp)
        for layer in model.layers
    )
    return replace(model, layers=layers)
