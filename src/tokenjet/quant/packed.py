"""What the formats of 4 and 8 bits share: all are repacked into the layout of `kernels.packed`."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.core.errors import CheckpointError
from tokenjet.kernels.launch import cdiv
from tokenjet.kernels.packed.layout import CHUNK, Matrix, code_values
from tokenjet.kernels.packed.linear import packed_linear, packed_linear_into
from tokenjet.kernels.quantize import quantize
from tokenjet.quant.format import Activation, LinearFormat
from tokenjet.quant.plain import PlainPart
from tokenjet.quant.stored import Projection, Reader, Share, Stored, Write, scaled

Sizes = tuple[int, ...]
Unpack = Callable[[slice], Tensor]  # unsigned codes `[rows, columns]`, for whole runs of 8 rows

SMALLEST_GROUP = 16
_RAGGED_GROUP = 32  # where groups differ in size, each is padded to a multiple of it
_SLAB = 1 << 26  # weights that a thread holds unpacked at a time
_READ_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class PackedPart(PlainPart):
    """`weight` holds the codes of the whole projection, as stored."""

    bits: int
    # Brings shares of the rows and columns to the device, packed. They start at multiples of 8.
    read_codes: Callable[[Share, Share | None, torch.device], Unpack]
    read_scales: Callable[[torch.device], Tensor]  # float32 [all rows or 1, groups]
    read_zeros: Callable[[torch.device], Tensor] | None  # the same; None if symmetric
    group: int
    g_idx: Tensor | None = None  # each input's group, unless they come in order
    floating: bool = False

    def groups_of_inputs(self, share: Share | None) -> Tensor:
        columns, share = self.projection.columns, share or Share(0, self.projection.columns)
        inputs = torch.arange(share.start, share.start + share.size).clamp_(max=columns - 1)
        return inputs // self.group if self.g_idx is None else self.g_idx[inputs]

    def slabs(self, device: torch.device, write: Callable[..., object]) -> None:
        """Call `write(first, codes, scales, zeros)` for each run of this rank's rows."""
        projection = self.projection
        own = projection.outputs or Share(0, projection.rows)
        scales = self.read_scales(device).expand(projection.rows, -1)
        zeros = (
            self.read_zeros(device) if self.read_zeros else scales.new_full((), 2**self.bits / 2)
        ).expand_as(scales)
        if (beyond := own.start + own.size - projection.rows) > 0:
            scales, zeros = (F.pad(terms, (0, 0, 0, beyond)) for terms in (scales, zeros))
        base, step = own.start // 8 * 8, max(_SLAB // projection.shape[1], 1)
        around = Share(base, cdiv(own.start % 8 + own.size, 8) * 8)
        unpack = self.read_codes(around, projection.inputs, device)
        for first in range(0, own.size, step):
            start, count = own.start + first, min(step, own.size - first)
            codes = unpack(slice(start // 8 * 8 - base, cdiv(start + count, 8) * 8 - base))
            codes = codes[start % 8 : start % 8 + count, : projection.shape[1]]
            write(first, codes, scales[start : start + count], zeros[start : start + count])

    def decode(self, reader: Reader, write: Write) -> None:
        def widen(first: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
            groups = self.groups_of_inputs(self.projection.inputs).to(codes.device)
            values = code_values(codes) if self.floating else codes - zeros[:, groups]
            write(slice(first, first + len(codes)), values * scales[:, groups])

        reader.later(partial(self.slabs, reader.device, widen))

    @property
    def widest_group(self) -> int:
        """The largest group of the packed layout that serves on every rank."""
        share = self.projection.inputs
        if self.g_idx is None:
            whole = self.group >= self.projection.columns
            return CHUNK if whole else math.gcd(CHUNK, self.group, share.size if share else 0)
        sizes = self.g_idx.bincount()[:-1].tolist()
        return _RAGGED_GROUP if share else max(math.gcd(CHUNK, *sizes), _RAGGED_GROUP)

    def width(self, group: int) -> int:
        """Its packed columns, on the rank that has the most."""
        if self.g_idx is None:
            return self.projection.shape[1]
        size = self.projection.shape[1]
        shares = (Share(start, size) for start in range(0, self.projection.columns, size))
        sizes = (self.groups_of_inputs(share).bincount() for share in shares)
        return max(int((each + -each % group).sum()) for each in sizes)

    def arrange(
        self, group: int, width: int, device: torch.device
    ) -> tuple[Tensor | None, Tensor | slice]:
        """Each packed column's input, or -1 for padding; and each packed group's stored group."""
        share = self.projection.inputs
        start = share.start if share else 0
        if self.g_idx is None and group == self.group and start + width <= self.projection.columns:
            return None, slice(start // group, (start + width) // group)
        groups = self.groups_of_inputs(share)
        if self.g_idx is None:
            firsts = torch.arange(0, width, group).clamp_(max=len(groups) - 1)
            return None, groups[firsts].to(device)
        ordered, inputs = groups.sort(stable=True)
        padding = -groups.bincount() % group
        places = torch.arange(len(groups)) + (padding.cumsum(0) - padding)[ordered]
        order = torch.full((width,), -1).index_copy_(0, places, inputs)
        return order.to(device), groups[order[::group]].to(device)


@dataclass(frozen=True, slots=True)
class Packed(LinearFormat):
    """Parts that differ in bits, group or symmetry are held in a form that suits them all."""

    floating: ClassVar[bool] = False
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None

    @classmethod
    def fuses(cls, parts: Sequence[PackedPart], experts: int) -> bool:
        each = len(parts) // (experts or 1)
        orders = [(part.g_idx, parts[i - i % each].g_idx) for i, part in enumerate(parts)]
        alike = all(a is b or (a is not None and b is not None and a.equal(b)) for a, b in orders)
        tiled = sum(part.projection.shape[0] for part in parts[:each]) % 16 == 0
        return alike and tiled and min(part.widest_group for part in parts) >= SMALLEST_GROUP

    @classmethod
    def allocate(cls, reader: Reader, parts: Sequence[PackedPart], experts: int) -> Packed:
        lead = (experts,) if experts else ()
        tiles = sum(part.projection.shape[0] for part in parts) // (experts or 1) // 16
        group, planes = min(part.widest_group for part in parts), max(p.bits for p in parts) // 4
        chunks = cdiv(max(part.width(group) for part in parts), CHUNK)
        empty = partial(torch.empty, device=reader.device)
        scales = empty((*lead, tiles, chunks * CHUNK // group, 16), dtype=reader.dtype)
        symmetric = all(part.read_zeros is None and part.bits == 4 * planes for part in parts)
        order = None
        if any(part.g_idx is not None for part in parts):  # warm-up may read it before it is loaded
            order = empty((*lead, chunks * CHUNK), dtype=torch.int32).zero_()
        codes = empty((*lead, tiles, chunks, planes, 16, 32), dtype=torch.int16)
        return cls(codes, scales, None if symmetric else torch.empty_like(scales), order)

    def load(self, reader: Reader, parts: Sequence[PackedPart]) -> None:
        matrix, first = self.matrix, 0
        for part in parts:
            expert, row = divmod(first, matrix.rows)
            own = matrix.of(expert) if self.values.dim() == 6 else matrix
            _check_room(own, part)
            reader.later(partial(_repack, own, row, part))
            first += part.projection.shape[0]

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.values, self.scales, self.zeros, self.order, self.floating)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.rows, CHUNK * self.matrix.chunks

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.values, self.scales, self.zeros

    def apply(
        self, x: Activation, bias: Tensor | None, gated: bool, out_scale: Tensor | None
    ) -> Tensor:
        y = packed_linear(self.matrix.gather(x.values), *self.operands, self.floating, bias, gated)
        return y if out_scale is None else quantize(y, out_scale)

    def apply_into(self, out: Tensor, x: Activation, bias: Tensor | None) -> None:
        packed_linear_into(out, self.matrix.gather(x.values), *self.operands, self.floating, bias)


@dataclass(frozen=True, slots=True)
class Qweight(Packed):
    """AWQ and GPTQ, which give their tensors the same names."""

    @classmethod
    def holds(cls, reader: Reader, projection: Projection) -> bool:
        return f"{projection.name}.qweight" in reader

    @classmethod
    def input_unit(cls, reader: Reader, name: str) -> int:
        stored = (reader.find(f"{name}.{part}") for part in ("qweight", "qzeros", "scales"))
        return cls.unit_of(*((*each.shape, 1, 1) for each in stored))  # `find` names a bad shape

    @staticmethod
    @abstractmethod
    def unit_of(words: Sizes, zeros: Sizes, scales: Sizes) -> int:
        """The `input_unit` of tensors with these shapes."""


def _check_room(matrix: Matrix, part: PackedPart) -> None:
    zeros = matrix.zeros is not None or (part.read_zeros is None and part.bits == 4 * matrix.planes)
    order = matrix.order is not None or part.g_idx is None
    groups = matrix.group <= part.widest_group and part.width(matrix.group) <= CHUNK * matrix.chunks
    if not (zeros and order and groups and part.bits <= 4 * matrix.planes):
        raise CheckpointError(
            f"{part.projection.name} is not quantized as the weights that it replaces are. "
            "Quantize it with the same settings, or start a new engine on it."
        )


def _repack(matrix: Matrix, row: int, part: PackedPart) -> None:
    device, width = matrix.codes.device, CHUNK * matrix.chunks
    order, groups = part.arrange(matrix.group, width, device)
    if matrix.order is not None:
        inputs = part.projection.shape[1]
        order = torch.arange(width, device=device) if order is None else order
        order = order.where(order < inputs, -1)
        matrix.order.copy_(order.clamp(min=0))

    def write(first: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
        scales, zeros = scales[:, groups], zeros[:, groups]
        if order is not None:  # padding takes some input, so its weight must be zero
            nothing = zeros.byte().repeat_interleave(matrix.group, 1)
            codes = codes[:, order].where(order >= 0, nothing)
        elif codes.shape[1] < width:
            codes = F.pad(codes, (0, width - codes.shape[1]))
        matrix.put(row + first, codes.contiguous(), scales, zeros)

    part.slabs(device, write)


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    """The fields of each word along the rows, from the lowest, as uint8."""
    octets = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


def read_block(
    stored: Stored, rows: Share | None, columns: Share | None, device: torch.device
) -> Tensor:
    """A share of both dimensions, with zeros past their ends."""
    (height, width), rows = stored.shape, rows or Share(0, stored.shape[0])
    own = stored.cut(1, None if columns == Share(0, width) else columns)
    block = torch.zeros((rows.size, own.shape[1]), dtype=stored.dtype, device=device)
    # Through one small buffer, since fresh host memory takes longer to map than to fill.
    size = min(block.nbytes, _READ_BYTES)
    buffer = torch.empty(size, dtype=torch.uint8, pin_memory=block.is_cuda)
    step, end = max(_READ_BYTES // block[0].nbytes, 1), min(rows.start + rows.size, height)
    for first in range(rows.start, end, step):
        values = own.read(range(first, min(first + step, end)), buffer)
        block[first - rows.start :][: len(values)].copy_(values)  # blocks, so the buffer is free
    return block


def read_by_row(
    stored: Stored, bits: int, rows: Share, columns: Share | None, device: torch.device
) -> Unpack:
    """Codes that are stored `[out, in]`, with neighbouring inputs in one element."""
    own = read_block(stored, rows, scaled(columns, bits, 8 * stored.dtype.itemsize), device)
    return lambda some: unpack_bits(own[some], bits)


def find_typed(
    reader: Reader, name: str, dtype: torch.dtype | None, shape: tuple[int, ...] | None = None
) -> Stored:
    """A tensor of `dtype`, or of any floats for None."""
    stored = reader.find(name, shape)
    if not (stored.dtype == dtype if dtype else stored.dtype.is_floating_point):
        raise CheckpointError(
            f"Tensor {name} is stored as {stored.dtype}, but its quantization calls for "
            f"{dtype or 'floats'}. Check that the config and the weights belong together."
        )
    return stored


def read_finite(name: str, stored: Stored, device: torch.device) -> Tensor:
    scales = stored.read().to(device).float()
    if not scales.isfinite().all():
        raise CheckpointError(f"Tensor {name} has scales that are not finite. Quantize it again.")
    return scales


def group_size(projection: Projection, name: str, groups: int) -> int:
    if not groups or projection.columns % groups:
        raise CheckpointError(
            f"Tensor {name} has {groups} groups, which do not divide the {projection.columns} "
            "inputs. Check that the config and the weights belong together."
        )
    return projection.columns // groups


def group_unit(columns: int, groups: int) -> int:
    """An `input_unit` that keeps whole groups on a rank, as far as the layout gains by it."""
    return math.gcd(CHUNK, columns // groups) if groups > 1 and columns % groups == 0 else 1


def read_g_idx(
    reader: Reader, name: str, columns: int, groups: int
) -> tuple[int, Tensor | None] | None:
    """The size of a group, and each input's group unless they come in order, if the file says."""
    if name not in reader:
        return None
    g_idx = reader.find(name, (columns,)).read().long()
    least, most = map(int, g_idx.aminmax())
    if least == most <= 0:  # never filled in, as compressed-tensors takes -1 to mean
        return None
    if least < 0 or most >= groups:
        raise CheckpointError(f"Tensor {name} names groups that have no scale. Quantize it again.")
    size = max(int((g_idx == 0).sum()), 1)
    return size, None if g_idx.equal(torch.arange(columns) // size) else g_idx
