"""A strongly typed TensorRT network, written with PyTorch's types and symbolic shapes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from tokenjet.trt.errors import TensorRTError
from tokenjet.trt.library import LOG, TORCH_DTYPES, TRT_DTYPES, trt
from tokenjet.trt.sizes import Formula, Ranges, Shape, Size, as_size, to_formula

_SIZE_OPS = {"+": "SUM", "*": "PROD", "//": "FLOOR_DIV", "min": "MIN", "max": "MAX"}


@dataclass(frozen=True, slots=True)
class Spec:
    """A tensor's shape and type. A dynamic size is a SymPy expression."""

    shape: Shape
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, slots=True)
class Value(Spec):
    """A tensor in a network. `raw` is its `ITensor`."""

    raw: Any


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _is_static(shape: Sequence[Size]) -> bool:
    return all(isinstance(size, int) for size in shape)


class Network:
    """What converters add layers to. `raw` is the `INetworkDefinition`.

    An operand is a `Value`, a Python number or a dynamic size. Axes count from 0.
    `add_input`, and the attributes other than `raw`, are the compiler's own and may change.
    """

    def __init__(self, raw: Any, ranges: Ranges) -> None:
        self.raw = raw
        self.ranges = ranges
        self.inputs: list[Value] = []
        self.lengths: list[str] = []
        self.checks: list[Formula] = []  # what the inputs' shapes must satisfy
        # By layer number. TensorRT points into these until the build ends.
        self.weights: dict[int, torch.Tensor] = {}
        self._dimensions: dict[str, tuple[Value, int]] = {}
        self._made: dict[str, Value] = {}

    def wrap(self, layer: Any, shape: Sequence[Size], output: int = 0) -> Value:
        """The output of a layer that was added to `raw`, given the shape that it has."""
        try:
            raw = layer.get_output(output)
            len(raw.shape)  # asking makes TensorRT check the layer
        except (AttributeError, RuntimeError, ValueError):
            raise TensorRTError(f"TensorRT refused a layer: {LOG.take_error()}") from None
        if raw.dtype not in TORCH_DTYPES:
            raise TensorRTError(f"A Value cannot be {raw.dtype.name}. Add a cast, and wrap that.")
        return Value(tuple(map(as_size, shape)), TORCH_DTYPES[raw.dtype], raw)

    def add_input(self, name: str, spec: Spec) -> Value:
        dims = [size if isinstance(size, int) else -1 for size in spec.shape]
        value = Value(
            spec.shape, spec.dtype, self.raw.add_input(name, TRT_DTYPES[spec.dtype], dims)
        )
        for axis, size in enumerate(spec.shape):
            if not isinstance(size, int):
                value.raw.set_dimension_name(axis, str(size))
                self._dimensions.setdefault(repr(to_formula(size)), (value, axis))
        self.inputs.append(value)
        return value

    def require(self, less: Size, more: Size) -> None:
        """Makes the program refuse inputs whose shapes do not give `less <= more`."""
        if self.ranges.bounds(more - less)[0] < 0:
            self.checks.append(["<=", to_formula(less), to_formula(more)])

    def constant(self, tensor: torch.Tensor) -> Value:
        if tensor.dtype not in TRT_DTYPES:
            raise TensorRTError(f"TensorRT has no {tensor.dtype} constants. Cast the tensor first.")
        tensor = self.weights[self.raw.num_layers] = tensor.detach().cpu().contiguous()
        dtype, count = TRT_DTYPES[tensor.dtype], tensor.numel()
        weights = trt.Weights(dtype, tensor.data_ptr(), count) if count else trt.Weights(dtype)
        return self.wrap(self.raw.add_constant(tuple(tensor.shape), weights), tensor.shape)

    def cast(self, x: Any, dtype: torch.dtype) -> Value:
        """Any operand as a `Value` of this type."""
        x = as_size(x)
        if isinstance(x, int | float):
            wide = torch.float64 if isinstance(x, float) else torch.int64
            if (key := f"{x!r} {dtype}") not in self._made:
                self._made[key] = self.constant(torch.tensor(x, dtype=wide).to(dtype))
            return self._made[key]
        if not isinstance(x, Value):
            x = self.reshape(self._size(to_formula(x)), ())
        if x.dtype == dtype:
            return x
        if dtype == torch.bool:
            return self.unary("NOT", self.binary("EQUAL", x, 0))
        return self.wrap(self.raw.add_cast(x.raw, TRT_DTYPES[dtype]), x.shape)

    def unary(self, op: str, x: Value) -> Value:
        """`op` names a member of `UnaryOperation`."""
        return self.wrap(self.raw.add_unary(x.raw, getattr(trt.UnaryOperation, op)), x.shape)

    def activation(self, op: str, x: Value) -> Value:
        """`op` names a member of `ActivationType`."""
        return self.wrap(self.raw.add_activation(x.raw, getattr(trt.ActivationType, op)), x.shape)

    def binary(self, op: str, a: Any, b: Any) -> Value:
        """`op` names an `ElementWiseOperation`. Both sides take the first `Value`'s type."""
        a, b = self._align(*self._alike(a, b))
        layer = self.raw.add_elementwise(a.raw, b.raw, getattr(trt.ElementWiseOperation, op))
        return self.wrap(layer, broadcast(a.shape, b.shape))

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        operands = self._align(condition, *self._alike(a, b))
        layer = self.raw.add_select(*(x.raw for x in operands))
        return self.wrap(layer, broadcast(*(x.shape for x in operands)))

    def matmul(self, a: Value, b: Value, transpose_b: bool = False) -> Value:
        a, b = self._align(a, b)
        plain, transposed = trt.MatrixOperation.NONE, trt.MatrixOperation.TRANSPOSE
        layer = self.raw.add_matrix_multiply(
            a.raw, plain, b.raw, transposed if transpose_b else plain
        )
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        return self.wrap(layer, (*batch, a.shape[-2], b.shape[-2 if transpose_b else -1]))

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Value:
        """`op` names a member of `ReduceOperation`. The axes stay, with size 1."""
        if not axes:
            return x
        mask = sum(1 << axis for axis in axes)
        layer = self.raw.add_reduce(x.raw, getattr(trt.ReduceOperation, op), mask, True)
        return self.wrap(layer, [1 if i in axes else size for i, size in enumerate(x.shape)])

    def softmax(self, x: Value, axis: int) -> Value:
        layer = self.raw.add_softmax(x.raw)
        layer.axes = 1 << axis
        return self.wrap(layer, x.shape)

    def cumsum(self, x: Value, axis: int) -> Value:
        along, op = self.cast(axis, torch.int32), trt.CumulativeOperation.SUM
        return self.wrap(self.raw.add_cumulative(x.raw, along.raw, op, False, False), x.shape)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(map(as_size, shape))
        if shape == x.shape:
            return x
        layer = self.raw.add_shuffle(x.raw)
        layer.zero_is_placeholder = False
        if _is_static(shape):
            layer.reshape_dims = shape
        else:
            layer.set_input(1, self._shape(shape).raw)
        return self.wrap(layer, shape)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == list(range(x.rank)):
            return x
        layer = self.raw.add_shuffle(x.raw)
        layer.first_transpose = tuple(order)
        return self.wrap(layer, [x.shape[axis] for axis in order])

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        x = self.with_rank(x, len(shape))
        strides = [int(have != 1 or want == 1) for have, want in zip(x.shape, shape, strict=True)]
        return x if all(strides) else self._slice(x, [0] * x.rank, shape, strides)

    def narrow(self, x: Value, axis: int, start: Size, length: Size, step: Size = 1) -> Value:
        if (start, length, step) == (0, x.shape[axis], 1):
            return x
        # Tracing takes a dynamic size to be at least 2, so to it x[:2] always has 2 rows.
        for less, more in (0, start), (0, length), (start + (length - 1) * step + 1, x.shape[axis]):
            self.require(less, more)
        starts, shape, strides = [0] * x.rank, list(x.shape), [1] * x.rank
        starts[axis], shape[axis], strides[axis] = start, length, step
        return self._slice(x, starts, shape, strides)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        layer = self.raw.add_concatenation([part.raw for part in parts])
        layer.axis = axis
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.wrap(layer, shape)

    def full(self, shape: Sequence[Size], value: Any, dtype: torch.dtype) -> Value:
        return self.expand(self.cast(value, dtype), shape)

    def arange(self, length: Size, dtype: torch.dtype = torch.int64) -> Value:
        """0, 1, ... in int32 or int64."""
        layer = self.raw.add_fill((0,), trt.FillOperation.LINSPACE, TRT_DTYPES[dtype])
        layer.set_input(0, self._shape([length]).raw)
        layer.set_input(1, self.cast(0, dtype).raw)
        layer.set_input(2, self.with_rank(self.cast(1, dtype), 1).raw)
        return self.wrap(layer, [length])

    def take(self, x: Value, index: Value, axis: int = 0) -> Value:
        """`numpy.take`, for indices that are not negative."""
        shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
        return self.wrap(self.raw.add_gather(x.raw, index.raw, axis), shape)

    def gather(self, x: Value, points: Value) -> Value:
        """The slices of `x` at `points` [..., k], whose rows are coordinates in k first axes."""
        layer = self.raw.add_gather_v2(x.raw, points.raw, trt.GatherMode.ND)
        return self.wrap(layer, (*points.shape[:-1], *x.shape[points.shape[-1] :]))

    def scatter(self, x: Value, points: Value, slices: Value) -> Value:
        """`x` with what `gather` would read replaced. Of equal points, any one may win."""
        layer = self.raw.add_scatter(x.raw, points.raw, slices.raw, trt.ScatterMode.ND)
        return self.wrap(layer, x.shape)

    def with_rank(self, x: Value, rank: int) -> Value:
        """`x` with leading axes of size 1 added or removed."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape[max(x.rank - rank, 0) :])

    def _alike(self, *operands: Any) -> list[Value]:
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        return [self.cast(x, dtype) for x in operands]

    def _align(self, *operands: Value) -> list[Value]:
        rank = max(x.rank for x in operands)
        return [self.with_rank(x, rank) for x in operands]

    def _slice(self, x: Value, *vectors: Sequence[Size]) -> Value:
        """`vectors` are the start, the shape and the stride."""
        sizes = [[as_size(size) for size in vector] for vector in vectors]
        layer = self.raw.add_slice(x.raw, *(v if _is_static(v) else [1] * x.rank for v in sizes))
        for slot, vector in enumerate(sizes, 1):
            if not _is_static(vector):
                layer.set_input(slot, self._shape(vector).raw)
        return self.wrap(layer, sizes[1])

    def _shape(self, shape: Sequence[Size]) -> Value:
        formulas = [to_formula(size) for size in shape]
        if (key := f"shape {formulas}") not in self._made:
            self._made[key] = self.concat([self._size(f) for f in formulas], 0)
        return self._made[key]

    def _size(self, formula: Formula) -> Value:
        """A size as an int64 tensor of one element."""
        if (key := repr(formula)) not in self._made:
            self._made[key] = self._compute_size(formula)
        return self._made[key]

    def _compute_size(self, formula: Formula) -> Value:
        if isinstance(formula, int):
            return self.constant(torch.tensor([formula], dtype=torch.int64))
        if isinstance(formula, str) and repr(formula) not in self._dimensions:
            self.lengths.append(formula)
            self.add_input(formula, Spec((sympy.Symbol(formula, integer=True),), torch.bool))
        if repr(formula) in self._dimensions:
            x, axis = self._dimensions[repr(formula)]
            return self.narrow(self.wrap(self.raw.add_shape(x.raw), [x.rank]), 0, axis, 1)
        operation, *operands = formula
        if operation == "%":
            a, b = operands
            return self._size(["+", a, ["*", -1, b, ["//", a, b]]])
        combine = functools.partial(self.binary, _SIZE_OPS[operation])
        return functools.reduce(combine, map(self._size, operands))
