"""What each kind of TensorRT layer computes, in NumPy.

Each function takes the layer's settings and then its inputs. Where TensorRT's result is undefined,
as for an index out of range, these raise.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Array = Any
Settings = dict[str, Any]


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_UNARY: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(np, name.lower()) for name in ("EXP", "LOG", "SQRT", "ABS", "SIGN")},
    **{name: getattr(np, name.lower()) for name in ("SIN", "COS", "TAN", "SINH", "COSH")},
    **{name: getattr(np, name.lower()) for name in ("CEIL", "FLOOR", "ROUND", "ISINF", "ISNAN")},
    **{f"A{n}": getattr(np, f"arc{n.lower()}") for n in ("SIN", "COS", "TAN")},
    **{f"A{n}H": getattr(np, f"arc{n.lower()}h") for n in ("SIN", "COS", "TAN")},
    "RECIP": np.reciprocal,
    "NEG": np.negative,
    "NOT": np.logical_not,
    "ERF": _erf,
}
_ACTIVATION: dict[str, Callable[[Array], Array]] = {
    "RELU": lambda x: np.maximum(x, 0),
    "SIGMOID": lambda x: 1 / (1 + np.exp(-x)),
    "TANH": np.tanh,
    "SOFTSIGN": lambda x: x / (1 + np.abs(x)),
    "GELU_ERF": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "GELU_TANH": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
_ELEMENTWISE: dict[str, Callable[[Array, Array], Array]] = {
    "SUM": np.add,
    "SUB": np.subtract,
    "PROD": np.multiply,
    "DIV": _divide,
    "FLOOR_DIV": lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,
    "POW": np.power,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "AND": np.logical_and,
    "OR": np.logical_or,
    "XOR": np.logical_xor,
    "EQUAL": np.equal,
    "GREATER": np.greater,
    "LESS": np.less,
}


def _require(settings: Settings, **wanted: Any) -> None:
    for name, value in wanted.items():
        if settings[name] != value:
            raise NotImplementedError(f"{name}={settings[name]}")


def _axes(mask: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(mask.bit_length()) if mask >> axis & 1)


def _in_range(index: Array, size: int) -> Array:
    if np.any((index < 0) | (index >= size)):
        raise IndexError(f"an index is out of range for a dimension of size {size}")
    return index


def _points(x: Array, points: Array) -> tuple[Array, ...]:
    return tuple(_in_range(points[..., i], x.shape[i]) for i in range(points.shape[-1]))


def _gather(settings: Settings, x: Array, index: Array) -> Array:
    _require(settings, num_elementwise_dims=0)
    if settings["mode"] == "ND":
        return x[_points(x, index)]
    _require(settings, mode="DEFAULT")
    return np.take(x, _in_range(index, x.shape[settings["axis"]]), settings["axis"])


def _scatter(settings: Settings, x: Array, points: Array, slices: Array) -> Array:
    _require(settings, mode="ND")
    if slices.shape != (wanted := points.shape[:-1] + x.shape[points.shape[-1] :]):
        raise ValueError(f"updates of shape {slices.shape} do not fill {wanted}")
    result = x.copy()
    result[_points(x, points)] = slices  # of equal points the last wins here, and any on a card
    return result


def _shuffle(settings: Settings, x: Array, shape: Array = None) -> Array:
    x = x.transpose(settings["first_transpose"][: x.ndim])
    shape = settings["reshape_dims"] if shape is None else shape.tolist()
    if shape is not None:
        if settings["zero_is_placeholder"]:
            shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
        x = x.reshape(shape)
    return x.transpose(settings["second_transpose"][: x.ndim])


def _slice(settings: Settings, x: Array, *dynamic: Array) -> Array:
    _require(settings, mode="STRICT_BOUNDS")
    vectors = [settings["start"], settings["shape"], settings["stride"]]
    for slot, vector in enumerate(dynamic):
        if vector is not None:
            vectors[slot] = vector.tolist()
    if 0 in vectors[1]:
        return np.empty(vectors[1], x.dtype)
    picks = []
    for size, start, length, stride in zip(x.shape, *vectors, strict=True):
        last = _in_range(np.array([start, start + (length - 1) * stride]), size)[1]
        stop = last + 1 if stride >= 0 else last - 1
        picks.append(slice(start, stop if stop >= 0 else None, stride or 1))
    return np.broadcast_to(x[tuple(picks)], vectors[1])


def _fill(
    settings: Settings, shape: Array = None, start: Array = None, step: Array = None
) -> Array:
    _require(settings, operation="LINSPACE")
    if shape is None or start is None or step is None:
        raise NotImplementedError("parameters that are not tensors")
    return start + np.tensordot(step, np.indices(shape), 1)


def _reduce(settings: Settings, x: Array) -> Array:
    op, where = settings["op"], {"axis": _axes(settings["axes"]), "keepdims": settings["keep_dims"]}
    if op == "AVG":
        return x.sum(**where) / math.prod(x.shape[axis] for axis in where["axis"])
    if op in ("SUM", "PROD"):
        return getattr(x, op.lower())(**where)
    limits = np.iinfo(x.dtype) if x.dtype.kind == "i" else None
    low, high = (limits.min, limits.max) if limits else (-np.inf, np.inf)
    return x.max(initial=low, **where) if op == "MAX" else x.min(initial=high, **where)


def _cumulative(settings: Settings, x: Array, axis: Array) -> Array:
    _require(settings, op="SUM", exclusive=False, reverse=False)
    return np.cumsum(x, int(axis))


def _softmax(settings: Settings, x: Array) -> Array:
    (axis,) = _axes(settings["axes"])
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _matmul(settings: Settings, a: Array, b: Array) -> Array:
    if "VECTOR" in settings.values():
        raise NotImplementedError("vector operands")
    a = a.swapaxes(-1, -2) if settings["op0"] == "TRANSPOSE" else a
    return a @ (b.swapaxes(-1, -2) if settings["op1"] == "TRANSPOSE" else b)


def _windows(settings: Settings, x: Array, window: list[int], fill: float) -> Array:
    """[N, C, *space] as [N, C, *positions, *window]."""
    _require(settings, padding_mode="EXPLICIT_ROUND_DOWN")
    dilation = settings.get("dilation_nd", [1] * len(window))
    borders = zip(settings["pre_padding"], settings["post_padding"], strict=True)
    x = np.pad(x, [(0, 0), (0, 0), *borders], constant_values=fill)
    reach = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    views = sliding_window_view(x, reach, tuple(range(2, x.ndim)))
    steps: Any = (..., *(slice(None, None, step) for step in settings["stride_nd"] + dilation))
    return views[steps]


def _convolution(settings: Settings, x: Array, kernel: Array = None) -> Array:
    if kernel is None:
        raise NotImplementedError("a kernel that is not a tensor")
    groups, space = settings["num_groups"], x.ndim - 2
    views = _windows(settings, x, kernel.shape[2:], 0)
    summed = ([1, *range(-space, 0)], [1, *range(-space, 0)])
    pairs = zip(np.split(views, groups, 1), np.split(kernel, groups), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(v, k, summed) for v, k in pairs], -1), -1, 1)


def _pooling(settings: Settings, x: Array) -> Array:
    window = settings["window_size_nd"]
    axes = tuple(range(-len(window), 0))
    if settings["type"] == "MAX":
        return _windows(settings, x, window, -np.inf).max(axes)
    _require(settings, type="AVERAGE")
    padding_counts = not settings["average_count_excludes_padding"]
    counts = _windows(settings, np.ones_like(x), window, padding_counts).sum(axes)
    return _windows(settings, x, window, 0).sum(axes) / counts


LAYERS: dict[str, Callable[..., Array]] = {
    "ACTIVATION": lambda settings, x: _ACTIVATION[settings["type"]](x),
    "CAST": lambda _, x: x,  # the evaluator gives every result its layer's type
    "CONCATENATION": lambda settings, *parts: np.concatenate(parts, settings["axis"]),
    "CONVOLUTION": _convolution,
    "CUMULATIVE": _cumulative,
    "ELEMENTWISE": lambda settings, a, b: _ELEMENTWISE[settings["op"]](a, b),
    "FILL": _fill,
    "GATHER": _gather,
    "IDENTITY": lambda _, x: x,
    "MATRIX_MULTIPLY": _matmul,
    "POOLING": _pooling,
    "REDUCE": _reduce,
    "SCATTER": _scatter,
    "SELECT": lambda _, condition, a, b: np.where(condition, a, b),
    "SHAPE": lambda _, x: np.array(x.shape),
    "SHUFFLE": _shuffle,
    "SLICE": _slice,
    "SOFTMAX": _softmax,
    "UNARY": lambda settings, x: _UNARY[settings["op"]](x),
}
