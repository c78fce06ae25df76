"""Which models can give a token the same bits in any step, and a dense one that does on the CPU.

On a GPU the ops see to that, under `ops.invariance`. The CPU's libraries choose their order of
summing by shape, and round the tail of a loop in another way than its body. So every product here
has one shape, and all else that rounds takes one token at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.core.errors import SettingError
from tokenjet.core.settings import EngineSettings
from tokenjet.core.spec import AttentionSpec, DeltaNetSpec, ModelSpec
from tokenjet.kernels.attention.reference import attend_sequence
from tokenjet.kernels.cpu.matmul import widened_product
from tokenjet.kernels.geglu import geglu
from tokenjet.kernels.rescale import soft_cap
from tokenjet.kernels.rope_cache import rope_cache
from tokenjet.layers.attention import Attention, Batch
from tokenjet.layers.linear import Linear
from tokenjet.layers.mlp import GeluMLP
from tokenjet.layers.norm import Norm
from tokenjet.layers.paged import AttentionWork, LayerCache, PagedBatch
from tokenjet.model.decoder import Decoder, Layer
from tokenjet.quant.format import Activation
from tokenjet.quant.plain import Plain

_TILE_ROWS = 16


def require_invariance(
    spec: ModelSpec, settings: EngineSettings, device: torch.device, max_len: int
) -> None:
    mixers = {type(layer.mixer) for layer in spec.layers}
    short = spec.short_context(max_len)
    drafts = (settings.speculative_config or {}).get("num_speculative_tokens")
    varying: dict[str, object] = {
        "pooling": spec.pooling,
        "tensor_parallel_size above 1": settings.tensor_parallel_size > 1,
        f"longrope and a max_model_len above {short}": short,
        "drafts on recurrent layers": drafts and DeltaNetSpec in mixers,
    }
    if device.type == "cpu":
        varying |= {
            "experts on the CPU": spec.has_experts,
            "recurrent layers or latent attention on the CPU": mixers != {AttentionSpec},
            "per-layer embeddings on the CPU": spec.layer_input_size,
            "quantized weights on the CPU": spec.quantization or settings.quantization,
            "enable_lora on the CPU": settings.enable_lora,
        }
    if found := [name for name, present in varying.items() if present]:
        raise SettingError(
            f"batch_invariant is not supported with {', or with '.join(found)}: an answer's "
            "rounding would depend on its batch. Leave it out, and unset VLLM_BATCH_INVARIANT.",
            "batch_invariant",
        )


def make_invariant(model: Decoder) -> Decoder:
    """The same model on the same tensors, which must hold their values."""
    converted: Decoder = _convert(model)
    return converted


@dataclass(frozen=True, slots=True)
class _Tiled(Plain):
    tile_rows: int

    @staticmethod
    def of(values: Tensor) -> "_Tiled":
        """If this CPU's library treats a tile's rows unequally, a tile is one row."""
        row = torch.randn(values.shape[1], generator=torch.Generator().manual_seed(0))
        y = widened_product(row.repeat(_TILE_ROWS, 1), values, None)
        return _Tiled(values, _TILE_ROWS if (y == y[0]).all() else 1)

    def apply(
        self, x: Activation, bias: Tensor | None, gated: bool, out_scale: Tensor | None
    ) -> Tensor:
        inputs, size = x.values, self.tile_rows
        tiles = (F.pad(tile, (0, 0, 0, size - len(tile))) for tile in inputs.split(size))
        y = torch.cat([widened_product(tile, self.values, None) for tile in tiles])[: len(inputs)]
        if bias is not None:
            y += bias
        if gated:
            gates, ups = y.chunk(2, 1)
            y = torch.stack([F.silu(gate) for gate in gates]).mul_(ups)
        return y.to(inputs.dtype)


@dataclass(frozen=True, slots=True)
class _Norm(Norm):
    inner: Norm

    def __call__(self, residual: Tensor, delta: Tensor | None, into: Linear | None) -> Activation:
        deltas = [None] * len(residual) if delta is None else delta.split(1)
        pairs = zip(residual.split(1), deltas, strict=True)
        return Activation(torch.cat([self.inner(x, added, None).values for x, added in pairs]))


@dataclass(frozen=True, slots=True)
class _GeluMLP(GeluMLP):
    def apply(self, x: Activation) -> Tensor:
        halves = (row.chunk(2, 1) for row in self.gate_up(x).split(1))
        return self.down(Activation(torch.cat([geglu(gate, up, None) for gate, up in halves])))


@dataclass(frozen=True, slots=True)
class _Layer(Layer):
    def mix(self, residual: Tensor, delta: Tensor | None, batch: Batch) -> Tensor:
        return Layer.mix(self, residual, delta, _Batch(**_parts(batch)))


@dataclass(frozen=True, slots=True)
class _Decoder(Decoder):
    def head(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(Activation(hidden)).mul_(self.spec.logits_scale)
        if self.spec.logits_cap:
            for row in logits.split(1):
                soft_cap(row, self.spec.logits_cap)
        return logits


@dataclass(frozen=True, slots=True)
class _Batch(PagedBatch):
    def attend(self, layer: Attention, qkv: Tensor, out_scale: Tensor | None) -> Tensor:
        cache = self.caches[layer.index]
        assert isinstance(cache, LayerCache)
        pages, slots = cache.pages, self.group_slots[cache.group]
        norms, scales = (layer.q_norm, layer.k_norm, layer.norm_eps), (layer.k_scale, layer.v_scale)
        turning = layer.cos_sin, *norms, *scales, layer.q_scales, layer.v_norm, layer.shares_cache
        tokens = list(_tokens(self.work[cache.shape]))
        for own, _, _ in tokens:
            rope_cache(qkv[own], pages, self.positions[own], slots[own], *turning)
        out = qkv.new_zeros((len(qkv), layer.num_heads * layer.head_size))
        terms = layer.sinks, None, layer.window, layer.scale, *scales
        for own, row, length in tokens:
            attend_sequence(qkv[own].clone(), pages, cache.tables[row], length, out[own], *terms)
        return out


def _tokens(work: AttentionWork) -> Iterator[tuple[slice, int, int]]:
    """For each token: its place in the step, its request's row, and the length up to it."""
    if work.decode_lengths is not None:
        decodes = zip(work.rows.tolist(), work.decode_lengths.tolist(), strict=True)
        for index, (row, length) in enumerate(decodes):
            if length:
                yield slice(index, index + 1), row, length
    for first, count, length, row in [] if work.tiles is None else work.tiles.tolist():
        for index in range(first, first + count):
            yield slice(index, index + 1), row, length - (first + count - 1 - index)


def _parts(whole: Any) -> dict[str, Any]:
    return {field.name: getattr(whole, field.name) for field in fields(whole)}


def _convert(part: Any) -> Any:
    if isinstance(part, Linear):
        return replace(part, weight=_Tiled.of(part.weight.values))
    if isinstance(part, Norm):
        return _Norm(part.weight, part.eps, part)
    if isinstance(part, tuple):
        return tuple(map(_convert, part))
    if not is_dataclass(part) or isinstance(part, ModelSpec):
        return part
    kinds: dict[type, type] = {Decoder: _Decoder, Layer: _Layer, GeluMLP: _GeluMLP}
    converted = {name: _convert(value) for name, value in _parts(part).items()}
    return kinds.get(type(part), type(part))(**converted)
