"""Compiled writes happen in place, except where the old value is needed."""

import random

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tokenjet import graphs, ops
from tokenjet.graphs import compiled
from tokenjet.graphs.reinplace import reinplace

ADDRESSES = []


@ops.custom_op("test_reinplace::reverse_into", mutates_args=["out"])
def reverse_into(out: Tensor, x: Tensor) -> None:
    ADDRESSES.append(out.data_ptr())
    for row in range(len(x)):  # Row by row, so that it goes wrong if the two overlap.
        out[row] = x[len(x) - 1 - row]


@ops.custom_op("test_reinplace::bump", mutates_args=["last", "many"])
def bump(
    x: Tensor, many: list[Tensor], last: Tensor | None = None, *, by: float = 1.0
) -> tuple[Tensor, Tensor]:
    for tensor in (*many, *([] if last is None else [last])):
        tensor.add_(by)
    return x.sum(), x.amax()


@bump.register_fake
def _(x, many, last=None, *, by=1.0):
    return x.new_empty(()), x.new_empty(())


@pytest.fixture(autouse=True)
def cleaned(monkeypatch):
    """The code of each graph that the backend has cleaned."""
    torch.compiler.reset()
    ADDRESSES.clear()
    codes, make = [], compiled.CompiledGraph
    monkeypatch.setattr(
        compiled, "CompiledGraph", lambda g, *a: codes.append(g.code) or make(g, *a)
    )
    return codes


def compare(fn, make_args, dynamic=False):
    """Checks the results, and every input, against an uncompiled call."""
    expected_args, args = make_args(), make_args()
    expected = fn(*expected_args)
    found = torch.compile(fn, backend=graphs.backend, fullgraph=True, dynamic=dynamic)(*args)
    assert_close((found, args), (expected, expected_args))
    return args


def grid(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).clone()


def assert_no_copies(codes):
    assert codes
    for word in ("clone", "scatter", "functionalized", "copy.default"):
        assert word not in "".join(codes)


def test_a_clone_that_an_op_writes_stays_apart_from_its_source():
    def fn(x):
        out = x.clone()
        reverse_into(out, x)
        return out

    x = torch.arange(6)
    assert torch.compile(fn, backend="tokenjet", fullgraph=True)(x).tolist() == [5, 4, 3, 2, 1, 0]
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_op_writes_the_callers_own_tensor(cleaned, mode):
    with mode():
        out, _ = compare(lambda out, x: reverse_into(out, x), lambda: (torch.zeros(6), grid(6)))
    assert ADDRESSES[-1] == out.data_ptr()
    assert_no_copies(cleaned)
    assert "copy_" not in cleaned[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_slices_of_one_projection_are_written_while_another_is_read(cleaned, dynamic):
    def fn(x, cache):
        q, k, v = (x * 2).split([4, 2, 2], dim=1)
        total, largest = bump(v, [q.view(-1, 2, 2), cache[1]], k, by=3.0)
        bump(v, [k])
        return q + total, k + largest, cache.sum()

    def make_args():
        x = grid(3, 8)
        if dynamic:
            torch._dynamo.mark_dynamic(x, 0)
        return x, grid(2, 5)

    compare(fn, make_args, dynamic=None)
    assert_no_copies(cleaned)


CACHE_WRITES = {
    "index": lambda cache, slots, k: cache.__setitem__((0, slots), k),
    "index_copy": lambda cache, slots, k: cache[1].index_copy_(0, slots, k),
    "flat": lambda cache, slots, k: cache.view(-1, 4).index_copy_(0, slots, k),
    "slice": lambda cache, slots, k: cache[1, 2:4].copy_(k),
    "transposed": lambda cache, slots, k: cache[0].T.index_copy_(1, slots, k.T),
    "strided": lambda cache, slots, k: cache[:, 3].add_(k),
}


@pytest.mark.parametrize("write", CACHE_WRITES)
def test_a_cache_written_by_pytorch_ops_is_not_copied(cleaned, write):
    store = CACHE_WRITES[write]

    def fn(cache, slots, k):
        store(cache, slots, k)
        before = cache.sum(1)
        store(cache, slots + 1, k * 2)
        return before + cache.sum(1), cache

    compare(fn, lambda: (grid(2, 6, 4), torch.tensor([3, 1]), grid(2, 4)))
    assert_no_copies(cleaned)
    assert "copy_.default(arg" not in cleaned[0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("part", [lambda x: x[1:3], lambda x: x[1:3, 1:].T])
def test_views_of_an_input_that_has_an_offset(part, dynamic):
    def fn(cache, x):
        reverse_into(part(cache), x)

    fast = torch.compile(fn, backend=graphs.backend, fullgraph=True, dynamic=dynamic)
    expected, found = grid(3, 5, 3), grid(3, 5, 3)
    for layer in (1, 2, 0):
        x = -torch.ones(part(found[0]).shape).cumsum(0)
        fn(expected[layer], x), fast(found[layer], x)
    assert_close(found, expected)


def functional_reverse(out, x):
    return torch.ops.higher_order.auto_functionalized_v2(
        reverse_into.overload, x=x, _out_base_index=0, _all_bases=[out]
    )[1]


NEEDS_A_COPY = {
    "read_later": lambda x: (functional_reverse(y := x + 1, x), y * 2),
    "view_read_later": lambda x: (v := (y := x + 1)[2:], functional_reverse(y, x), v * 2)[1:],
    "returned": lambda x: (functional_reverse(y := x + 1, x), y),
    "also_an_argument": lambda x: functional_reverse(y := x + 1, y.view(6)),
    "unchanged_input": lambda x: functional_reverse(x, x + 1),
    "scatter_read_later": lambda x: (torch.slice_scatter(y := x + 1, x[:2], 0, 3, 5), y * 2),
    "scatter_of_itself": lambda x: torch.slice_scatter(y := x + 1, y[:4], 0, 1, 5),
}


@pytest.mark.parametrize("case", NEEDS_A_COPY)
def test_a_copy_stays_where_the_old_value_is_read_or_aliased(case):
    graph = make_fx(NEEDS_A_COPY[case], tracing_mode="fake")(grid(6))
    reinplace(graph)
    x = grid(6)
    assert_close((graph(x), x), (NEEDS_A_COPY[case](grid(6)), grid(6)))
    assert "clone" in graph.code or "scatter" in graph.code


def random_program(seed):
    """Source for a function of two 4x4 tensors that mixes views, copies and writes."""
    rng, names, lines = random.Random(seed), ["a", "b"], []
    wholes = ["{}", "{}.T", "{}[:]", "{}.unsqueeze(0)[0]"]
    halves = ["{}[:2]", "{}[2:]", "{}[1::2]", "{}.T[:2]", "{}[:, 1:3].T", "{}.split(2)[1]"]
    for step in range(10):
        x, y = (rng.choice(wholes).format(rng.choice(names)) for _ in range(2))
        p, q = (rng.choice(halves).format(rng.choice(names)) for _ in range(2))
        makes = [x, f"{x}.clone()", f"{x} + {y}", f"torch.slice_scatter({x} * 1, {q}, 0, 1, 3)"]
        writes = [
            f"{p}.mul_(2)",
            f"{x}.add_({y} * 1)",
            f"{p}.copy_({q} + 1)",
            f"{x}[rows] = {q} - 1",
            f"reverse_into({p}, {q}.clone())",
            f"bump({y} * 1, [{p}], {q})",
        ]
        if rng.random() < 0.4:
            names.append(f"t{step}")
            lines.append(f"t{step} = {rng.choice(makes)}")
        else:
            lines.append(rng.choice(writes))
    lines.append(f"return {', '.join(rng.sample(names, 2))}")
    return "def program(a, b, rows):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("seed", [*range(12), 221, 222, 226, 246])
def test_random_programs_keep_their_meaning(seed):
    source, scope = random_program(seed), dict(globals())
    print(source)
    exec(source, scope)
    compare(scope["program"], lambda: (grid(2, 4, 4)[1], -grid(4, 4).T, torch.tensor([3, 0])))
