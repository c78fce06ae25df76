"""Time the experts' half of a layer at several models' shapes, beside its floor and beside vLLM.

    python benchmarks/experts.py [--models qwen3-30b ...] [--formats fp8 bf16] [--tokens 1 64 ...]

A call adds to the residual, normalizes, runs the router, routes, runs the experts and adds their
outputs into the next norm. Each figure is the median of CUDA graph replays. The calls of a replay
have their own tokens and routers and take turns among copies of the weights, so none finds its
experts in L2. Both sides run their default tiles, on random weights. vLLM's `fused_topk` and
`fused_experts` are timed, with tokenjet's norms and router, where `vllm` can be imported.

The floor is the chosen experts' bytes or operations, whichever takes longer on an H100.
"""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tokenjet.kernels.gemm.linear import linear
from tokenjet.kernels.launch import cdiv, compiling
from tokenjet.kernels.moe.experts import experts
from tokenjet.kernels.moe.fused import fused_moe, is_short
from tokenjet.kernels.moe.pairs import Projection
from tokenjet.kernels.moe.route import Rule, route
from tokenjet.kernels.rms_norm import rms_norm
from tokenjet.ops.timing import CudaTimer

FP8, BF16, EPS = torch.float8_e4m3fn, torch.bfloat16, 1e-6
BYTES_PER_US, FLOPS_PER_US = 3.165e6, {FP8: 1408e6, BF16: 798e6}


class Shape(NamedTuple):
    experts: int
    chosen: int
    width: int
    inner: int


MODELS = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3-235b/4": Shape(128, 8, 4096, 384),  # one of four ranks
    "qwen3-next": Shape(512, 10, 2048, 512),
    "glm-4.7-flash": Shape(64, 4, 2048, 1536),
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
    "mixtral": Shape(8, 2, 4096, 14336),
}


class Call(NamedTuple):
    x: Tensor
    delta: Tensor
    gain: Tensor
    router: Tensor
    chosen: int
    up: Projection
    down: Projection


def projection(count: int, rows: int, columns: int, dtype: torch.dtype) -> Projection:
    weight = torch.randn(count, rows, columns, dtype=BF16)
    if dtype == BF16:
        return Projection(weight.mul_(columns**-0.5), None, None, None)
    scales = (torch.rand(count, rows // 128, columns // 128) + 0.5) * columns**-0.5 / 64
    return Projection(weight.mul_(64).to(FP8), scales, None, None)


def calls(shape: Shape, layers: list[tuple[Projection, Projection]], tokens: int) -> list[Call]:
    draw = partial(torch.randn, dtype=BF16)
    gain = torch.ones(shape.width, dtype=BF16)
    return [
        Call(
            *draw(2, tokens, shape.width),
            gain,
            draw(shape.experts, shape.width) * shape.width**-0.5,
            shape.chosen,
            *layers[i % len(layers)],
        )
        for i in range(12 if tokens <= 64 else 2)
    ]


def ours(x, delta, gain, router, chosen, up, down) -> None:
    weights = *up, *down, 0.0, up.weight.dtype == FP8
    if is_short(x, chosen, up.weight, down.weight, weights[-1]):
        out = fused_moe(
            x, delta, gain, gain, EPS, router, None, None, *Rule(chosen, True), *weights
        )
    else:
        normed = rms_norm(x, delta, gain, EPS, None)
        routing = route(linear(normed, router, None, False), None, chosen, True)
        out = experts(normed, *routing, *weights)
    rms_norm(x, out, gain, EPS, None)


def theirs(x, delta, gain, router, chosen, up, down) -> None:
    from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    fp8 = None
    if up.scales is not None:
        fp8 = fp8_w8a8_moe_quant_config(up.scales, down.scales, block_shape=[128, 128])
    normed = rms_norm(x, delta, gain, EPS, None)
    weights, ids, _ = fused_topk(normed, linear(normed, router, None, False), chosen, True)
    out = fused_experts(normed, up.weight, down.weight, weights, ids, quant_config=fp8)
    rms_norm(x, out, gain, EPS, None)


def floor_us(shape: Shape, dtype: torch.dtype, tokens: int) -> float:
    used = shape.experts * (1 - (1 - shape.chosen / shape.experts) ** tokens)
    size = 3 * shape.width * shape.inner
    reading = used * size * dtype.itemsize / BYTES_PER_US
    return max(reading, 2 * tokens * shape.chosen * size / FLOPS_PER_US[dtype])


def time_us(timer: CudaTimer, function: Callable[..., None], batch: list[Call]) -> float:
    function(*batch[0])
    timer.load([partial(function, *call) for call in batch])
    return timer.median_us(7) / len(batch)


def report(timer: CudaTimer, name: str, dtype: torch.dtype, sizes: list[int], vllm: bool) -> None:
    count, _, width, inner = shape = MODELS[name]
    copies = max(cdiv(1 << 30, 3 * count * width * inner * dtype.itemsize), 2)
    layers = [
        (projection(count, 2 * inner, width, dtype), projection(count, width, inner, dtype))
        for _ in range(copies)
    ]
    batches = {tokens: calls(shape, layers, tokens) for tokens in sizes}
    with compiling():
        for batch in batches.values():
            ours(*batch[0])
    print(f"\n{name}, {str(dtype).removeprefix('torch.')}")
    print("tokens        µs     floor  of floor", "     vLLM  speed-up" * vllm)
    for tokens, batch in batches.items():
        own, floor = time_us(timer, ours, batch), floor_us(shape, dtype, tokens)
        line = f"{tokens:6} {own:9.1f} {floor:9.1f} {floor / own:9.0%}"
        if vllm:
            other = time_us(timer, theirs, batch)
            line += f" {other:9.1f} {other / own:9.2f}"
        print(line, flush=True)


@torch.inference_mode()
def main() -> None:
    formats = {"fp8": FP8, "bf16": BF16}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 512, 2048, 8192])
    flags = parser.parse_args()
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    timer, vllm = CudaTimer(torch.device("cuda", 0)), importlib.util.find_spec("vllm") is not None
    for name in flags.models:
        for form in flags.formats:
            report(timer, name, formats[form], flags.tokens, vllm)


if __name__ == "__main__":
    main()
