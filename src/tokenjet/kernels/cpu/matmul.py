"""`x [M, K]` times `w [N, K]` transposed, by whichever tactic suits the CPU and the size."""

import platform
from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.kernels.cpu.widen import widen
from tokenjet.ops import Tactic, Tunable

_SLAB_ROWS = 16
_FLIPPED_OUTPUTS = range(513, 768)  # where oneDNN is slower for each weight than on either side
_WIDENED_PER_THREAD = 1 << 19  # elements: few enough to be multiplied before they leave the cache
_SMALL = 1 << 16  # elements of a weight, below which only the cost of the call counts
_REPACKED_IN_CACHE = 400_000  # elements of a weight, below which repacking it costs little
_FLIPPED_ON_INTEL = 1 << 20  # elements of a weight, below which oneDNN's cost for a call shows
_HAS_MKL = torch.backends.mkl.is_available()
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _has_arithmetic(name: str) -> bool:
    ask: Callable[[], bool] = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)
    return ask()


def _is_intel() -> bool:
    try:
        with open("/proc/cpuinfo", "rb") as info:
            return b"GenuineIntel" in info.read(256)
    except OSError:
        return "GenuineIntel" in platform.processor()


_ON_INTEL = _is_intel()  # MKL takes its best paths only there
_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
_NATIVE = {torch.bfloat16: _has_arithmetic("bf16"), torch.float16: _has_arithmetic("fp16")}
_EMULATED = {dtype for dtype, native in _NATIVE.items() if not native}
# With AVX-512 oneDNN takes bfloat16 even where it has to emulate the arithmetic.
_EMULATED_BY_ONEDNN = _LANES == 16 and not getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
# Only `F.linear` widens in registers, and on Intel its float32 runs at the memory's speed.
_PLAIN_FOR_ONE_ROW = _EMULATED | ({torch.float32} if _HAS_MKL and _ON_INTEL else set())


def _plain(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, w, bias)


def _transposed(y: Tensor, rows: int, bias: Tensor | None) -> Tensor:
    """The first `rows` columns of contiguous `y`, as rows."""
    (N, M), count = y.shape, y.numel()
    if count:  # shuffling a pixel's channels is a transpose, and unlike `contiguous` is vectorized
        y = torch.channel_shuffle(y.as_strided((1, count, 1, 1), (count, 1, count, count)), N)
    y = y.view(M, N)[:rows]
    return y if bias is None else y.add_(bias)


def _slabs(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """A batch of thin products. MKL may run a matrix-vector product on one thread, but not this."""
    (N, K), M = w.shape, x.shape[0]
    count = N // _SLAB_ROWS
    if M > 1:
        y = torch.bmm(w.view(count, -1, K), x.t().expand(count, K, M))
        return _transposed(y.view(N, M), M, bias)
    slabs = w.as_strided((count, K, _SLAB_ROWS), (_SLAB_ROWS * K, 1, K))
    y = torch.bmm(x.expand(count, M, K), slabs).view(M, N)
    return y if bias is None else y.add_(bias)


@lru_cache(maxsize=128)
def _padded_order(rows: int) -> Tensor:
    return torch.arange(rows + -rows % _LANES, device="cpu").clamp_(max=rows - 1)


def _padded(x: Tensor) -> Tensor:
    """`x` with its last row repeated up to whole vectors, which are faster."""
    rows = x.shape[0]
    return x.index_select(0, _padded_order(rows)) if rows % _LANES else x.contiguous()


def _flipped(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """For a few rows of `x`, MKL is faster with the weights on the left."""
    return _transposed(torch.mm(w, _padded(x).t()), x.shape[0], bias)


def _onednn(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its stride
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), w, bias, "none", [], "")


def _streamed(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN repacks its second operand on each call, so let that be the small one."""
    y = torch.ops.mkldnn._linear_pointwise(w, _padded(x), None, "none", [], "")
    return _transposed(y, x.shape[0], bias)


def widened_product(x: Tensor, w: Tensor, scales: Tensor | None) -> Tensor:
    """Multiply in float32, widening a part of `w` at a time. In FP8 it has `scales [N, groups]`."""
    x, (N, K) = x.float(), w.shape
    step = max(_WIDENED_PER_THREAD * torch.get_num_threads() // max(K, 1) // 64, 1) * 64
    y = x.new_empty((x.shape[0], N))
    for first in range(0, N, step):
        rows = slice(first, first + step)
        part = widen(w[rows], 1.0 if scales is None else scales[rows])
        y[:, rows] = _BY_NAME[_default(x, part, None)].run(x, part, None)
    return y


def _widened(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    y = widened_product(x, w, None)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _slabs_take(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    return w.shape[0] % _SLAB_ROWS == 0 and w.is_contiguous() and x.shape[0] <= 64


def _onednn_takes(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    return _HAS_ONEDNN and _NATIVE.get(x.dtype, x.dtype == torch.float32) and w.is_contiguous()


def _default(x: Tensor, w: Tensor, bias: Tensor | None) -> str:
    rows = x.shape[0]
    if not rows or w.numel() < _SMALL:
        return "plain"
    if x.dtype == torch.bfloat16 and _EMULATED_BY_ONEDNN:
        return "plain" if rows < 12 else "widened"
    if x.dtype in _NATIVE:  # without the arithmetic, PyTorch widens the weights anew for each row
        return "plain" if _NATIVE[x.dtype] or rows < 4 else "widened"
    if not _HAS_MKL or rows == torch.get_num_threads() == 1:
        return "plain"
    if _ON_INTEL:
        if not 4 <= rows < 64 or not _onednn_takes(x, w, bias):
            return "plain"
        return "onednn" if rows < 8 else "flipped" if w.numel() < _FLIPPED_ON_INTEL else "streamed"
    if rows <= 4:
        return "slabs" if _slabs_take(x, w, bias) else "plain"
    if not _onednn_takes(x, w, bias):
        return "plain"
    if rows > 64 or w.numel() < _REPACKED_IN_CACHE:
        return "onednn"
    return "flipped" if w.shape[0] in _FLIPPED_OUTPUTS else "streamed"


_TACTICS = [
    Tactic("plain", _plain),
    Tactic("slabs", _slabs, _slabs_take),
    Tactic("onednn", _onednn, _onednn_takes),
    Tactic("streamed", _streamed, _onednn_takes),
    Tactic("flipped", _flipped, lambda x, w, bias: x.dtype not in _EMULATED),
    Tactic("widened", _widened, lambda x, w, bias: x.dtype in _NATIVE),
]
_BY_NAME = {tactic.name: tactic for tactic in _TACTICS}

MATMUL = Tunable(
    "tokenjet::cpu_matmul", reference=_plain, tactics=_TACTICS, dynamic={0: 0},
    buckets=(1, 2, 4, 8, 16, 32, 64, 256), default=_default, weights=(1,),
)


def product(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """`MATMUL`, less the cost of choosing where there is no contest."""
    if x.shape[0] == 1 and x.dtype in _PLAIN_FOR_ONE_ROW:
        return F.linear(x, w, bias)
    return MATMUL(x, w, bias)
