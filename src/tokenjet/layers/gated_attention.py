"""Attention whose output passes a sigmoid gate, which is projected from the same input."""

from dataclasses import dataclass, field

from torch import Tensor

from tokenjet.kernels.gates import sigmoid_gate
from tokenjet.layers.attention import Attention, Batch
from tokenjet.layers.linear import Linear
from tokenjet.layers.norm import Norm


@dataclass(frozen=True, slots=True)
class GatedAttention(Attention):
    gate: Linear = field(kw_only=True)

    def __call__(self, norm: Norm, residual: Tensor, delta: Tensor | None, batch: Batch) -> Tensor:
        x = norm(residual, delta, self.qkv)
        attended = batch.attend(self, self.qkv(x), None)
        # The gate comes last, so that its weights arrive while attention's short kernels run.
        return sigmoid_gate(attended, self.gate(x), self.out.weight.static_scale)
