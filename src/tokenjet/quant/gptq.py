"""GPTQ: `qweight [in · bits / 32, out]`, with scales and zeros for each group of inputs."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tokenjet.kernels.launch import cdiv, power_of_two
from tokenjet.quant.packed import (
    PackedPart,
    Qweight,
    Sizes,
    Unpack,
    find_typed,
    group_size,
    group_unit,
    read_block,
    read_finite,
    read_g_idx,
    unpack_bits,
)
from tokenjet.quant.stored import Projection, Reader, Share, scaled

# A byte of symmetric zeros, in each version. Either counts, as some files declare the wrong one.
_MIDDLES = {4: (0x77, 0x88), 8: (0x7F, 0x80)}


@dataclass(frozen=True, slots=True)
class Gptq(Qweight):
    zero_offset: ClassVar[int] = 1  # version 1 stores each zero less one

    @staticmethod
    def unit_of(words: Sizes, zeros: Sizes, scales: Sizes) -> int:
        return max(group_unit(words[0] * scales[1] // max(zeros[1], 1), scales[0]), 16)

    @classmethod
    def find(cls, reader: Reader, projection: Projection) -> PackedPart:
        name, rows, columns = projection.name, projection.rows, projection.columns
        bits = 8 if reader.find(f"{name}.qweight").shape[:1] == (columns // 4,) else 4
        words = find_typed(reader, f"{name}.qweight", torch.int32, (columns * bits // 32, rows))
        groups = (*reader.find(f"{name}.scales").shape, 1)[0]
        scales = find_typed(reader, f"{name}.scales", None, (groups, rows))
        stored = find_typed(reader, f"{name}.qzeros", torch.int32, (groups, rows * bits // 32))
        size, g_idx = power_of_two(cdiv(columns, groups or 1)), None  # the last may be short
        if stated := read_g_idx(reader, f"{name}.g_idx", columns, groups):
            size, g_idx = stated
        elif cdiv(columns, size) != groups:
            size = group_size(projection, f"{name}.scales", groups)
        octets = stored.read().numpy().view("u1")
        symmetric = any((octets == middle).all() for middle in _MIDDLES[bits])

        def read_zeros(device: torch.device) -> Tensor:
            # The offset was taken from whole words, so a zero of 0 has borrowed from its neighbour.
            offset = cls.zero_offset * (0x11111111 if bits == 4 else 0x01010101)
            return unpack_bits((stored.read() + offset).to(device), bits).t().float()

        def read_codes(outputs: Share, inputs: Share | None, device: torch.device) -> Unpack:
            own = read_block(words, scaled(inputs, bits, 32), outputs, device)
            return lambda some: unpack_bits(own[:, some].t(), bits)

        return PackedPart(
            projection, words, bits, read_codes,
            lambda device: read_finite(f"{name}.scales", scales, device).t(),
            None if symmetric else read_zeros, size, g_idx,
        )  # fmt: skip


FORMAT = Gptq
