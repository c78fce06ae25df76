"""Gemma's parts: a norm on both sides of each half of a layer, and experts beside a dense MLP."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tokenjet.kernels.moe.beside import add_normed
from tokenjet.kernels.sandwich import sandwich_norm
from tokenjet.layers.mlp import GeluMLP
from tokenjet.layers.moe import MoE
from tokenjet.layers.norm import Norm


@dataclass(frozen=True, slots=True)
class SandwichNorm(Norm):
    """The norm ahead of one block, which also closes the block before, in one kernel."""

    delta_weight: Tensor | None = None  # of the norm on that block's output
    factor: Tensor | None = None  # multiplies the residual where that block ends a layer

    def _add_and_normalize(self, x: Tensor, delta: Tensor | None, scale: Tensor | None) -> Tensor:
        if delta is None:
            return Norm._add_and_normalize(self, x, None, scale)
        return sandwich_norm(x, delta, self.delta_weight, self.factor, self.weight, self.eps, scale)


@dataclass(frozen=True, slots=True)
class MLPWithExperts(GeluMLP):
    """Both read the residual, and have norms of their own on both sides."""

    moe: MoE
    router_norm: Norm
    experts_norm: Norm
    dense_gain: Tensor  # of the norm on the MLP's output
    sparse_gain: Tensor
    sum_ranks: Callable[[Tensor], Tensor] | None = None  # for the experts' parts

    def __call__(self, norm: Norm, residual: Tensor, delta: Tensor, slots: Tensor | None) -> Tensor:
        dense, moe = GeluMLP.__call__(self, norm, residual, delta, slots), self.moe
        if moe.fuses(residual):
            parts = moe.run_fused(self.experts_norm, self.router_norm, residual, None, slots)
        else:
            x = self.experts_norm(residual, None, None).values
            sparse = moe.run(x, moe.router(self.router_norm(residual, None, None)), slots)
            parts = (sparse if self.sum_ranks is None else self.sum_ranks(sparse))[:, None]
        return add_normed(dense, parts, self.dense_gain, self.sparse_gain, norm.eps)
