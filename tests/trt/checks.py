"""Compares a compiled program with eager PyTorch: in the evaluator, and on any supported card."""

import copy

import torch
from torch.utils._pytree import tree_map_only

from tokenjet import trt
from tokenjet.trt.runtime import require_card


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def has_card():
    try:
        require_card()
    except trt.TensorRTError:
        return False
    return True


def compile_function(function, args, dims=None, **options):
    return trt.compile(Function(function), args, dims and (tuple(dims),), **options)


def agree(program, function, args, **tolerance):
    """The results are the same, and so is what is left in the arguments."""
    expected_args = copy.deepcopy(args)  # keeps strides
    with torch.no_grad():
        expected = function(*expected_args), expected_args
    runs = [(program.evaluate, copy.deepcopy(args))]
    if has_card() and not program.buffers:
        runs.append((program, tree_map_only(torch.Tensor, torch.Tensor.cuda, args)))
    for run, given in runs:
        actual = run(*given), given
        torch.testing.assert_close(
            actual, expected, equal_nan=True, check_device=False, **tolerance
        )


def check(function, make, dims, sizes, **tolerance):
    """Compiles to one engine at the first of `sizes`, and compares at each of them."""
    sizes = [size if isinstance(size, tuple) else (size,) for size in sizes]
    program = compile_function(function, make(*sizes[0]), dims, require_full=True)
    assert program.report.num_engines == 1
    for size in sizes:
        agree(program, function, make(*size), **tolerance)
    return program


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in every type and in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


EXACT = {"rtol": 0, "atol": 0}
