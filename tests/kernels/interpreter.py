"""Fill the gaps in Triton 3.6's interpreter: bfloat16, FP8 rounding, NaN, and inline PTX."""

import itertools
import re
from functools import partial, partialmethod
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.kernels import gluon_shim
from tokenjet.kernels import launch

H100 = launch.Card(90, 132, 232448)
_TORCH = {
    "fp32": (torch.float32, np.int32),
    "fp16": (torch.float16, np.int16),
    "bf16": (torch.bfloat16, np.int16),
    "fp8e4nv": (torch.float8_e4m3fn, np.int8),
}


def _convert(data, source, target, rounding=None):
    bits = torch.from_numpy(np.array(data, order="C").view(_TORCH[source.name][1]))
    values = bits.view(_TORCH[source.name][0]).float().to(_TORCH[target.name][0])
    return values.view(getattr(torch, _TORCH[target.name][1].__name__)).numpy()


def _wide(data, dtype):
    return _convert(data, dtype, tl.float32).view(np.float32)


def _dot(self, a, b, acc, *precision):
    product = _wide(a.data, a.dtype.scalar) @ _wide(b.data, b.dtype.scalar)
    return interpreter.TensorHandle(product + acc.data, acc.dtype.scalar)


def _multiply(self, a, b):
    if a.dtype.scalar != tl.bfloat16:
        return self.binary_op(a, b, np.multiply)
    product = _wide(a.data, tl.bfloat16) * _wide(b.data, tl.bfloat16)
    bits = _convert(product, tl.float32, tl.bfloat16).view(np.uint16)
    return interpreter.TensorHandle(bits, tl.bfloat16)


def _clamp(self, x, low, high, nan):
    """As on a GPU, NaN gives way to a bound unless the kernel asks to keep it."""
    above, below = (np.maximum, np.minimum) if nan == tl.PropagateNan.ALL else (np.fmax, np.fmin)
    return self.binary_op(self.binary_op(x, low, above), high, below)


def _fma_pairs(dtype, *registers):
    a, b, c = (_wide(r.copy().view(np.uint16), dtype) for r in np.broadcast_arrays(*registers))
    return _convert(a * b + c, tl.float32, dtype).view(np.uint32)


def _lop3(a, b, c, table):
    rows = itertools.product((~a, a), (~b, b), (~c, c))
    return np.bitwise_or.reduce([x & y & z for i, (x, y, z) in enumerate(rows) if table >> i & 1])


def _pack(dtype):
    def pack(high, low):
        high, low = (_convert(r, tl.float32, dtype).view(np.uint16) for r in (high, low))
        return high.astype(np.uint32) << 16 | low

    return pack


def _widen_fp8x2(halves):
    return _convert(halves.view(np.uint8), tl.float8e4nv, tl.float16).view(np.uint32)


def _permute_bytes(a, b, selector):
    both = np.stack((a, b), 1).view(np.uint8)
    return np.ascontiguousarray(both[:, [selector >> 4 * i & 7 for i in range(4)]]).view(a.dtype)[
        :, 0
    ]


_PTX = {
    "cvt.rn.f16x2.f32": _pack(tl.float16),
    "cvt.rn.bf16x2.f32": _pack(tl.bfloat16),
    "cvt.rn.f16x2.e4m3x2": _widen_fp8x2,
    "prmt.b32": _permute_bytes,
    "low": lambda a: a.astype(np.uint16),
    "high": lambda a: (a >> 16).astype(np.uint16),
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "mov.b32": lambda a: a,
    "lop3.b32": _lop3,
    "fma.rn.bf16x2": partial(_fma_pairs, tl.bfloat16),
    "fma.rn.f16x2": partial(_fma_pairs, tl.float16),
    "ex2.approx.ftz.f32": lambda a: np.exp2(a.view(np.float32)).view(np.uint32),
    "lg2.approx.ftz.f32": lambda a: np.log2(a.view(np.float32)).view(np.uint32),
}


def _inline_asm(self, asm, constraints, values, types, pure, pack):
    """Run the PTX on 32-bit registers. Waits and prefetches change no result."""
    outputs, registers = constraints.count("="), {}
    if pure:
        for i, value in enumerate(values, outputs):
            registers[f"${i}"] = value.data.flatten().view(np.uint32)
        asm = re.sub(r"mov.b32 {(\w+), (\w+)}, (.*);", r"low \1, \3;\nhigh \2, \3;", asm)
        for name, operands in re.findall(r"^\s*([a-z][\w.]+) (.*);", asm, re.MULTILINE):
            target, *sources = operands.split(", ")
            sources = [registers[s] if s in registers else np.uint32(int(s, 0)) for s in sources]
            registers[target] = _PTX[name](*sources)

    def result(i):
        if not pure:
            return interpreter.TensorHandle(np.zeros(1, np.int32), tl.int32)
        dtype = types[i].scalar
        data = registers[f"${i}"].view(interpreter._get_np_dtype(dtype))
        return interpreter.TensorHandle(data.reshape(values[0].data.shape), dtype)

    return SimpleNamespace(get_result=result)


def install(monkeypatch):
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):  # NumPy 2.4 no longer takes int() of a 1-element array
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def constant(self, dtype, value):
        data = _convert(np.float32([value]), tl.float32, dtype)
        return interpreter.TensorHandle(data.view(interpreter._get_np_dtype(dtype)), dtype)

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)
    monkeypatch.setattr(interpreter, "_convert_float", _convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fmul", _multiply)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_clampf", _clamp)
    for name, bound in (("create_maxnumf", np.fmax), ("create_minnumf", np.fmin)):
        op = partialmethod(interpreter.InterpreterBuilder.binary_op, op=bound)
        monkeypatch.setattr(interpreter.InterpreterBuilder, name, op)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", _inline_asm)
    for dtype in (tl.bfloat16, tl.float8e4nv):
        get = partialmethod(constant, dtype)
        monkeypatch.setattr(interpreter.InterpreterBuilder, f"get_{dtype}", get, raising=False)
    monkeypatch.setattr(launch, "_describe", lambda device: H100)
    for name in ("gdc_wait", "gdc_launch_dependents"):
        monkeypatch.setattr(launch, name, lambda: None)
    gluon_shim.install(monkeypatch)
