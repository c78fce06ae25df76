"""GPTQ: `qweight [in · bits / 32, out]`, with scales and zeros for each group of inputs."""

from dataclasses import dataclass
from typing import ClassVar

import torch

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
        if f"{name}.g_idx" in reader:
            size, g_idx = read_g_idx(reader, f"{name}.g_idx", columns, groups)
        elif cdiv(columns, size) != groups:
            size = group_size(projection, f"{name}.scales", groups)
        # The offset was taken from whole words, so a zero of 0 has borrowed from its neighbour.
        ones = 0x11111111 if bits == 4 else 0x01010101
        zeros = unpack_bits(stored.read() + cls.zero_offset * ones, bits)
        symmetric = bool((zeros == 1 << bits - 1).all())

        def read_codes(outputs: Share, inputs: Share | None, device: torch.device) -> Unpack:
            own = read_block(words, scaled(inputs, bits, 32), outputs, device)
            return lambda some: unpack_bits(own[:, some].t(), bits)

        return PackedPart(
            projection, words, bits, read_codes,
            lambda device: read_finite(f"{name}.scales", scales, device).t(),
            None if symmetric else lambda device: zeros.to(device).t().float(), size, g_idx,
        )  # fmt: skip


FORMAT = Gptq
