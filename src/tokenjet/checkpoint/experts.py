"""Stack a layer's experts from any of the layouts that checkpoints use."""

import torch
from torch import Tensor

from tokenjet.checkpoint.linear import fill, find_projection, load_linear, require_fp8
from tokenjet.checkpoint.loader import Loader
from tokenjet.core.errors import CheckpointError
from tokenjet.core.shape import ExpertShape
from tokenjet.kernels import mxfp4
from tokenjet.kernels.quantize import FP8, emit
from tokenjet.layers.mlp import ExpertWeights, Mixture
from tokenjet.models.families import Traits


def _empty_plain(loader: Loader, count: int, rows: int, columns: int) -> ExpertWeights:
    """Room for experts that are stored unquantized."""
    if not loader.to_fp8:
        return ExpertWeights(loader.empty(count, rows, columns))
    weight = loader.empty(count, rows, columns, dtype=FP8)
    require_fp8(weight)
    return ExpertWeights(weight, loader.empty(count, rows, 1, dtype=torch.float32))


def _load_separate(
    loader: Loader, prefix: str, names: tuple[str, ...], count: int, rows: int, columns: int
) -> ExpertWeights:
    """A tensor for each expert and each of `names`, which have `rows` rows each."""
    parts = [
        find_projection(loader, f"{prefix}.{expert}.{name}", rows, columns)
        for expert in range(count)
        for name in names
    ]
    widths = [part.scale.shape[1] for part in parts if part.scale is not None]
    shape = count, len(names) * rows, columns
    measured = None
    if len(widths) == len(parts):
        scales = torch.cat([part.row_scales(max(widths)) for part in parts]).view(*shape[:2], -1)
        stack = ExpertWeights(loader.empty(*shape, dtype=FP8), scales.to(loader.device))
        require_fp8(stack.weight)
    else:
        stack = _empty_plain(loader, *shape)
        measured = None if stack.scales is None else stack.scales.view(-1, rows, 1)
    for i, (part, out) in enumerate(zip(parts, stack.weight.view(-1, rows, columns), strict=True)):
        fill(loader, part, out, None if measured is None else measured[i])
    return stack


def _gates_first(matrix: Tensor, alternating: bool) -> Tensor:
    return torch.cat((matrix[0::2], matrix[1::2])) if alternating else matrix


def _load_mxfp4(
    loader: Loader, name: str, count: int, rows: int, columns: int, alternating: bool
) -> ExpertWeights:
    blocks = loader.files.find(f"{name}_blocks", (count, rows, columns // 32, 16))
    exponents = loader.files.find(f"{name}_scales", (count, rows, columns // 32))
    if columns % 32 or rows % 16 or {blocks.dtype, exponents.dtype} != {torch.uint8}:
        raise CheckpointError(
            f"{name} is not valid MXFP4: its blocks and scales must be uint8, and the model's "
            "sizes multiples of 32. Quantize the model again."
        )
    packed = mxfp4.empty_packed(count, rows, columns, loader.device)

    def write(experts: slice, values: Tensor) -> None:
        powers = exponents.read(range(count)[experts]).to(loader.device)
        for i, pair in enumerate(zip(values.to(loader.device), powers, strict=True), experts.start):
            parts = mxfp4.pack(*(_gates_first(matrix, alternating) for matrix in pair))
            for out, part in zip(packed, parts, strict=True):
                out[i] = part

    loader.stream(blocks, write)
    return ExpertWeights(*packed)


def _load_stacked(
    loader: Loader, name: str, count: int, rows: int, columns: int, traits: Traits, gated: bool
) -> ExpertWeights:
    """One tensor for all experts."""
    transposed = traits.interleaved_experts
    alternating = transposed and gated
    packed = loader.shape.quantization == "mxfp4" and name not in loader.files
    if packed or f"{name}_blocks" in loader.files:
        stack = _load_mxfp4(loader, name, count, rows, columns, alternating)
    else:
        stored = loader.find_plain(
            name, count, *((columns, rows) if transposed else (rows, columns))
        )
        weight, scales, _, _ = stack = _empty_plain(loader, count, rows, columns)

        def write(experts: slice, values: Tensor) -> None:
            for i, matrix in enumerate(values.to(loader.device), experts.start):
                matrix = _gates_first(matrix.t() if transposed else matrix, alternating)
                weight[i] = emit(matrix, None if scales is None else scales[i], weight.dtype)

        loader.stream(stored, write)
    if not traits.interleaved_experts:
        return stack
    bias = _gates_first(loader.find_plain(f"{name}_bias", count, rows).read().t(), alternating).t()
    return stack._replace(bias=bias.contiguous().to(loader.device, loader.dtype))


def load_mixture(loader: Loader, layer: str, shape: ExpertShape, traits: Traits) -> Mixture:
    count, hidden, inner = shape.count, loader.shape.hidden_size, shape.inner_size
    names = Traits() if f"{layer}.mlp.gate.weight" in loader.files else traits
    router = load_linear(
        loader,
        {f"{layer}.{names.router}": count},
        hidden,
        bias=traits.router_bias,
        keep_precision=True,
    )
    prefix = f"{layer}.{names.experts}"
    if traits.interleaved_experts or f"{prefix}.gate_up_proj" in loader.files:
        up = _load_stacked(loader, f"{prefix}.gate_up_proj", count, 2 * inner, hidden, traits, True)
        down = _load_stacked(loader, f"{prefix}.down_proj", count, hidden, inner, traits, False)
    else:
        up = _load_separate(loader, prefix, traits.expert_parts[:2], count, inner, hidden)
        down = _load_separate(loader, prefix, traits.expert_parts[2:], count, hidden, inner)
    return Mixture(shape, router, up, down)
