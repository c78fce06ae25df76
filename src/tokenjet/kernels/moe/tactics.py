"""The ways to run a layer's experts: which kernels to launch, and with which tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenjet.kernels.launch import cdiv, launch, power_of_two
from tokenjet.kernels.moe.dequant_gemm import grouped_dequant
from tokenjet.kernels.moe.gemv import Strip
from tokenjet.kernels.moe.grouped_gemm import BaseTile
from tokenjet.kernels.moe.mxfp4_gemm import grouped_mxfp4
from tokenjet.kernels.moe.mxfp4_gemv import row_mxfp4
from tokenjet.kernels.moe.pairs import Projection, activation, empty_fp8, group, weighted_sum
from tokenjet.kernels.quantize import quantize_triton


def unpack_arguments(*rest: Any) -> tuple[Projection, Projection, float, bool]:
    """The arguments of `experts` that follow the routing: up, down, limit and fp8_inputs."""
    return Projection(*rest[:4]), Projection(*rest[4:8]), rest[8], rest[9]


@dataclass(frozen=True, slots=True)
class Grouped:
    """Multiplies on the tensor cores in the weights' own type, FP8 or 16 bits."""

    up: BaseTile
    down: BaseTile

    def __str__(self) -> str:
        return f"up-{self.up}-down-{self.down}"

    def holds(self, tokens: int) -> bool:
        """Whether one tile has a row for every token, so that nothing needs grouping."""
        return tokens <= self.up.tokens == self.down.tokens == 16

    def parts(
        self, x: Tensor, ids: Tensor, weights: Tensor | None, *rest: Any,
        quantized: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Each pair's output, `[pairs, width]`. Only tokens that it `holds` may have `weights`."""
        up, down, limit, fp8_inputs = unpack_arguments(*rest)
        groups = None
        if not self.holds(len(x)):
            quantized = empty_fp8(x, *x.shape) if fp8_inputs else None
            groups = group(ids, len(up.weight), x, *(quantized or ()))
        elif fp8_inputs and quantized is None:
            scales = empty_fp8(x, *x.shape)[1]
            quantized = quantize_triton(x, scales), scales
        values, x_scales = quantized or (x, None)
        active = self.up.gate_up(values, x_scales, up, ids, groups, limit)
        out = x.new_empty((ids.numel(), x.shape[1]))
        return self.down.down(*active, down, ids, weights, groups, out)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        return weighted_sum(self.parts(x, ids, None, *rest), ids, weights)


@dataclass(frozen=True, slots=True)
class Gemv:
    """Runs each pair alone, with FP8 or 16-bit weights."""

    up: Strip
    down: Strip

    def __str__(self) -> str:
        return f"gemv-up-{self.up}-down-{self.down}"

    def parts(self, x: Tensor, ids: Tensor, weights: Tensor | None, *rest: Any) -> Tensor:
        up, down, limit, fp8_inputs = unpack_arguments(*rest)
        between = torch.float32 if fp8_inputs else x.dtype  # so that it is rounded only once
        active = self.up(x, up, ids, None, limit, fp8_inputs, True, between)
        return self.down(active, down, ids, weights, 0.0, fp8_inputs, False, x.dtype)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        return weighted_sum(self.parts(x, ids, None, *rest), ids, weights)


@dataclass(frozen=True, slots=True)
class Mxfp4Gemv:
    """Runs each pair alone, with MXFP4 weights."""

    def __str__(self) -> str:
        return "row"

    def parts(self, x: Tensor, ids: Tensor, weights: Tensor | None, *rest: Any) -> Tensor:
        up, down, limit, _ = unpack_arguments(*rest)

        def gemv(x: Tensor, matrix: Projection, gated: bool) -> Tensor:
            tiles, pairs = matrix.weight.shape[1], ids.numel()
            out = x.new_empty((pairs, tiles * 16 // (1 + gated)))
            launch(
                row_mxfp4, (tiles, pairs), x, *matrix, out, ids, None if gated else weights, limit,
                N=tiles * 16, K=x.shape[1], COUNT=ids.shape[1], GATED=gated,
                ACT=activation(limit),
            )
            return out

        return gemv(gemv(x, up, gated=True), down, gated=False)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        return weighted_sum(self.parts(x, ids, None, *rest), ids, weights)


@dataclass(frozen=True, slots=True)
class Dequantizing:
    """Widens the weights, in tiles of `tokens` × `rows`. With `tokens` 1, each pair is a tile."""

    tokens: int
    rows: int
    depth: int
    stages: int
    warps: int = 4
    sizes: int = 1  # tile heights to choose from, each half of the one before
    gluon: bool = False

    def __str__(self) -> str:
        tile = f"n{self.rows}-k{self.depth}-s{self.stages}-w{self.warps}" + "-gluon" * self.gluon
        return f"few-{tile}" if self.tokens == 1 else f"grouped-m{self.tokens}x{self.sizes}-{tile}"

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        up, down, limit, _ = unpack_arguments(*rest)
        (tokens, width), count, experts = x.shape, ids.shape[1], len(up.weight)
        pairs, inner = tokens * count, up.weight.shape[1] * (1 if up.gains is None else 16) // 2
        groups = group(ids, experts, x) if self.tokens > 1 else None
        tiles = pairs if groups is None else groups.most_tiles(pairs, self.tokens)

        def gemm(x: Tensor, matrix: Projection, rows: int, gated: bool) -> Tensor:
            out, layout = x.new_empty((pairs, rows // (1 + gated))), matrix.scale_layout
            depth = min(self.depth, 128) if layout["GROUPS"] > 1 else self.depth
            own = {**layout, "BK": depth, "num_stages": self.stages}
            if self.gluon:
                own = {"STAGES": self.stages, "DEPTH": self.depth // 64}
            launch(
                grouped_mxfp4 if self.gluon else grouped_dequant, (cdiv(rows, self.rows), tiles),
                x, *matrix, out, ids, *(groups or (None, None)), tokens, limit, EXPERTS=experts,
                N=rows, K=x.shape[1], COUNT=count, GATED=gated, ACT=activation(limit),
                BE=power_of_two(experts), BM=max(self.tokens, 16), BN=self.rows, SIZES=self.sizes,
                num_warps=self.warps, **own,
            )
            return out

        return weighted_sum(gemm(gemm(x, up, 2 * inner, True), down, width, False), ids, weights)
