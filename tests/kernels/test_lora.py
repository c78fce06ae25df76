"""The adapters' kernels at Llama-8B's sizes, with decodes of mixed slots ahead of one prompt."""

import pytest
import torch

from tests.kernels.checks import error
from tokenjet.kernels.lora import lora_shrink, lora_swiglu
from tokenjet.ops.invariance import invariance

pytestmark = pytest.mark.gpu


def operands(tokens, inputs=14336, outputs=28672, rank=16):
    torch.manual_seed(0)
    shapes = (tokens, inputs), (tokens, outputs), (8, 2 * rank, inputs), (8, outputs, rank)
    x, y, a, b = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    slots = torch.randint(-1, 8, (tokens,), dtype=torch.int32, device="cuda")
    slots[0], slots[64:] = 5, 3
    modules = (torch.arange(outputs, device="cuda") >= outputs // 2).int()
    return x, y, slots, a / inputs**0.5, b / rank**0.5, modules


def adapted(x, y, slots, a, b, modules):
    return lora_swiglu(y, lora_shrink(x, a, slots), b, modules, slots)


@pytest.mark.parametrize("tokens", [1, 8, 64, 256, 1100])
def test_a_step_is_right_and_repeatable(tokens):
    x, y, slots, a, b, modules = args = operands(tokens)
    expected = lora_swiglu.reference(y, lora_shrink.reference(x, a, slots), b, modules, slots)
    assert error(first := adapted(*args), expected) < 1e-2
    assert all(adapted(*args).equal(first) for _ in range(5))


@pytest.mark.parametrize("rank", [16, 48])
def test_under_invariance_a_token_has_the_same_bits_beside_any_others(rank):
    *by_token, a, b, modules = operands(1100, rank=rank)
    with invariance():
        whole = adapted(*by_token, a, b, modules)
        for some in (slice(1), slice(3, 16), slice(50, 90), slice(70, 700)):
            assert adapted(*(t[some].clone() for t in by_token), a, b, modules).equal(whole[some])
