"""Defines an operator, tunes its implementations, and exports a module that uses it."""

import torch
from torch import Tensor

from tokenjet import ops


@ops.custom_op("example::project")
def project(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


@project.register_fake
def _(x, weight):
    return x.new_empty(x.size(0), weight.size(0))


tunable = ops.Tunable(
    "example::project",
    reference=project.reference,
    tactics=[
        ops.Tactic("matmul", project.reference),
        ops.Tactic("mv", lambda x, w: torch.mv(w, x[0])[None], supports=lambda x, w: len(x) == 1),
        ops.Tactic("transposed", lambda x, w: (w @ x.T).T.contiguous()),
    ],
    dynamic={0: 0},
    buckets=[1, 8, 64],
    weights=[1],
)
project.register_kernel(["cpu", "cuda"], tunable)


class Head(torch.nn.Module):
    def forward(self, x, weight):
        return project(x, weight).argmax(-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
x, weight = torch.randn(8, 512, device=device), torch.randn(1024, 512, device=device)

for result in tunable.tune(x, weight):
    times = ", ".join(f"{name} {time:.0f} us" for name, time in result.times_us.items())
    print(f"up to {result.bucket} rows: {result.winner} wins ({times})")

torch.testing.assert_close(project(x, weight), x @ weight.T, atol=1e-3, rtol=1e-3)
print(torch.export.export(Head(), (x, weight)).graph)
