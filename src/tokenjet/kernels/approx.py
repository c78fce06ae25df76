"""Powers and logarithms of float32 in one instruction each.

A kernel that calls Triton's own is linked with libdevice, which holds the GIL for 30 ms of each
compile. The hottest loops keep Triton's, since with these ptxas can give them more registers.
"""

from __future__ import annotations

from tokenjet.kernels.launch import jit, tl


@jit()
def exp2(x: tl.tensor) -> tl.tensor:
    """The same instruction as `tl.exp2`."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@jit()
def log(x: tl.tensor) -> tl.tensor:
    """Within 2^-22, where `tl.log` takes thirty instructions."""
    log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return log2 * 0.6931471805599453
