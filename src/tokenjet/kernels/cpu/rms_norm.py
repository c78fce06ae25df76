"""RMSNorm on the CPU, where a single row costs what its calls to PyTorch cost."""

import numpy as np
import torch
from torch import Tensor

from tokenjet.kernels.cpu.widen import widen
from tokenjet.kernels.rms_norm import rms_norm

_ZERO = torch.zeros((), device="cpu")


@rms_norm.register_kernel("cpu")
def rms_norm_cpu(
    x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, scale: Tensor | None
) -> Tensor:
    rows, width = x.shape
    if scale is not None or weight.dtype != x.dtype or (delta is not None and delta.dim() > 2):
        return rms_norm.reference(x, delta, weight, eps, scale)
    if delta is not None:
        x.add_(delta)
    wide = widen(x)
    if rows != 1:
        norms = torch.linalg.vector_norm(wide, dim=1, keepdim=True)
        return (wide * norms.square_().div_(width).add_(eps).rsqrt_()).mul_(weight).type_as(x)
    values = wide.numpy()
    mean_square = float(np.vdot(values, values)) / width + eps
    return torch.addcmul(_ZERO, x, weight, value=mean_square**-0.5 if mean_square else 0.0)
