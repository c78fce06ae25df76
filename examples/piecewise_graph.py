"""Runs a block through piecewise CUDA graphs, by hand and with `torch.compile`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenjet import graphs, ops


@graphs.eager
@ops.custom_op("example::attention", mutates_args=["out"])
def attention(out: Tensor, qkv: Tensor) -> None:
    q, k, v = qkv[None].chunk(3, dim=-1)
    out.copy_(F.scaled_dot_product_attention(q, k, v, is_causal=True)[0])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        mixed = torch.empty_like(x)
        attention(mixed, self.qkv(x))
        return x + self.out(mixed)


device = "cuda" if torch.cuda.is_available() else "cpu"
block = Block(64).to(device)
piecewise = graphs.PiecewiseGraph(block, token_counts=[16, 64, 128])
compiled = torch.compile(block, backend="tokenjet", options={"token_counts": [16, 64, 128]})

with torch.inference_mode():
    for tokens in (10, 100, 90, 128, 300):
        x = torch.randn(tokens, 64, device=device)
        torch.testing.assert_close(piecewise(x), block(x))
        torch.testing.assert_close(compiled(x), block(x))
        print(f"{tokens} tokens on {device}: all three agree")
