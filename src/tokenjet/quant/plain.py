"""Weights in the engine's own dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from tokenjet.kernels.gemm.linear import linear, linear_into
from tokenjet.kernels.quantize import quantize
from tokenjet.quant.format import Activation, LinearFormat, Part, empty_values, split_rows
from tokenjet.quant.stored import Projection, Reader, Write


@dataclass(frozen=True, slots=True)
class PlainPart(Part):
    """A part whose real values can be read, and so be loaded in another format."""

    def decode(self, reader: Reader, write: Write) -> None:
        projection = self.projection

        def unstack(experts: slice, values: Tensor) -> None:
            for i, stored in enumerate(values.to(reader.device), experts.start):
                matrix = projection.gates_first(stored.t() if projection.interleaved else stored)
                write(slice(i * len(matrix), (i + 1) * len(matrix)), matrix)

        reader.stream(self.weight, unstack if projection.stacked else write)


def copy_rows(out: Tensor, rows: slice, values: Tensor) -> None:
    out[rows].copy_(values)


@dataclass(frozen=True, slots=True)
class Plain(LinearFormat):
    @classmethod
    def holds(cls, reader: Reader, projection: Projection) -> bool:
        return True

    @classmethod
    def find(cls, reader: Reader, projection: Projection) -> PlainPart:
        name, sizes, dims = projection.name, (projection.rows, projection.columns), (1, 2)
        if not projection.stacked:
            stored, dims = reader.find_plain(f"{name}.weight", *sizes), (0, 1)
        elif projection.interleaved:
            stored, dims = reader.find_plain(name, projection.stacked, *sizes[::-1]), (2, 1)
        else:
            stored = reader.find_plain(name, projection.stacked, *sizes)
        stored = projection.cut_outputs(stored, dims[0]).cut(dims[1], projection.inputs)
        return PlainPart(projection, stored)

    @classmethod
    def allocate(cls, reader: Reader, parts: Sequence[PlainPart], experts: int) -> "Plain":
        return cls(empty_values(reader, parts, experts, reader.dtype))

    def load(self, reader: Reader, parts: Sequence[PlainPart]) -> None:
        if all(type(part) is PlainPart and not part.projection.stacked for part in parts):
            reader.copy_all([part.weight for part in parts], self.values.flatten(0, -2))
            return
        for part, out in zip(parts, split_rows(self.values, parts), strict=True):
            part.decode(reader, partial(copy_rows, out))

    def apply(
        self, x: Activation, bias: Tensor | None, gated: bool, out_scale: Tensor | None
    ) -> Tensor:
        y = linear(x.values, self.values, bias, gated)
        return y if out_scale is None else quantize(y, out_scale)

    def apply_into(self, out: Tensor, x: Activation, bias: Tensor | None) -> None:
        linear_into(out, x.values, self.values, bias)


FORMAT = Plain
