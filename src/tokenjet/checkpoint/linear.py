"""Fuse stored projections into one `Linear`, whatever their precision and scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenjet.checkpoint.files import Stored
from tokenjet.checkpoint.loader import Loader
from tokenjet.core.errors import CheckpointError, SettingError
from tokenjet.kernels.gemm import dequantize
from tokenjet.kernels.launch import card, cdiv
from tokenjet.kernels.quantize import FP8, GROUP, emit
from tokenjet.layers.linear import Linear


@dataclass(frozen=True, slots=True)
class Projection:
    """One stored matrix. Its dtype and scales say whether it is quantized, never its name."""

    weight: Stored
    scale: Tensor | None = None  # float32 on the host: [1, rows or rows / 128, 1 or columns / 128]
    input_scale: float | None = None

    @property
    def rows(self) -> int:
        return self.weight.shape[0]

    def row_scales(self, groups: int) -> Tensor:
        """The scale, spread to `[rows, groups]`."""
        assert self.scale is not None
        by_blocks = len(self.scale) not in (1, self.rows)
        scale = self.scale.repeat_interleave(GROUP, 0)[: self.rows] if by_blocks else self.scale
        return scale.expand(self.rows, groups)


def read_scale(stored: Stored) -> Tensor:
    scale = stored.read().float()
    if stored.dtype.itemsize == 1 or not (
        scale.numel() and (scale.isfinite() & (scale >= 0)).all()
    ):
        raise CheckpointError(
            f"Tensor {stored.name} is not a usable scale: it must hold finite floats, none "
            "negative. Quantize the model again."
        )
    return scale


def find_projection(loader: Loader, name: str, rows: int, columns: int) -> Projection:
    files = loader.files
    weight = files.find(f"{name}.weight", (rows, columns))
    if weight.dtype != FP8:
        return Projection(loader.find_plain(weight.name, rows, columns))
    # Despite its name, weight_scale_inv multiplies too.
    stored = files.first(f"{name}.weight_scale_inv") or files.find(f"{name}.weight_scale")
    blocks = cdiv(rows, GROUP), cdiv(columns, GROUP)
    if stored.shape not in ((), (1,), (1, 1), (rows,), (rows, 1), blocks):
        raise CheckpointError(
            f"Tensor {stored.name} has shape {list(stored.shape)}. FP8 scales must be per tensor, "
            f"per row ([{rows}, 1]) or per block of 128 × 128 ({list(blocks)})."
        )
    scale = read_scale(stored)
    static = files.first(f"{name}.input_scale")
    # Calibration leaves 0 on a layer that it never reached. Such a layer measures its inputs.
    input_scale = None if static is None else float(read_scale(static).max()) or None
    return Projection(weight, scale if scale.dim() == 2 else scale.view(-1, 1), input_scale)


def require_fp8(weight: Tensor) -> None:
    if weight.is_cuda and not card(weight).has_fp8:
        raise SettingError(
            f"{torch.cuda.get_device_name(weight.device)} has no FP8 arithmetic, which needs "
            "compute capability 8.9 or later. Use a 16-bit checkpoint and KV cache on this card."
        )


def fill(loader: Loader, part: Projection, out: Tensor, out_scales: Tensor | None) -> None:
    """Stream `part` into `out`. With `out_scales [rows, 1]`, quantize it on the way."""
    if out_scales is None and (part.scale is None or out.dtype == FP8):
        loader.copy(part.weight, out)
        return
    scales = None if part.scale is None else part.row_scales(part.scale.shape[1])

    def write(rows: slice, values: Tensor) -> None:
        values = values.to(out.device)
        values = dequantize(values, None if scales is None else scales[rows].to(out.device))
        out[rows] = emit(values, None if out_scales is None else out_scales[rows], out.dtype)

    loader.stream(part.weight, write)


def _fuse_scales(parts: list[Projection]) -> Tensor:
    """Keep each part's own scales, in the most compact form that `scaled_mm` takes."""
    scales = [part.scale for part in parts if part.scale is not None]
    groups = max(scale.shape[1] for scale in scales)
    by_row = torch.cat([part.row_scales(groups) for part in parts])
    if groups == 1:
        return by_row[0, 0] if (by_row == by_row[0, 0]).all() else by_row.t()
    by_block = by_row[::GROUP].contiguous()
    aligned = torch.equal(by_block.repeat_interleave(GROUP, 0)[: len(by_row)], by_row)
    return (by_block if aligned else by_row).t()


def load_linear(
    loader: Loader,
    names: dict[str, int],
    columns: int,
    *,
    bias: bool = False,
    gated: bool = False,
    keep_precision: bool = False,
) -> Linear:
    """Stack the projections `names`, each with its number of rows.

    If only some are stored in FP8, or with `keep_precision`, those are dequantized.
    """
    parts = [find_projection(loader, name, rows, columns) for name, rows in names.items()]
    sizes = list(names.values())
    stored_fp8 = all(part.scale is not None for part in parts) and not keep_precision
    quantize = loader.to_fp8 and not stored_fp8 and not keep_precision
    weight = loader.empty(sum(sizes), columns, dtype=FP8 if stored_fp8 or quantize else None)
    weight_scale = input_scale = None
    row_scales: list[Tensor | None] = [None] * len(parts)
    if weight.dtype == FP8:
        require_fp8(weight)
    if quantize:
        weight_scale = loader.empty(1, sum(sizes), dtype=torch.float32)
        row_scales = list(weight_scale.t().split(sizes))
    elif stored_fp8:
        weight_scale = _fuse_scales(parts).to(loader.device, copy=True)
        statics = [part.input_scale for part in parts if part.input_scale is not None]
        if len(statics) == len(parts):  # the parts share one input, so the largest range holds it
            input_scale = weight_scale.new_tensor(max(statics))
    for part, out, out_scales in zip(parts, weight.split(sizes), row_scales, strict=True):
        fill(loader, part, out, out_scales)
    biases = loader.empty(sum(sizes)) if bias else None
    if biases is not None:
        for name, out in zip(names, biases.split(sizes), strict=True):
            loader.copy(loader.find_plain(f"{name}.bias", len(out)), out)
    return Linear(weight, biases, loader.dtype, gated, weight_scale, input_scale)
