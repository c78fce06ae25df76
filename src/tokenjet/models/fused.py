"""Give a decoder on one GPU fewer kernels for its shortest steps. It stays plain itself."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenjet.kernels.experts import prefers_rows
from tokenjet.kernels.mixture import short_mixture
from tokenjet.layers.linear import Activation
from tokenjet.layers.mlp import MLP
from tokenjet.models.decoder import Decoder, Layer


@dataclass(frozen=True, slots=True)
class FusedLayer(Layer):
    def feed(self, residual: Tensor, attended: Tensor, slots: Tensor | None) -> Tensor:
        """The result may be in parts, `[tokens, parts, width]`, which the next norm adds up."""
        mlp, norm, out = self.mlp, self.mlp_norm, self.attention.out
        if isinstance(mlp, MLP) or not prefers_rows(residual, mlp.shape.per_token, mlp.gate_up[0]):
            return Layer.feed(self, residual, attended, slots)
        delta = out(Activation(attended, out.input_scale))
        router, shape = mlp.router, mlp.shape
        routing = router.weight, router.bias, slots, shape.per_token, shape.normalize
        matrices = *mlp.gate_up, *mlp.down
        return short_mixture(
            residual, delta, norm.weight, norm.eps, *routing, *matrices, shape.swiglu_limit
        )


def fuse(model: Decoder) -> Decoder:
    """Not for one rank's slice, whose norms also sum over the ranks."""
    layers = tuple(
        FusedLayer(layer.attention_norm, layer.attention, layer.mlp_norm, layer.mlp)
        for layer in model.layers
    )
    return replace(model, layers=layers)
