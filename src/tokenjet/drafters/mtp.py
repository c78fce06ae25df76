"""Drafts from the multi-token prediction (MTP) head that a checkpoint was trained with.

It is one more layer of the model's own kind, over its final hidden states, and shares its
embeddings and its last projection.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from tokenjet.checkpoint import Loader
from tokenjet.checkpoint.build import build_layers
from tokenjet.checkpoint.weights import load_gain, load_linear
from tokenjet.core.errors import SettingError
from tokenjet.core.spec import DeltaNetSpec
from tokenjet.drafters.base import Placed, Sizes, StepView, beside
from tokenjet.drafters.head import Head
from tokenjet.kernels.heads import join_pairs
from tokenjet.layers.norm import Norm
from tokenjet.model.decoder import Decoder
from tokenjet.quant.format import Activation
from tokenjet.quant.stored import Projection


class _Names(NamedTuple):
    layer: str
    projection: str
    token_norm: str
    feature_norm: str
    norm: str


def find_head(loader: Loader) -> _Names | None:
    """As Qwen stores it, or as DeepSeek and GLM do: behind the model's last layer."""
    last = f"model.layers.{len(loader.spec.layers)}"
    qwen = "layers.0", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    deepseek = "eh_proj", "enorm", "hnorm", "shared_head.norm"
    for names in (
        _Names(*(f"mtp.{name}" for name in qwen)),
        _Names(last, *(f"{last}.{name}" for name in deepseek)),
    ):
        if f"{names.token_norm}.weight" in loader:
            return names
    return None


class Mtp(Head):
    reads_hidden = True

    def __init__(self, loader: Loader, sizes: Sizes) -> None:
        super().__init__(loader, sizes)
        spec, names, width = loader.spec, find_head(loader), loader.spec.hidden_size
        if names is None:
            raise SettingError(
                "speculative_config's method is mtp, but the checkpoint has no MTP head: no "
                f"tensors under mtp or model.layers.{len(spec.layers)}. Use a checkpoint that kept "
                "its head, another method, or leave it out."
            )
        like = [layer for layer in spec.layers if not isinstance(layer.mixer, DeltaNetSpec)][-1]
        own = replace(like, name=names.layer, mlp=spec.layers[-1].mlp)
        (layer,) = build_layers(loader, (own,), sizes.max_len)
        self._layer = replace(layer, mixer=beside(layer.mixer, spec))
        self.mixers = (self._layer.mixer,)
        self._projection = load_linear(loader, Projection(names.projection, width, 2 * width))

        def gain(name: str) -> Tensor:
            return load_gain(loader, name, width, spec.norm.offset)

        self._gains = gain(names.token_norm), gain(names.feature_norm)
        self._norm = Norm(gain(names.norm), spec.norm.eps)

    def weights(self, target: Decoder) -> object:
        return self._layer, self._projection, target.lm_head

    def read(self, states: Tensor) -> Tensor:
        return states

    def mix(self, pairs: Placed, features: Tensor) -> tuple[Tensor, Tensor]:
        joined = join_pairs(pairs.found, features, *self._gains, self._norm.eps)
        residual = self._projection(Activation(joined))
        return residual, self._layer.mix(residual, None, pairs.batch)

    def finish(
        self, view: StepView, pairs: Placed, residual: Tensor, mixed: Tensor
    ) -> tuple[Tensor, Tensor]:
        delta = self._layer.feed(residual, mixed, pairs.batch.slots)
        hidden = self._norm(residual, delta, None).values
        return hidden, view.target.head(hidden)
