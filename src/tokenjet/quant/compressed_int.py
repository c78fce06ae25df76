"""Integers from compressed-tensors: `weight_packed [out, in · bits / 32]`, or an int8 `weight`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenjet.kernels.launch import cdiv
from tokenjet.quant.packed import (
    Packed,
    PackedPart,
    Unpack,
    find_typed,
    group_size,
    group_unit,
    read_by_row,
    read_finite,
    read_g_idx,
    unpack_bits,
)
from tokenjet.quant.stored import Projection, Reader, Share

# Activations stay in 16 bits, so what was calibrated for them has no use.
_UNUSED = "weight_shape", "input_scale", "input_zero_point"


@dataclass(frozen=True, slots=True)
class CompressedInt(Packed):
    @classmethod
    def holds(cls, reader: Reader, projection: Projection) -> bool:
        name = projection.name
        if f"{name}.weight" in reader:
            return reader.find(f"{name}.weight").dtype == torch.int8
        return f"{name}.weight_packed" in reader and f"{name}.weight_global_scale" not in reader

    @classmethod
    def input_unit(cls, reader: Reader, name: str) -> int:
        groups = (*reader.find(f"{name}.weight_scale").shape, 1, 1)[1]
        if f"{name}.weight_shape" not in reader:
            return 16
        return max(group_unit(int(reader.find(f"{name}.weight_shape").read()[-1]), groups), 16)

    @classmethod
    def find(cls, reader: Reader, projection: Projection) -> PackedPart:
        name, rows, columns = projection.name, projection.rows, projection.columns
        if packed := f"{name}.weight_packed" in reader:
            bits = 8 if reader.find(f"{name}.weight_packed").shape[1:] == (cdiv(columns, 4),) else 4
            shape = rows, cdiv(columns * bits, 32)
            words = find_typed(reader, f"{name}.weight_packed", torch.int32, shape)
        else:
            bits, words = 8, reader.find(f"{name}.weight", (rows, columns))
        scales = find_typed(reader, f"{name}.weight_scale", None)
        height, groups = (1, 1) if scales.shape in ((), (1,), (1, 1)) else (rows, scales.shape[-1])
        if height > 1:
            reader.find(f"{name}.weight_scale", (rows, groups))
        size, g_idx = group_size(projection, f"{name}.weight_scale", groups), None
        if stated := read_g_idx(reader, f"{name}.weight_g_idx", columns, groups):
            size, g_idx = stated
        for unused in (f"{name}.{part}" for part in _UNUSED):
            if unused in reader:
                reader.find(unused)
        zeros = _read_zeros(reader, f"{name}.weight_zero_point", bits, height, groups)

        def read_codes(outputs: Share, inputs: Share | None, device: torch.device) -> Unpack:
            unpack = read_by_row(words, bits, outputs, inputs, device)
            return unpack if packed else lambda some: unpack(some) ^ 128

        return PackedPart(
            projection, words, bits, read_codes,
            lambda device: read_finite(f"{name}.weight_scale", scales, device).view(height, groups),
            None if zeros is None else lambda device: zeros.to(device).float(), size, g_idx,
        )  # fmt: skip


def _read_zeros(reader: Reader, name: str, bits: int, rows: int, groups: int) -> Tensor | None:
    """Unsigned, as the codes are. Newer files pack them, along the rows."""
    if name not in reader:
        return None
    if reader.find(name).dtype == torch.int32:
        words = reader.find(name, (cdiv(rows * bits, 32), groups)).read()
        zeros = unpack_bits(words.t(), bits).t()[:rows]
    else:
        signed = reader.find(name, (rows, groups) if rows > 1 else None).read().view(rows, -1)
        zeros = (signed.int() + (1 << bits - 1)).byte()
    return None if (zeros == 1 << bits - 1).all() else zeros


FORMAT = CompressedInt
