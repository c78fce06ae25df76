"""Fuse stored projections into one layer, in the format that the config declares for them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenjet.checkpoint.loader import Loader
from tokenjet.core.errors import SettingError
from tokenjet.layers.linear import Linear
from tokenjet.layers.moe import Experts
from tokenjet.quant import find_format
from tokenjet.quant.format import LinearFormat, WeightFormat
from tokenjet.quant.fp8 import OnlineFp8
from tokenjet.quant.packed import SMALLEST_GROUP, Packed
from tokenjet.quant.plain import Plain
from tokenjet.quant.stored import Projection


def input_unit(loader: Loader, name: str) -> int:
    return stored_format(loader, Projection(name, 0, 0)).input_unit(loader, name)


def check_split(loader: Loader, out: Projection, rank_counts: list[int]) -> None:
    """Ranks take the inputs of a mixer's `out` by heads, which cannot be padded to whole blocks."""
    ranks, unit = loader.shard.ranks, input_unit(loader, out.name)
    if issubclass(stored_format(loader, out), Packed):
        unit = min(unit, SMALLEST_GROUP)  # ranks that share a group each keep its scale
    if ranks > 1 and out.columns % (ranks * unit):
        fitting = [n for n in rank_counts if n == 1 or out.columns % (n * unit) == 0]
        raise SettingError(
            f"tensor_parallel_size={ranks} would split the {out.columns} inputs of {out.name} "
            f"inside their quantized blocks of {unit}. Use one of {fitting}."
        )


def stored_format(loader: Loader, projection: Projection) -> type[WeightFormat]:
    """Its tensors tell the file's formats apart, since a config may name it in other words."""
    names = loader.spec.format_of(projection.name), *(r.format for r in loader.spec.quantization)
    formats = (find_format(name) for name in dict.fromkeys(names) if name != "plain")
    return next((each for each in formats if each.holds(loader, projection)), Plain)


def _load(
    loader: Loader, projections: Sequence[Projection], experts: int = 0, plain: bool = False
) -> WeightFormat:
    """Parts that differ in format are decoded, and so are those that must be `plain`."""
    formats = [stored_format(loader, projection) for projection in projections]
    parts = [stored.find(loader, p) for stored, p in zip(formats, projections, strict=True)]
    kept = len(set(formats)) == 1 and not plain and formats[0].fuses(parts, experts)
    chosen = formats[0] if kept else Plain
    if chosen is Plain and loader.to_fp8 and not plain:
        chosen = OnlineFp8
    room = chosen.allocate(loader, parts, experts)
    weight = loader.place(projections[0].name, room)
    loader.load(weight, parts)
    return weight


def load_gain(loader: Loader, name: str, size: int, offset: float) -> Tensor:
    """A norm's weight plus `offset`. 16 bits would round most of a small weight away."""
    if not offset:
        return loader.tensor(f"{name}.weight", size)
    gain = torch.empty(size, dtype=torch.float32, device=loader.device)
    stored = loader.find_plain(f"{name}.weight", size)
    loader.stream(stored, lambda rows, values: gain[rows].copy_(values.float() + offset))
    return gain


def load_linear(
    loader: Loader, *parts: Projection, bias: bool = False, gated: bool = False, plain: bool = False
) -> Linear:
    weight, biases = _load(loader, parts, plain=plain), None
    assert isinstance(weight, LinearFormat)
    if bias:
        sizes = [part.shape[0] for part in parts]
        biases = loader.empty(sum(sizes))
        for part, out in zip(parts, biases.split(sizes), strict=True):
            share = loader.shard.once(part.rows) if part.inputs else part.outputs
            loader.copy(loader.find_plain(f"{part.name}.bias", part.rows).cut(0, share), out)
    return Linear(weight, biases, gated, parts)


def load_experts(loader: Loader, parts: Sequence[Projection], count: int, bias: bool) -> Experts:
    """`parts` are each expert's in turn, or one stack, which alone can have a `bias`."""
    weight, stack = _load(loader, parts, count), parts[0]
    if not bias:
        return Experts(weight, None)
    if stack.inputs:
        stack = replace(stack, outputs=loader.shard.once(stack.rows))
    stored = stack.cut_outputs(loader.find_plain(f"{stack.name}_bias", count, stack.rows), 1)
    biases = stack.gates_first(stored.read().t()).t().contiguous()
    return Experts(weight, biases.to(loader.device, loader.dtype))
