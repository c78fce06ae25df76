"""Let a kernel tell L2 to evict first what it reads by TMA. Triton has no way to say so.

A step reads its weights once, so the room in L2 is better left to what is read again.
"""

from __future__ import annotations

import re
from functools import wraps
from typing import Any

from tokenjet.kernels.launch import jit, tl, triton

_BULK_LOAD = re.compile(r"(cp\.async\.bulk\.tensor\S+::complete_tx::bytes) (.*);")
_EVICT_FIRST = 0x12F0000000000000  # what `createpolicy.fractional.L2::evict_first` gives


@jit()
def read_tiles_once() -> None:
    """Applies to every bulk load of the kernel that calls it."""
    tl.inline_asm_elementwise("// tokenjet: read once $0", "=r", [], tl.int32, False, 1)


def _add_hints() -> None:
    """Edit the PTX of the kernels that ask for it. All others compile as before."""
    from triton.backends.nvidia.compiler import CUDABackend

    make_ptx = CUDABackend.make_ptx

    @wraps(make_ptx)
    def with_hints(*args: Any, **named: Any) -> str:
        ptx: str = make_ptx(*args, **named)
        if "// tokenjet: read once" not in ptx:
            return ptx
        return _BULK_LOAD.sub(rf"\1.L2::cache_hint \2, {_EVICT_FIRST};", ptx)

    CUDABackend.make_ptx = with_hints


if triton is not None:
    _add_hints()
