"""Copy a few int32 between pinned host memory and the GPU, in a kernel.

A memcpy between two graphs hands the stream to a copy engine and back, while the GPU idles. A
kernel reaches pinned memory by itself. It neither starts early nor lets the next one, so it is
ordered in its stream as a memcpy is. It is no custom op, since its tensors are on two devices.
"""

from __future__ import annotations

from torch import Tensor

from tokenjet.kernels.launch import cdiv, jit, launch, tl

_BLOCK = 512


def host_copy(target: Tensor, source: Tensor) -> None:
    """Both are flat and of one length. The host's must be pinned, and kept until it has run."""
    if target.is_cuda or source.is_cuda:
        host_copy_triton(target, source)
    else:
        target.copy_(source)


@jit("target", "source", "count")
def _host_copy(target: tl.tensor, source: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i, tl.load(source + i, i < count, volatile=True), i < count)


def host_copy_triton(target: Tensor, source: Tensor) -> None:
    count = target.numel()
    launch(_host_copy, (cdiv(count, _BLOCK),), target, source, count, BLOCK=_BLOCK)
