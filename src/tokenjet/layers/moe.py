"""The feed-forward half of a layer with a mixture of experts."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenjet.core.spec import MoESpec, SigmoidRouting
from tokenjet.kernels.gates import add_gated
from tokenjet.kernels.moe.experts import experts
from tokenjet.kernels.moe.fused import fused_moe, is_short
from tokenjet.kernels.moe.route import Rule, route
from tokenjet.kernels.packed.experts import packed_experts
from tokenjet.layers.linear import Linear
from tokenjet.layers.mlp import MLP
from tokenjet.layers.norm import Norm
from tokenjet.quant.format import WeightFormat
from tokenjet.quant.packed import Packed


@dataclass(frozen=True, slots=True)
class Experts:
    """One projection of every expert."""

    weight: WeightFormat
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class SharedExpert:
    """One apart from the routed experts: its size or format differs, or it is adapted."""

    mlp: MLP
    gate: Tensor | None  # [1, width]


@dataclass(frozen=True, slots=True)
class MoE:
    spec: MoESpec
    router: Linear  # never quantized
    gate_up: Experts
    down: Experts
    fuses_norm: bool  # its shortest steps take the norm into their own kernels
    limit: float  # selects the activation, as in `experts`
    shared: SharedExpert | None = None  # if only the spec has one, it is the last expert
    choice_bias: Tensor | None = None  # float32, for sigmoid routing
    gains: Tensor | None = None  # multiply each expert's weight

    def __call__(self, norm: Norm, residual: Tensor, delta: Tensor, slots: Tensor | None) -> Tensor:
        """Tokens whose slot is negative are padding, and go to no expert.

        A fused step returns `[tokens, parts, width]`, for the next norm to add up.
        """
        if self.fuses(residual):
            return self.run_fused(norm, norm, residual, delta, slots)
        x = norm(residual, delta, None)  # the router takes its input unquantized
        routed = self.run(x.values, self.router(x), slots)
        if self.shared is None:
            return routed
        return add_gated(routed, self.shared.mlp.apply(x), x.values, self.shared.gate)

    def fuses(self, residual: Tensor) -> bool:
        values = self.gate_up.weight.values, self.down.weight.values
        return self.fuses_norm and is_short(residual, self._rule.places, *values, self._fp8_inputs)

    def run_fused(
        self,
        norm: Norm,
        router_norm: Norm,
        residual: Tensor,
        delta: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor:
        norms = norm.weight, router_norm.weight, norm.eps
        router = self.router.weight.values, self.router.bias
        terms: tuple[Any, ...] = *norms, *router, slots, *self._rule, *self._operands
        return fused_moe(residual, delta, *terms)

    def run(self, x: Tensor, logits: Tensor, slots: Tensor | None) -> Tensor:
        ids, weights = route(logits, slots, *self._rule)
        up, down = self.gate_up.weight, self.down.weight
        if isinstance(up, Packed) and isinstance(down, Packed):
            return packed_experts(x, ids, weights, *up.matrix, *down.matrix, self.limit)
        return experts(x, ids, weights, *self._operands)

    @property
    def _rule(self) -> Rule:
        spec, shared = self.spec, ""
        if spec.shared is not None and self.shared is None:
            shared = "gated" if spec.shared_gate else "whole"
        by = spec.sigmoid or SigmoidRouting(groups=1, open_groups=1, scale=1.0)
        sigmoid = self.choice_bias, by.groups, by.open_groups, by.scale
        return Rule(spec.per_token, spec.normalize, *sigmoid, self.gains, shared)

    @property
    def _fp8_inputs(self) -> bool:
        return self.gate_up.weight.quantizes_inputs and self.down.weight.quantizes_inputs

    @property
    def _operands(self) -> tuple[Any, ...]:
        up, down = self.gate_up, self.down
        matrices = *up.weight.operands, up.bias, *down.weight.operands, down.bias
        return *matrices, self.limit, self._fp8_inputs
