"""The experts' GEMMs by the streamed kernel, for loads that leave them bound by memory."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tokenjet.kernels.gemm.stream_plan import Plan, height_for
from tokenjet.kernels.launch import card, cdiv
from tokenjet.kernels.moe.grouped_gemm import BaseTile
from tokenjet.kernels.moe.pairs import Groups, Projection, activation
from tokenjet.kernels.quantize import GROUP


@dataclass(frozen=True, slots=True)
class StreamedTile(BaseTile):
    """Its `rows` are folded to 64, and a stage has `depth` such tiles."""

    depth: int = 4

    def __str__(self) -> str:
        return f"stream-m{self.tokens}-n{self.rows}-d{self.depth}-s{self.stages}"

    def _launch(
        self, x: Tensor, x_scales: Tensor | None, matrix: Projection, out: Tensor,
        out_scales: Tensor | None, ids: Tensor, weights: Tensor | None, groups: Groups | None,
        limit: float, gated: bool,
    ) -> None:
        shared, by_inputs = matrix.scale_layout.values()
        strides = cdiv(x.shape[1], GROUP), 1, by_inputs, int(by_inputs > 1), shared
        fold, programs = 64 // self.rows, card(x).multiprocessors
        height = min(height_for(len(ids), fold), self.tokens)
        plan = Plan(programs, height, fold, self.depth, self.stages, x_scales is not None)
        terms = x_scales, matrix.scales, matrix.bias, None
        routing = ids, weights, *(groups or (None, None)), limit, activation(limit)
        plan.run(out, x, matrix.weight, terms, strides, gated, routing)
