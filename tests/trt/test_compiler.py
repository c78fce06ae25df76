"""Partitions, mutation, user converters and the checks on a program's arguments."""

import copy
import math

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

from tests.trt.checks import EXACT, Function, agree, check, compile_function, whole
from tokenjet import trt
from tokenjet.trt.library import trt as tensorrt
from tokenjet.trt.registry import CONVERTERS

B = Dim("b", min=1, max=8)


@torch.library.custom_op("trt_test::scale", mutates_args=())
def scale(x: Tensor, factor: float = 2.0) -> Tensor:
    return x * factor


@scale.register_fake
def _(x, factor=2.0):
    return torch.empty_like(x)


@torch.library.custom_op("trt_test::bump", mutates_args=["x"])
def bump(x: Tensor) -> None:
    x.add_(1)


@pytest.fixture
def registry():
    before = dict(CONVERTERS)
    yield
    CONVERTERS.clear()
    CONVERTERS.update(before)


def test_engines_surround_what_pytorch_runs_and_independent_branches_share_them():
    def function(x, y):
        left = scale((x + 1).flatten()) * 3
        right = scale(y.T.relu()).T.reshape(-1)
        return left.view(x.shape[0], 4) - 1, right, torch.arange(x.shape[0] + 1)

    program = compile_function(function, (whole(3, 4), whole(2, 5)), ({0: B}, None))
    assert program.report.num_engines == 2
    assert [(f.op, f.reason) for f in program.report.fallback] == [
        ("trt_test.scale.default", "it has no converter")
    ] * 2
    for b in 1, 3, 8:
        agree(program, function, (whole(b, 4), whole(2, 5)), **EXACT)


def test_require_full_names_each_op_and_its_reason():
    with pytest.raises(trt.TensorRTError, match=r"(?s)scale.*no converter.*remainder.*exact"):
        compile_function(lambda x: scale(x) % 2, (whole(3),), require_full=True)


def test_branches_data_dependent_sizes_and_mutating_ops_run_in_pytorch(tmp_path):
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x * x.shape[0], lambda x: x.cos(), (x,))
        bump(x)
        return (
            y + 1,
            x.nonzero().sum(0) * 2,
            x * x.shape[0] ** -0.5,
            x.max().item(),
            None,
            x.topk(1),
        )

    program = compile_function(function, (whole(3, 2),), ({0: B},))
    program.save(tmp_path / "program")
    for each in program, trt.load(tmp_path / "program"):
        agree(each, function, (torch.ones(5, 2),))
        agree(each, function, (-torch.ones(1, 2),))


def shift_if(condition, x):
    return torch.cond(condition, lambda x: x + torch.tensor([1.0, 2.0]), torch.neg, (x,))


def literals_in_nested_branches(x):
    def many(x):
        return shift_if(x.shape[0] > 4, x) * torch.tensor([3, 5])

    def few(x):
        return x[:, torch.tensor([1, 0])] + torch.tensor([6.0, 7.0]).add_(x.sum(0))

    return torch.cond(x.shape[0] > 2, many, few, (x,)) - torch.tensor([8.0, 9.0])


def literals_in_a_loop(x):
    return torch.while_loop(
        lambda step, x: step < torch.tensor(3),
        lambda step, x: (step + 1, x * torch.tensor([2.0, 3.0])),
        (torch.tensor(0), x),
    )


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: shift_if(x.shape[0] > 2, x), id="on_a_size"),
        pytest.param(lambda x: shift_if(x.sum() > 9, x), id="on_data"),
        literals_in_nested_branches,
        literals_in_a_loop,
    ],
)
def test_a_branch_or_a_loop_may_hold_tensor_literals(function, tmp_path):
    program = compile_function(function, (whole(3, 2),), ({0: B},))
    program.save(tmp_path / "program")
    for each in program, trt.load(tmp_path / "program"):
        for b in 1, 3, 8, 1:
            agree(each, function, (torch.arange(2.0 * b).view(b, 2),), **EXACT)


def test_literals_stay_in_the_branches_of_the_callers_exported_program():
    exported = torch.export.export(Function(shift_if), (torch.tensor(True), whole(2)))
    before = str(exported)
    trt.compile(exported)
    assert (str(exported), exported.constants) == (before, {})
    assert exported.module()(torch.tensor(True), torch.zeros(2)).tolist() == [1, 2]


def test_a_program_may_have_no_engine_or_an_engine_no_input():
    assert compile_function(lambda x: x, (whole(2),)).report.num_engines == 0
    check(lambda x: torch.arange(3) * 2, lambda: (whole(2),), None, [()])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 2))
        self.register_buffer("count", torch.tensor(0), persistent=False)
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, x):
        self.cache[self.count[None] % 4] = x * self.weight
        self.count += 1
        return self.cache, self.weight


def test_buffers_carry_over_and_belong_to_the_program(tmp_path):
    module = Counter()
    twin = copy.deepcopy(module)
    program = trt.compile(module, (whole(2),), require_full=True)
    module.weight.data.zero_()
    kept = []
    for step in range(6):
        if step == 3:
            program.save(tmp_path / "program")
            program = trt.load(tmp_path / "program")
        x = whole(2)
        with torch.no_grad():
            cache, weight = program.evaluate(x)
            kept.append((cache, twin(x)[0].clone()))
        assert weight.tolist() == [1, 1]
        weight.zero_()
    assert all(torch.equal(ours, theirs) for ours, theirs in kept)
    assert (program.buffers["count"].item(), module.count.item()) == (6, 0)


def test_inputs_are_written_back_from_their_old_values():
    def function(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old

    program = check(function, lambda: (whole(9), whole(9)), None, [()])
    x = whole(9)
    with pytest.raises(trt.InputError, match="share memory"):
        program.evaluate(x, x)


def test_one_example_given_twice_is_still_two_arguments():
    def function(keys, values, index, new):
        keys[:, index] = new
        values[:, index] = -new
        return keys - 2 * values

    cache, index = torch.zeros(2, 4), torch.tensor([3, 0])
    program = compile_function(function, (cache, cache, index, whole(2, 2)))
    agree(program, function, (whole(2, 4), whole(2, 4), index, whole(2, 2)), **EXACT)

    attention = nn.MultiheadAttention(4, 2).eval()
    program = trt.compile(attention, (torch.randn(3, 1, 4),) * 3)
    agree(program, attention, tuple(torch.randn(3, 1, 4) for _ in range(3)))


def test_a_program_exported_with_one_example_given_twice_is_refused_or_right():
    exported = torch.export.export(Function(torch.sub), (whole(3),) * 2)
    if all(node.users for node in exported.graph.find_nodes(op="placeholder")):
        agree(trt.compile(exported), torch.sub, (whole(3), whole(3)))
    else:
        with pytest.raises(trt.TensorRTError, match=r"args_0 and args_1 .* same example"):
            trt.compile(exported)


def test_a_user_converter_and_its_validator(registry):
    def positive(out, x, factor):
        return None if factor > 0 else "the factor is negative"

    @trt.converter(scale, validator=positive)
    def _(net, out, x, factor):
        return net.binary("PROD", x, factor)

    check(lambda x: scale(x), lambda b: (whole(b, 2),), ({0: B},), [3, 1, 8])
    (entry,) = compile_function(lambda x: scale(x, -1), (whole(2),)).report.fallback
    assert entry.reason == "the factor is negative"


def test_the_evaluator_runs_the_layers_that_a_converter_made(registry):
    @trt.converter(torch.ops.aten.silu)  # an op that would otherwise be decomposed
    def wrong(net, out, x):
        layer = net.raw.add_unary(x.raw, tensorrt.UnaryOperation.NEG)
        return net.wrap(layer, out.shape)

    x = whole(5)
    assert torch.equal(compile_function(nn.SiLU(), (x,)).evaluate(x), -x)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda net, out, x, _: net.concat([x, x], 0), r"scale.*gave shape \[4\]"),
        (lambda net, out, x, _: net.unary("NOT", x), "scale.*TensorRT refused.*Bool"),
        (lambda net, out, x, _: net.constant(torch.ones(2).double()), "scale.*no torch.float64"),
        (
            lambda net, out, x, _: net.wrap(net.raw.add_cast(x.raw, tensorrt.uint8), x.shape),
            "scale.*cannot be UINT8",
        ),
        (lambda net, out, x, _: x.raw, "must return a Value"),
        (lambda net, out, x, _: net.activation("SELU", x), "evaluator does not know.*SELU"),
    ],
)
def test_a_faulty_converter_is_named(registry, convert, message):
    trt.converter(scale)(convert)
    with pytest.raises(trt.TensorRTError, match=message):
        compile_function(scale, (whole(2),)).evaluate(whole(2))


def test_decompositions_reach_mutating_ops_and_leave_the_exported_program_alone():
    def function(x):
        bump(x)
        return scale(x, 3)

    exported = torch.export.export(Function(function), (whole(2),))
    before = str(exported.graph)
    table = {scale: lambda x, factor: x * factor, bump: lambda x: x.add_(1)}
    agree(trt.compile(exported, require_full=True, decompositions=table), function, (whole(2),))
    assert str(exported.graph) == before


class Named(nn.Module):
    def forward(self, x, pair, times, *, shift):
        return {"sum": x + pair[0] * times + shift, "twice": pair[1] * 2}


@pytest.fixture(scope="module")
def named():
    rows = Dim("rows", min=2, max=8)
    exported = torch.export.export(
        Named(),
        (whole(3, 4), [whole(3, 4), whole(7)], 2),
        {"shift": whole(4)},
        dynamic_shapes=({0: rows}, [{0: rows}, {0: 2 * rows + 1}], None, None),
    )
    return trt.compile(exported)


def test_containers_keywords_and_derived_dims(named):
    args, shift = (whole(8, 4), [whole(8, 4), whole(17)], 2), whole(4)
    torch.testing.assert_close(named.evaluate(*args, shift=shift), Named()(*args, shift=shift))
    derived = named.inputs[2]
    assert (derived.name, derived.min_shape, derived.max_shape) == ("pair_1", (5,), (17,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({0: whole(9, 4)}, r"x.shape\[0\] is 9, outside the compiled range 2 to 8"),
        ({0: whole(1, 4)}, r"x.shape\[0\] is 1, outside the compiled range 2 to 8"),
        ({0: whole(4, 4)}, r"pair_0.shape\[0\] is 3, but was compiled as x.shape\[0\], here 4"),
        ({0: whole(3, 5)}, r"x.shape\[1\] is 5, but was compiled as the fixed size 4"),
        ({0: whole(3, 4).half()}, "x is a 2-dimensional float16 .* 2-dimensional float32"),
        ({0: whole(12)}, "x is a 1-dimensional"),
        ({0: whole(3, 4).to("meta")}, "x is on meta"),
        ({1: [whole(3, 4), whole(8)]}, r"pair_1.shape\[0\] is 8.*here 7"),
        ({1: [whole(3, 4)]}, r"takes \(x, \[pair_0, pair_1\], times, shift=shift\)"),
        ({2: 3}, "times is 3, but was compiled as the fixed value 2"),
    ],
)
def test_other_arguments_are_refused(named, change, message):
    args = {0: whole(3, 4), 1: [whole(3, 4), whole(7)], 2: 2} | change
    with pytest.raises(trt.InputError, match=message):
        named.evaluate(*args.values(), shift=whole(4))


def test_a_dynamic_int_argument():
    dims = (None, Dim.DYNAMIC(min=2, max=6))
    check(lambda x, n: x[:n] * n, lambda n: (whole(8), n), dims, [3, 2, 6])


def test_a_branch_taken_on_a_size_is_guarded():
    def function(x):
        return x + 1 if x.shape[0] % 3 == 0 else x - 1

    program = check(function, lambda n: (whole(n),), ({0: Dim.AUTO(max=12)},), [6, 9])
    with pytest.raises(trt.InputError, match="% 3"):
        program.evaluate(whole(7))


@pytest.mark.parametrize(
    "condition",
    [
        lambda n: n**0.5 > 2.5,
        lambda n: math.ceil(n / 4) == 3 and int(n * 0.5) == 4,
        lambda n: abs(round(n / 2) - 4) < 2 and 2**n > 100,
    ],
)
def test_a_branch_taken_on_floats_made_from_a_size_is_guarded(condition, tmp_path):
    def function(x):
        return x + 1 if condition(x.shape[0]) else x - 1

    compile_function(function, (whole(9),), ({0: Dim.AUTO(max=16)},)).save(tmp_path / "program")
    program = trt.load(tmp_path / "program")
    for n in range(2, 17):
        if condition(n):
            agree(program, function, (whole(n),))
        else:
            with pytest.raises(trt.InputError):
                program.evaluate(whole(n))


def test_a_branch_that_cannot_be_guarded_is_refused():
    with pytest.raises(trt.TensorRTError, match=r"assuming .*args_0.shape\[0\].*cannot check"):
        compile_function(
            lambda x: x + 1 if x.shape[0] & 1 else x, (whole(9),), ({0: Dim.AUTO(max=16)},)
        )


def test_a_branch_taken_on_an_int_is_guarded_at_0_and_1_too():
    def function(x, n):
        return x + n if n % 2 == 0 else x - n

    program = check(function, lambda n: (whole(3), n), (None, Dim.DYNAMIC(min=0, max=9)), [4, 0])
    with pytest.raises(trt.InputError, match="% 2"):
        program.evaluate(whole(3), 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x[-y.shape[0] :] * 2,
        lambda x, y: x[: -y.shape[0]] * 2,
        lambda x, y: x[: -y.shape[0]].zero_().sum(),
    ],
)
def test_a_slice_counted_from_the_end_is_refused_when_it_would_count_from_the_start(function):
    dims = (None, {0: Dim("n", max=8)})
    program = check(function, lambda n: (whole(16), whole(n)), dims, [3, 1, 8])
    with pytest.raises(trt.InputError, match="The program needs"):
        program.evaluate(whole(16), whole(0))


def test_a_size_too_small_for_a_traced_slice_is_refused_before_anything_runs():
    dims = ({0: Dim("n", max=5)},)
    program = check(lambda x: x[:2] + x[-1], lambda n: (whole(n, 2),), dims, [3, 2, 5])
    with pytest.raises(trt.InputError, match=r"needs \(2 <= args_0.shape\[0\]\)"):
        program.evaluate(whole(1, 2))


def test_what_cannot_be_compiled_says_what_to_pass():
    with pytest.raises(trt.TensorRTError, match=r"input.shape\[0\].*no upper bound"):
        trt.compile(nn.ReLU(), (whole(3),), ({0: Dim("n")},))
    with pytest.raises(trt.TensorRTError, match="already decided"):
        trt.compile(torch.export.export(nn.ReLU(), (whole(3),)), (whole(3),), ({0: B},))
    with pytest.raises(TypeError, match="Pass a tuple"):
        trt.compile(nn.ReLU(), whole(3))
    with pytest.raises(TypeError, match="Name one"):
        trt.converter(torch.ops.aten.add)
