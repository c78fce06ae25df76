"""FP8 to float32 with vector instructions. PyTorch's own cast takes one element at a time."""

import torch
from torch import Tensor

from tokenjet.kernels.quantize import FP8, GROUP


def widen(values: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """`values` in float32; if they are FP8, times `scale`.

    A tensor `scale` has one entry or all along the rows, and one or one per 128 along the columns.
    """
    if (dtype := values.dtype) != FP8:
        return values if dtype == torch.float32 else values.float()
    # Shifted by 7, an e4m3 is the float16 of 1/256 of its value, except that sign extension fills
    # the exponent's top bit. That bit belongs only to NaN, the one code whose increment carries.
    bits = values.view(torch.int8).short().mul_(128)
    bits ^= (bits + 128).bitwise_and_(0x4000)
    wide, scale = bits.view(torch.float16).float(), scale * 256
    if not isinstance(scale, Tensor) or scale.dim() < 2 or scale.shape[1] == 1:
        return wide.mul_(scale)
    whole = wide.shape[1] // GROUP
    wide[:, : whole * GROUP].unflatten(1, (whole, GROUP)).mul_(scale[:, :whole, None])
    wide[:, whole * GROUP :].mul_(scale[:, -1:])
    return wide
