"""Validation catches kernels that break their contract, and nothing else."""

import pytest
import torch
from torch import Tensor

from tokenjet import ops
from tokenjet.ops.validate import OpContractError


@pytest.fixture
def define(monkeypatch):
    monkeypatch.setenv("TOKENJET_VALIDATE_OPS", "1")

    def define(kernel, fake=None):
        @ops.custom_op("test_validate::op", mutates_args=["out"])
        def op(x: Tensor, out: Tensor | None = None, *, scale: float = 1.0) -> list[Tensor]:
            return kernel(x, out)

        if fake is not None:
            op.register_fake(lambda x, out, *, scale: fake(x))
        return op

    return define


def fresh(x, out):
    return [x + 1]


@pytest.mark.parametrize(
    ("kernel", "fake", "complaint"),
    [
        (lambda x, out: [x[1:]], None, "Output 0 .* aliases its argument 'x'"),
        (lambda x, out: [out], None, "aliases its argument 'out'"),
        (lambda x, out: list((x + 1).unbind()), None, "Output 1 .* aliases output 0"),
        (lambda x, out: [x.data.add_(1) + 1], None, "wrote to its argument 'x'"),
        (fresh, lambda x: [x.new_empty(3, 2)], r"\[3, 2\].*but its kernel gives.*\[2, 3\]"),
        (fresh, lambda x: [x.double()], "float64"),
        (fresh, lambda x: [x.new_empty(3, 2).T], r"strides \(1, 2\)"),
        (fresh, lambda x: [x + 1, x + 1], "returns 2 tensors and its kernel 1"),
    ],
)
def test_a_broken_contract_is_named_on_both_routes(define, device, kernel, fake, complaint):
    op = define(kernel, fake)
    for call in (op, op.overload):
        with pytest.raises(OpContractError, match=complaint):
            call(torch.ones(2, 3, device=device), torch.ones(1, device=device))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.full((2, 3), torch.nan),
        lambda: torch.ones(2, 3).to(torch.float8_e4m3fn).T,
        lambda: torch.ones(3).expand(2, 3),
        lambda: torch.ones(4, 4)[:1, 1],
        lambda: torch.ones(0, 3),
        lambda: torch.tensor(True),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.nn.Parameter(torch.ones(2)),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_input_of_the_fast_path_is_accepted(define, make, mode):
    op = define(lambda x, out: [torch.ones(x.shape)], lambda x: [torch.empty(x.shape)])
    with mode():
        x = make()
        assert op(x=x, scale=2)[0].shape == x.shape


def test_an_input_may_share_memory_with_a_written_one(define):
    op, x = define(lambda x, out: [out.add_(1) + x]), torch.zeros(2, 2)
    op(x, x), op(x[:, 0], x[:, 1])
    assert x.tolist() == [[1, 2], [1, 2]]


def test_a_size_that_depends_on_data_matches_any(define):
    op = define(
        lambda x, out: [x[x > 0]],
        lambda x: [x.new_empty(torch.library.get_ctx().new_dynamic_size())],
    )
    assert op(torch.tensor([1.0, -1.0]))[0].tolist() == [1]


def test_one_call_can_be_validated_without_the_variable():
    @ops.custom_op("test_validate::undeclared")
    def undeclared(x: Tensor) -> None:
        x.add_(1)

    undeclared(torch.ones(1))
    with pytest.raises(OpContractError, match="Add it to mutates_args"):
        undeclared.validate(torch.ones(1))
