"""Arithmetic, comparisons, logic and activations, with PyTorch's type promotion."""

import functools
import math
from typing import Any

import torch

from tokenjet.trt.network import Network, Spec, Value
from tokenjet.trt.registry import converter

aten = torch.ops.aten


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type to compute in. PyTorch rounds once for each op, and TensorRT cannot add bools."""
    if dtype == torch.bool:
        return torch.int32
    return torch.float32 if dtype.is_floating_point else dtype


def widen(net: Network, out: Spec, *operands: Any) -> list[Value]:
    """The operands, promoted to the result's type and then to the type to compute in."""
    promoted = [net.cast(x, out.dtype) if isinstance(x, Value) and x.rank else x for x in operands]
    return [net.cast(x, math_dtype(out.dtype)) for x in promoted]


def _common_dtype(*operands: Any) -> torch.dtype:
    def example(x: Any) -> Any:
        if isinstance(x, Spec):
            return torch.empty([1] * x.rank, dtype=x.dtype, device="meta")
        return x if isinstance(x, int | float) else 1

    return torch.result_type(*map(example, operands))


def _unary(op: str, net: Network, out: Spec, x: Value) -> Value:
    if op in ("CEIL", "FLOOR", "ROUND") and not x.dtype.is_floating_point:
        return x
    return net.unary(op, net.cast(x, math_dtype(out.dtype)))


for _name in ("abs", "neg", "exp", "log", "sqrt", "sin", "cos", "erf", "ceil", "floor", "round"):
    converter(getattr(aten, _name).default)(functools.partial(_unary, _name.upper()))
converter(aten.reciprocal.default)(functools.partial(_unary, "RECIP"))


@converter(aten.rsqrt.default)
def rsqrt(net: Network, out: Spec, x: Value) -> Value:
    return net.unary("RECIP", _unary("SQRT", net, out, x))


def _is_special(op: str, net: Network, out: Spec, x: Value) -> Value:
    return net.unary(op, net.cast(x, torch.float32))


converter(aten.isnan.default)(functools.partial(_is_special, "ISNAN"))
converter(aten.isinf.default)(functools.partial(_is_special, "ISINF"))


def _activation(op: str, net: Network, out: Spec, x: Value) -> Value:
    return net.activation(op, net.cast(x, torch.float32))


converter(aten.sigmoid.default)(functools.partial(_activation, "SIGMOID"))
converter(aten.tanh.default)(functools.partial(_activation, "TANH"))


@converter(aten.relu.default)
def relu(net: Network, out: Spec, x: Value) -> Value:
    return net.activation("RELU", x) if x.dtype.is_floating_point else net.binary("MAX", x, 0)


@converter(aten.gelu.default)
def gelu(net: Network, out: Spec, x: Value, approximate: str) -> Value:
    return _activation("GELU_TANH" if approximate == "tanh" else "GELU_ERF", net, out, x)


@converter(aten.leaky_relu.default)
def leaky_relu(net: Network, out: Spec, x: Value, slope: float) -> Value:
    (x,) = widen(net, out, x)
    return net.where(net.binary("GREATER", x, 0), x, net.binary("PROD", x, slope))


def _arithmetic(op: str, net: Network, out: Spec, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = widen(net, out, a, b)
    return net.binary(op, a, b if alpha == 1 else net.binary("PROD", b, alpha))


for _op, _overloads in {
    "SUM": (aten.add.Tensor, aten.add.Scalar),
    "SUB": (aten.sub.Tensor, aten.sub.Scalar),
    "PROD": (aten.mul.Tensor, aten.mul.Scalar),
    "DIV": (aten.div.Tensor, aten.div.Scalar),
    "MAX": (aten.maximum.default,),
    "MIN": (aten.minimum.default,),
}.items():
    converter(*_overloads)(functools.partial(_arithmetic, _op))


def _rounds_integers(out: Spec, a: Any, b: Any, mode: str | None = "floor") -> str | None:
    if mode and out.dtype.is_floating_point:
        return "TensorRT has no exact floating-point remainder to round a quotient with"
    return None


@converter(aten.div.Tensor_mode, aten.div.Scalar_mode, validator=_rounds_integers)
def divide(net: Network, out: Spec, a: Any, b: Any, mode: str | None) -> Value:
    return _arithmetic("FLOOR_DIV" if mode == "floor" else "DIV", net, out, a, b)


def _remainder(division: str, net: Network, out: Spec, a: Any, b: Any) -> Value:
    a, b = widen(net, out, a, b)
    return net.binary("SUB", a, net.binary("PROD", net.binary(division, a, b), b))


for _op, _packet in (("FLOOR_DIV", aten.remainder), ("DIV", aten.fmod)):
    converter(_packet.Tensor, _packet.Scalar, validator=_rounds_integers)(
        functools.partial(_remainder, _op)
    )


def _is_small_power(exponent: Any) -> bool:
    return isinstance(exponent, int | float) and exponent in (1, 2, 3, 4)


def _exact_power(out: Spec, base: Any, exponent: Any) -> str | None:
    if out.dtype.is_floating_point or _is_small_power(exponent):
        return None
    return "an integer power is converted only for a fixed exponent from 1 to 4"


@converter(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, validator=_exact_power)
def power(net: Network, out: Spec, base: Any, exponent: Any) -> Value:
    if not _is_small_power(exponent):
        return _arithmetic("POW", net, out, base, exponent)
    factors = widen(net, out, base) * int(exponent)
    return functools.reduce(functools.partial(net.binary, "PROD"), factors)


@converter(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def clamp(net: Network, out: Spec, x: Value, low: Any, high: Any) -> Value:
    (x,) = widen(net, out, x)
    for op, limit, open_end in (("MAX", low, -math.inf), ("MIN", high, math.inf)):
        if limit not in (None, open_end):
            x = net.binary(op, x, limit)
    return x


def _compare(name: str, net: Network, out: Spec, a: Any, b: Any) -> Value:
    dtype = _common_dtype(a, b)
    a, b = (net.cast(x, torch.int32 if dtype == torch.bool else dtype) for x in (a, b))
    if name in ("eq", "ne"):
        equal = net.binary("EQUAL", a, b)
        return equal if name == "eq" else net.unary("NOT", equal)
    strict = net.binary("LESS" if name in ("lt", "le") else "GREATER", a, b)
    # Not the negation of the opposite test, which would be true for NaN.
    return strict if name in ("lt", "gt") else net.binary("OR", strict, net.binary("EQUAL", a, b))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _packet = getattr(aten, _name)
    converter(_packet.Tensor, _packet.Scalar)(functools.partial(_compare, _name))


def _only_bools(out: Spec, *operands: Any) -> str | None:
    return None if out.dtype == torch.bool else "TensorRT has no bitwise operations on integers"


def _logic(op: str, net: Network, out: Spec, *operands: Any) -> Value:
    truths = [net.cast(x, torch.bool) for x in operands]
    return net.unary(op, *truths) if op == "NOT" else net.binary(op, *truths)


for _name in ("and", "or", "xor", "not"):
    _packet = getattr(aten, f"bitwise_{_name}")
    _bitwise = [_packet.default] if _name == "not" else [_packet.Tensor, _packet.Scalar]
    converter(getattr(aten, f"logical_{_name}").default, *_bitwise, validator=_only_bools)(
        functools.partial(_logic, _name.upper())
    )


@converter(aten.where.self)
def where(net: Network, out: Spec, condition: Value, a: Value, b: Value) -> Value:
    return net.where(condition, net.cast(a, out.dtype), net.cast(b, out.dtype))
