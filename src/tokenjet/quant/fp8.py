"""FP8 (e4m3) weights and activations, with scales per tensor, per row or per 128 × 128."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from tokenjet.core.errors import CheckpointError, SettingError
from tokenjet.kernels.gemm import dequantize
from tokenjet.kernels.gemm.linear import fp8_linear, fp8_linear_into
from tokenjet.kernels.launch import card, cdiv
from tokenjet.kernels.quantize import FP8, GROUP, emit, quantize
from tokenjet.quant.format import Activation, LinearFormat, empty_values, split_rows
from tokenjet.quant.plain import PlainPart
from tokenjet.quant.stored import Projection, Reader, Write


@dataclass(frozen=True, slots=True)
class Fp8Part(PlainPart):
    scale: Tensor  # float32 on the host: [1, rows or rows / 128, 1 or columns / 128]
    own_scale: bool  # other ranks have other values
    input_scale: float | None

    def row_scales(self, groups: int) -> Tensor:
        return _by_row(self.scale, self.weight.shape[0]).expand(-1, groups)

    def decode(self, reader: Reader, write: Write) -> None:
        scales, device = self.row_scales(self.scale.shape[1]), reader.device

        def widen(rows: slice, values: Tensor) -> None:
            write(rows, dequantize(values.to(device), scales[rows].to(device)))

        reader.stream(self.weight, widen)


@dataclass(frozen=True, slots=True)
class Fp8(LinearFormat):
    quantizes_inputs: ClassVar[bool] = True
    scale: Tensor  # [], [1, out] or [in / 128, out or out / 128]; experts lead with their number
    input_scale: Tensor | None  # [], or None to measure each input
    dtype: torch.dtype  # of the output

    @classmethod
    def holds(cls, reader: Reader, projection: Projection) -> bool:
        name = f"{projection.name}.weight"
        return not projection.stacked and name in reader and reader.find(name).dtype == FP8

    @classmethod
    def input_unit(cls, reader: Reader, name: str) -> int:
        scale = _scale_name(reader, name)
        shape = reader.find(scale).shape if scale in reader else ()
        return GROUP if len(shape) == 2 and shape[1] > 1 else 1

    @classmethod
    def find(cls, reader: Reader, projection: Projection) -> Fp8Part:
        name, rows, columns = projection.name, projection.rows, projection.columns
        weight = reader.find(f"{name}.weight", (rows, columns))
        scale = read_scale(reader, scale_name := _scale_name(reader, name))
        blocks = cdiv(rows, GROUP), cdiv(columns, GROUP)
        if scale.shape not in ((), (1,), (1, 1), (rows,), (rows, 1), blocks):
            raise CheckpointError(
                f"Tensor {scale_name} has shape {list(scale.shape)}. FP8 scales must be per "
                f"tensor, per row ([{rows}, 1]) or per block of 128 × 128 ({list(blocks)})."
            )
        scale, own = _cut_scale(scale if scale.dim() == 2 else scale.view(-1, 1), projection)
        weight = weight.cut(0, projection.outputs).cut(1, projection.inputs)
        return Fp8Part(projection, weight, scale, own, cls.find_input_scale(reader, name))

    @classmethod
    def find_input_scale(cls, reader: Reader, name: str) -> float | None:
        """Calibration leaves 0 on a layer that it never reached. That one measures its inputs."""
        stored = f"{name}.activation_scale"  # as in Mistral's files
        stored = stored if stored in reader else f"{name}.input_scale"
        return float(read_scale(reader, stored).max()) or None if stored in reader else None

    @classmethod
    def allocate(cls, reader: Reader, parts: Sequence[Fp8Part], experts: int) -> "Fp8":
        require_fp8(values := empty_values(reader, parts, experts, FP8))
        scale = torch.empty_like(_fuse_scales(parts, experts), device=reader.device)
        static = not experts and all(part.input_scale for part in parts)
        return cls(values, scale, scale.new_empty(()) if static else None, reader.dtype)

    def load(self, reader: Reader, parts: Sequence[Fp8Part]) -> None:
        self.scale.copy_(_fuse_scales(parts, len(self.values) if self.values.dim() == 3 else 0))
        if self.input_scale is not None:  # the parts share one input, so the widest range holds it
            self.input_scale.fill_(max(part.input_scale or 0 for part in parts))
        reader.copy_all([part.weight for part in parts], self.values.flatten(0, -2))

    @property
    def operands(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.values, self.scale, None

    @property
    def static_scale(self) -> Tensor | None:
        return self.input_scale

    def scale_for(self, rows: int) -> Tensor | None:
        if self.input_scale is not None:
            return self.input_scale
        by_blocks = self.scale.dim() == 2 and self.scale.shape[0] > 1
        groups = cdiv(self.values.shape[1], GROUP) if by_blocks else 1
        return self.scale.new_empty((groups, rows)).t()  # column-major, for cuBLASLt

    def apply(
        self, x: Activation, bias: Tensor | None, gated: bool, out_scale: Tensor | None
    ) -> Tensor:
        values, scale = self._quantized(x)
        return fp8_linear(
            values, self.values, scale, self.scale, bias, out_scale, gated, self.dtype
        )

    def apply_into(self, out: Tensor, x: Activation, bias: Tensor | None) -> None:
        values, scale = self._quantized(x)
        fp8_linear_into(out, values, self.values, scale, self.scale, bias)

    def _quantized(self, x: Activation) -> tuple[Tensor, Tensor]:
        if x.scale is not None:
            return x.values, x.scale
        scale = self.scale_for(x.values.shape[0])
        assert scale is not None
        return quantize(x.values, scale), scale


@dataclass(frozen=True, slots=True)
class OnlineFp8(Fp8):
    """Quantizes weights as they load, with a scale for each row."""

    @classmethod
    def allocate(cls, reader: Reader, parts: Sequence[PlainPart], experts: int) -> Fp8:
        require_fp8(values := empty_values(reader, parts, experts, FP8))
        shape = (*values.shape[:2], 1) if experts else (1, len(values))
        return cls(values, values.new_empty(shape, dtype=torch.float32), None, reader.dtype)

    def load(self, reader: Reader, parts: Sequence[PlainPart]) -> None:
        def write(out: Tensor, scales: Tensor, rows: slice, values: Tensor) -> None:
            out[rows] = emit(values.to(out.device), scales[rows], FP8)

        outs, scales = split_rows(self.values, parts), split_rows(self.scale.view(-1, 1), parts)
        for part, out, scale in zip(parts, outs, scales, strict=True):
            part.decode(reader, partial(write, out, scale))


def require_fp8(weight: Tensor) -> None:
    if weight.is_cuda and not card(weight).has_fp8:
        raise SettingError(
            f"{torch.cuda.get_device_name(weight.device)} has no FP8 arithmetic, which needs "
            "compute capability 8.9 or later. Use a 16-bit checkpoint and KV cache on this card."
        )


def read_scale(reader: Reader, name: str) -> Tensor:
    stored = reader.find(name)
    scale = stored.read().float()
    values = scale.numpy()  # whose calls cost less, for the many thousands that experts have
    usable = values.size and values.min() >= 0 and values.max() < math.inf
    if stored.dtype.itemsize == 1 or not usable:
        raise CheckpointError(
            f"Tensor {name} is not a usable scale: it must hold finite floats, none negative. "
            "Quantize the model again."
        )
    return scale


def _scale_name(reader: Reader, name: str) -> str:
    inverse = f"{name}.weight_scale_inv"  # despite its name, it multiplies too
    return inverse if inverse in reader else f"{name}.weight_scale"


def _by_row(scale: Tensor, rows: int) -> Tensor:
    by_blocks = len(scale) not in (1, rows)
    return scale.repeat_interleave(GROUP, 0)[:rows] if by_blocks else scale.expand(rows, -1)


def _cut_scale(scale: Tensor, projection: Projection) -> tuple[Tensor, bool]:
    """A rank's share of the scale, and whether that differs from the other ranks'."""
    dim, share = (1, projection.inputs) if projection.inputs else (0, projection.outputs)
    if share is None or scale.shape[dim] == 1:
        return scale, False
    scale, step = (scale, GROUP) if dim else (_by_row(scale, projection.rows), 1)
    if share.size % step:
        raise CheckpointError(
            f"Tensor {projection.name}.weight has scales by blocks, unlike the experts beside it, "
            "and cannot be split. Quantize them alike, or set tensor_parallel_size=1."
        )
    index = torch.arange(share.start // step, (share.start + share.size) // step)
    return scale.index_select(dim, index.clamp(max=scale.shape[dim] - 1)), True


def _fuse_scales(parts: Sequence[Fp8Part], experts: int) -> Tensor:
    """Keep each part's own scales, in the most compact form that the kernels take."""
    groups = max(part.scale.shape[1] for part in parts)
    whole_blocks = (part.scale.shape == (part.weight.shape[0] / GROUP, groups) for part in parts)
    if experts and all(whole_blocks):  # the same as below, without a scale for each row
        return torch.cat([part.scale for part in parts]).view(experts, -1, groups)
    by_row = torch.cat([part.row_scales(groups) for part in parts])
    if experts:
        by_row = by_row.view(experts, -1, groups)
        whole = all(part.weight.shape[0] % GROUP == 0 for part in parts)
        by_block = by_row[:, ::GROUP].contiguous()
        aligned = whole and torch.equal(by_block.repeat_interleave(GROUP, 1), by_row)
        return by_block if aligned else by_row
    # All ranks must end up with one form, so a rank's own values must not decide it.
    own = any(part.own_scale for part in parts)
    if groups == 1:
        return by_row[0, 0] if not own and (by_row == by_row[0, 0]).all() else by_row.t()
    if own and any(part.weight.shape[0] % GROUP for part in parts):
        return by_row.t()
    by_block = by_row[::GROUP].contiguous()
    aligned = torch.equal(by_block.repeat_interleave(GROUP, 0)[: len(by_row)], by_row)
    return (by_block if aligned else by_row).t()


FORMAT = Fp8
