"""AWQ: `qweight [in, out / 8]`, with scales and zeros for each group of inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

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
)
from tokenjet.quant.stored import Projection, Reader, Share, scaled


def _unpack(words: Tensor) -> Tensor:
    """`[any, out / 8]` as `[out, any]`. A word has its outputs in the order 0 2 4 6 1 3 5 7."""
    octets = words.view(torch.uint8).unflatten(1, (-1, 2, 2)).permute(1, 3, 2, 0)
    return torch.stack((octets & 15, octets >> 4), 2).flatten(0, 3)


@dataclass(frozen=True, slots=True)
class Awq(Qweight):
    @staticmethod
    def unit_of(words: Sizes, zeros: Sizes, scales: Sizes) -> int:
        return group_unit(words[0], scales[0])

    @classmethod
    def find(cls, reader: Reader, projection: Projection) -> PackedPart:
        name, rows, columns = projection.name, projection.rows, projection.columns
        words = find_typed(reader, f"{name}.qweight", torch.int32, (columns, rows // 8))
        groups = (*reader.find(f"{name}.scales").shape, 1)[0]
        scales = find_typed(reader, f"{name}.scales", None, (groups, rows))
        zeros = find_typed(reader, f"{name}.qzeros", torch.int32, (groups, rows // 8))

        def read_codes(outputs: Share, inputs: Share | None, device: torch.device) -> Unpack:
            own = read_block(words, inputs, scaled(outputs, 1, 8), device)
            return lambda some: _unpack(own[:, some.start // 8 : some.stop // 8].contiguous())

        return PackedPart(
            projection, words, 4, read_codes,
            lambda device: read_finite(f"{name}.scales", scales, device).t(),
            lambda device: _unpack(zeros.read().to(device)).float(),
            group_size(projection, f"{name}.scales", groups),
        )  # fmt: skip


FORMAT = Awq
