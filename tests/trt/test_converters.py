"""Each test is one engine with many outputs, as tracing and building take longer than an op."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.trt.checks import EXACT, agree, check, compile_function, whole

B, N = Dim("b", min=1, max=8), Dim("n", min=3, max=20)
SIZES = [(3, 5), (1, 3), (8, 20)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float_arithmetic(dtype):
    def function(x, y):
        size = x.abs()
        return (
            *(x + y, x - y, x * y, x / y, torch.add(x, y, alpha=2), 2 - x, x * 0.1, 1 / y, -x),
            *(x.exp(), size.log(), size.sqrt(), size.rsqrt(), x.sin(), x.cos(), x.erf()),
            *(x.ceil(), x.floor(), x.round(), x**2, x**3, size**0.7, 2**x, size**y),
            *(x.relu(), x.sigmoid(), x.tanh(), F.silu(x), F.leaky_relu(x, 0.2), F.relu6(x * 4)),
            *(x.clamp(-0.5, 0.5), x.clamp(min=0), x.clamp(max=y), x.maximum(y), x.minimum(y)),
            *(torch.where(x > y, x, 0.0), x.masked_fill(x < 0, -math.inf), x / x.shape[1]),
            *(F.gelu(x), F.gelu(x, approximate="tanh")),
        )

    def make(b, n):
        return torch.randn(b, n).to(dtype), torch.randn(n).to(dtype)

    check(function, make, ({0: B, 1: N}, {0: N}), SIZES)


def test_integer_arithmetic_and_promotion():
    def function(a, b, x):
        return (
            *(
                a + b,
                a * b,
                a - 3,
                a // b,
                a % b,
                a % -3,
                a.fmod(b),
                a.div(b, rounding_mode="trunc"),
                a / b,
            ),
            *(a**3, a.abs(), -a, a.relu(), a.floor(), a.clamp(-1, 2), a + 0.5, a * x, a + 2**40),
            *(b + a.sum(), x.long(), x.bool(), a.half() + x, (a > 0) + (b > 0), (a > 0) * x),
            *(a + a.shape[0] // 2, a * (a.shape[1] % 3), b < 0.5, a == x, b > a.shape[1] - 4),
        )

    def make(b, n):
        divisors = torch.tensor([-3, -2, 1, 2, 5], dtype=torch.int32)[torch.randint(5, (n,))]
        return whole(b, n, dtype=torch.int64), divisors, whole(b, n) / 2

    check(function, make, ({0: B, 1: N}, {0: N}, {0: B, 1: N}), SIZES, **EXACT)


def test_comparisons_and_logic_with_nan():
    def function(x, y):
        p, q = x > 0, y <= 0
        return (
            *(x == y, x != y, x < y, x <= y, x > y, x >= y, x >= 1, x.isnan(), x.isinf()),
            *(p & q, p | q, p ^ q, ~p, p == q, p < q, x.logical_and(y), x.logical_not()),
        )

    def make(b, n):
        pool = torch.tensor([0, 1, -1, math.nan, math.inf, -math.inf])
        return pool[torch.randint(6, (b, n))], pool[torch.randint(6, (n,))]

    check(function, make, ({0: B, 1: N}, {0: N}), SIZES)


def test_rearranging():
    def function(x):
        b, n, _ = x.shape
        written = x.clone()
        written[:, 1], written[..., ::2] = x[:, 0], x[..., 1:2]
        return (
            *(x.reshape(-1), x.view(b * n, 2, 2), x.permute(2, 0, 1), x.transpose(0, 1).flatten()),
            *(
                x[:, None],
                x[..., :1].squeeze(-1),
                x[:, :1].expand(2, b, n, 4),
                x.repeat(2, 1, 2, 3),
            ),
            *(x[:, 1:], x[:, -2:], x[:, :-1], x[:, ::2], x[..., 1:99], x[..., 4:], x[:, n - 1]),
            *(x[-1], x[:, -2], *x.split([1, 3], -1), *x.split([1, n - 1], 1), *x.unbind(2)),
            *(torch.cat([x, x[:, 1:]], 1), torch.stack([x, x], -1), x.flip(0, 1), written),
            *(F.pad(x, (1, 2, 0, 1), value=1), F.pad(x, (-1, 2)), x, x, x.tril(1), x.roll(1, 2)),
        )

    def make(b, n):
        return (whole(b, n, 4),)

    check(function, make, ({0: B, 1: Dim("n", min=4, max=20)},), [(3, 5), (1, 4), (8, 20)], **EXACT)


def test_making_tensors():
    def function(x):
        b, n = x.shape
        return (
            *(
                torch.arange(n),
                torch.arange(2, 3 * n, 3),
                torch.arange(n, 0, -1, dtype=torch.int32),
            ),
            *(torch.arange(0, 2, 0.25), torch.zeros(b, 2), torch.ones_like(x, dtype=torch.bool)),
            *(torch.full((n,), b), x.new_full((2,), -math.inf), torch.tensor([1, 2]) * b, b * n),
        )

    check(function, lambda b, n: (torch.randn(b, n),), ({0: B, 1: N},), SIZES, **EXACT)


def test_reductions():
    def function(x, ties):
        return (
            *(
                x.sum(),
                x.sum(1),
                x.sum((0, -1), keepdim=True),
                x.mean(),
                x.mean(-1),
                (x > 0).sum(1),
            ),
            *(x.max(), x.min(), x.amax(1), x.amin((0, 2)), (x > 1).any(), (x > -1).all(1)),
            *(ties.argmax(1), ties.argmin(0, keepdim=True), ties.argmax(), ties.cumsum(1)),
            *(x.argmax(-1), x.where(x < 1, math.nan).argmax(1), x.cumsum(0), (x > 0).cumsum(-1)),
            *(x.softmax(1), x.log_softmax(-1), x.half().softmax(-1), x.sum().sum(0)),
        )

    def make(b, n):
        return whole(b, n, 4) / 2, whole(b, n, dtype=torch.int64)

    check(function, make, ({0: B, 1: N}, {0: B, 1: N}), SIZES)


def test_normalizations():
    def function(x, w, c):
        return (
            *(F.layer_norm(x, [6], w, w), F.layer_norm(x, x.shape[1:]), F.rms_norm(x, [6], w)),
            *(F.group_norm(x, 2, c, c), F.batch_norm(x, c, c.abs() + 1, c, c)),
        )

    def make(b):
        return torch.randn(b, 4, 6), torch.randn(6), torch.randn(4)

    check(function, make, ({0: B}, None, None), [3, 1, 8])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_matrix_products(dtype):
    def function(x, w, v):
        return (
            *(x @ w.T, x @ v, v @ w.T, v @ v, x @ x.mT, torch.bmm(x, x.mT), torch.mm(x[0], w.T)),
            *(F.linear(x, w), F.linear(x, w, w[:, 0]), F.linear(v, w), F.linear(x, v)),
            torch.addmm(w[:, 0], x[0], w.T, beta=2, alpha=3),
            torch.addmm(w[:, 0] * math.nan, x[0], w.T, beta=0),
            torch.einsum("bnk,ok->bon", x, w),
        )

    def make(b, n):
        return whole(b, n, 4, dtype=dtype), whole(6, 4, dtype=dtype), whole(4, dtype=dtype)

    check(function, make, ({0: B, 1: N}, None, None), SIZES, **EXACT)


def test_attention():
    def function(q, k, mask):
        attend, wide = F.scaled_dot_product_attention, k.repeat_interleave(2, 1)
        additive = torch.where(mask, q[:, :1, :, :1], -math.inf)
        return (
            *(attend(q, wide, wide), attend(q, wide, wide, is_causal=True, scale=0.2)),
            *(attend(q, k, -k, mask, enable_gqa=True), attend(q, wide, wide, additive)),
        )

    def make(b, n):
        mask = torch.rand(n, 7) > 0.4
        mask[1] = False  # a query that sees nothing
        return torch.randn(b, 4, n, 8), torch.randn(b, 2, 7, 8), mask

    check(function, make, ({0: B, 2: N}, {0: B}, {0: N}), SIZES)


def test_convolution_and_pooling():
    def function(x, w):
        return (
            *(F.conv2d(x, w, w[:, 0, 0, 0], 2, 1), F.conv2d(x, w[:, :2], None, 1, (2, 1), 2, 2)),
            *(F.conv1d(x[..., 0], w[..., 0], padding=1), F.conv3d(x[:, :, None], w[:, :, None])),
            *(F.max_pool2d(x, 2), F.max_pool2d(x, (3, 2), 1, 1), F.max_pool2d(x[0], 2)),
            *(F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
            *(F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x[:, :, :6], (3, 2))),
        )

    def make(b, n):
        return whole(b, 4, n, 8), whole(6, 4, 3, 3)

    dims = ({0: B, 2: 2 * Dim("half", min=4, max=10) + 1}, None)
    check(function, make, dims, [(3, 11), (1, 9), (8, 21)])


def test_reading_by_index():
    def function(x, i, j):
        plain = i.abs()
        return (
            *(x[:, i], x[..., i], x[:, i[:, None], j], x[j * 0, :, i[:, None]], x[:, -1, j]),
            *(x.index_select(1, plain), F.embedding(plain, x[0]), x.gather(2, x.long().abs() % 4)),
        )

    def make(b, n):
        return whole(b, 5, 4), torch.randint(-3, 4, (n,)), torch.tensor([-1, 2], dtype=torch.int32)

    dims = ({0: B}, {0: Dim("n", max=20)}, None)
    check(function, make, dims, [*SIZES, (2, 0), (2, 1)], **EXACT)


DECLINED = {
    "float64": lambda x: x.double() + 1,
    "no converter": lambda x: x.sort().values,
    "remainder": lambda x: x % 0.3,
    "bitwise": lambda x: x.long() & 3,
    "integer power": lambda x: x.long() ** 7,
    "matrices of floats": lambda x: x.long() @ x.long(),
    "dilated": lambda x: F.max_pool2d(x, 2, dilation=2),
    "ceil_mode": lambda x: F.avg_pool2d(x, 3, ceil_mode=True),
    "only the first": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "multiples": lambda x: F.adaptive_avg_pool2d(x, 3),
    "transposed": lambda x: F.conv_transpose2d(x, x.transpose(0, 1)),
    "allows 8": lambda x: x.view(1, 1, 1, 1, 1, 1, 1, 4, 4),
    "depends on the data": lambda x: x[x > 0],
}


def test_inexact_forms_are_left_to_pytorch_with_their_reasons():
    def function(x):
        return [each(x) for each in DECLINED.values()]

    program = compile_function(function, (whole(1, 1, 4, 4),))
    reasons = str(program.report)
    assert [words for words in DECLINED if words not in reasons] == []
    agree(program, function, (whole(1, 1, 4, 4),))


def test_padding_to_a_length_may_add_or_cut():
    def function(x):
        return F.pad(x, (0, 8 - x.shape[1]), value=9), F.pad(x, (8 - x.shape[1], 1))

    check(function, lambda n: (whole(2, n),), ({1: N},), [5, 3, 8, 20], **EXACT)
