import logging
import math
import random
import re

import pytest
import torch
from torch.export import Dim

from tests.trt.checks import EXACT, agree, check, compile_function, whole
from tokenjet import trt
from tokenjet.trt import reference
from tokenjet.trt.converters import index_put
from tokenjet.trt.converters.duplicates import BLOCK, PAIRWISE_LIMIT

B, N, M = Dim("b", min=1, max=4), Dim("n", min=0, max=16), Dim("m", min=1, max=32)
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]


def put(x, indices, values, accumulate=False):
    return torch.ops.aten.index_put(x, list(indices), values, accumulate)


def distinct(count, size, dtype=torch.int64):
    """Indices of different entries, about half of them negative."""
    return (torch.randperm(size)[:count] - size * torch.randint(2, (count,))).to(dtype)


def accumulate(x, index, values):
    return put(x, [index], values, True)


@pytest.fixture(params=["scattered", "dense"])
def either_route(request, monkeypatch):
    """The sizes choose how the totals reach the target. This chooses in their place."""
    monkeypatch.setattr(index_put, "_DENSE_RATIO", 0 if request.param == "scattered" else math.inf)


def test_index_copy_writes_one_token_into_a_cache_of_any_batch():
    def make(b):
        return torch.randn(b, 4, 16, 64), torch.randint(16, (1,)), torch.randn(b, 4, 1, 64)

    def function(cache, index, values):
        cache.index_copy_(2, index, values)

    check(function, make, ({0: B}, None, {0: B}), [3, 1, 4], **EXACT)


def test_cache_write_with_dynamic_batch_capacity_and_length():
    def function(cache, index, values):
        cache[..., index, :] = values
        return cache.sum(2)

    def make(b, m, n):
        strided = whole(b, m, 2, 8).transpose(1, 2)
        return strided, distinct(n, m, torch.int32), whole(b, 2, n, 16)[..., ::2]

    sizes = [(2, 9, 3), (1, 1, 1), (4, 32, 16), (3, 5, 0)]
    check(function, make, ({0: B, 2: M}, {0: N}, {0: B, 2: N}), sizes, **EXACT)


def test_python_spellings():
    def function(x, i, v):
        a, b, c, d, e, f = (x.clone() for _ in range(6))
        a[:, i] = 7
        b[:, i, 1:3] = v[:2]
        c[0, i] = v
        d[:, i] += v
        e[:, i[:, None], torch.tensor([0, -1])] = v[None, None, None, :2]
        f[torch.tensor([0]), :, -1] = v[0]
        return a, b, c, d, e, f, x.index_fill(1, i, -2)

    def make(b, n):
        return whole(b, 16, 4), distinct(n, 16), whole(4)

    check(function, make, ({0: B}, {0: N}, None), [(2, 3), (1, 1), (4, 16), (2, 0)], **EXACT)


@pytest.mark.usefixtures("either_route")
def test_index_add_and_scatter():
    def function(x, i, v):
        spread = i[None, :, None].expand_as(v)
        return (
            *(x.index_add(1, i, v), x.index_add(-2, i.int(), v, alpha=3)),
            *(x.scatter_add(1, spread, v), x.scatter(1, spread, 5), x.scatter(1, spread, v * 0)),
            x[0, 0].index_add(0, i.sum() % 2, x[0, 0, :1]),
            x[0, 0, 0].index_copy(0, i.sum() * 0, x[0, 0, 1]),
        )

    def make(b, n):
        return whole(b, 5, 3), torch.randint(5, (n,)), whole(b, n, 3)

    check(
        function, make, ({0: B}, {0: N}, {0: B, 1: N}), [(2, 7), (1, 1), (4, 16), (2, 0)], **EXACT
    )


def random_form(rng):
    """An `index_put` over named sizes. Returns how to make its arguments, and their names."""
    shape = [rng.choice(["p", "q", 3, 4]) for _ in range(rng.randint(1, 4))]
    indexed = sorted(rng.sample(range(len(shape)), rng.randint(1, min(len(shape), 3))))
    adds, dtype = rng.random() < 0.5, rng.choice(DTYPES)
    # Without accumulation duplicates are undefined, so each axis of the grid gets an index that
    # is different all along it.
    grid = [
        rng.choice(["n", 2]) for _ in range(rng.randint(0, 2 if adds else min(2, len(indexed))))
    ]
    index_shapes = []
    for i in range(len(indexed)):
        if adds and i == 0:
            index_shapes.append(grid)
        elif not adds and i < len(grid):
            index_shapes.append([size if axis == i else 1 for axis, size in enumerate(grid)])
        else:
            index_shapes.append([rng.choice([size, 1]) for size in grid][rng.randint(0, 1) :])
    free = [size for axis, size in enumerate(shape) if axis not in indexed]
    at = indexed[0] if indexed == list(range(indexed[0], indexed[-1] + 1)) else 0
    result = [*free[:at], *grid, *free[at:]]
    values = [size if rng.random() < 0.7 else 1 for size in result]
    values = values[rng.choice([0, 0, 1, len(values)]) :]
    index_dtypes = [rng.choice([torch.int32, torch.int64]) for _ in indexed]

    def make(sizes):
        def fixed(names):
            return [sizes.get(name, name) for name in names]

        indices = []
        for i, (axis, names) in enumerate(zip(indexed, index_shapes, strict=True)):
            size, index_shape = fixed(shape)[axis], fixed(names)
            if not adds and i < len(grid):
                index = distinct(math.prod(index_shape), size).reshape(index_shape)
            else:
                index = torch.randint(-size, size, index_shape)
            indices.append(index.to(index_dtypes[i]))
        x = whole(*fixed(shape)[::-1], dtype=dtype).permute(*range(len(shape))[::-1])
        return [x, whole(*fixed(values), dtype=dtype), *indices]

    def apply(x, values, *indices):
        given = dict(zip(indexed, indices, strict=True))
        return put(x, [given.get(axis) for axis in range(indexed[-1] + 1)], values, adds)

    return make, apply, [shape, values, *index_shapes]


@pytest.mark.parametrize("seed", range(2))
def test_random_forms(seed):
    rng = random.Random(seed)
    makers, appliers, names = zip(*(random_form(rng) for _ in range(14)), strict=True)
    dims = {"p": Dim("p", min=3, max=7), "q": Dim("q", min=3, max=7), "n": Dim("n", max=3)}

    def function(*forms):
        return [apply(*args) for apply, args in zip(appliers, forms, strict=True)]

    def make(*sizes):
        return tuple(make(dict(zip("pqn", sizes, strict=True))) for make in makers)

    dynamic = [[{i: dims[n] for i, n in enumerate(s) if n in dims} for s in form] for form in names]
    check(function, make, dynamic, [(5, 6, 2), (3, 7, 3), (7, 3, 1), (4, 4, 0)], **EXACT)


@pytest.mark.parametrize("seed", range(2))
def test_random_masks(seed):
    rng = random.Random(seed)
    forms = []
    for _ in range(12):
        shape = [rng.choice(["b", 2, 3]) for _ in range(rng.randint(1, 4))]
        start = rng.randrange(len(shape))
        end = rng.randint(start + 1, len(shape))
        rows = rng.choice([1, f"count{len(forms)}"])
        values = [*shape[:start], rows, *shape[end:]][rng.choice([0, 0, start, start + 1, 9]) :]
        forms.append((shape, start, end, values, rng.choice(DTYPES), rng.random() < 0.5))

    def function(*args):
        return [
            put(x, [*[None] * start, mask], values, adds)
            for (x, mask, values), (_, start, *_, adds) in zip(args, forms, strict=True)
        ]

    def make(b, share):
        args = []
        for shape, start, end, values, dtype, _ in forms:
            shape = [b if size == "b" else size for size in shape]
            mask = torch.rand(shape[start:end]) < share
            values = [{"b": b}.get(s, s if isinstance(s, int) else int(mask.sum())) for s in values]
            args.append([whole(*shape, dtype=dtype), mask, whole(*values, dtype=dtype)])
        return tuple(args)

    def dynamic(names):
        named = {i: name for i, name in enumerate(names) if isinstance(name, str)}
        return {i: B if name == "b" else Dim(name, max=256) for i, name in named.items()}

    dims = [[dynamic(s), dynamic(s[a:z]), dynamic(v)] for s, a, z, v, *_ in forms]
    check(function, make, dims, [(3, 1), (1, 0.5), (4, 0.5), (4, 0.2), (2, 0)], **EXACT)


def test_masks_with_a_scalar_a_row_or_one_row_of_a_dynamic_count():
    def function(x, mask, rows):
        a, b, c = x.clone(), x.clone(), x.clone()
        a[x > 0] = math.inf
        b[mask] = x[0, 0]
        c[mask] = rows
        return a, b, c, put(x > 0, [mask], x[0, 0] > 0, True)

    def make(b, count):
        mask = (torch.randperm(b * 5) < 4).view(b, 5)
        return whole(b, 5, 3), mask, whole(count, 3)

    check(function, make, ({0: B}, {0: B}, {0: N}), [(2, 4), (1, 4), (4, 1)], **EXACT)


def test_a_mask_beside_an_index_is_declined():
    def function(x, mask, index):
        return put(x, [mask, index], x[0, 0] + 9)

    args = whole(3, 4), torch.tensor([True, False, True]), torch.tensor([1, -1])
    program = compile_function(function, args)
    (entry,) = program.report.fallback
    assert entry.op == "aten.index_put.default" and "NonZero" in entry.reason
    agree(program, function, args)


@pytest.mark.parametrize(
    ("most", "dtypes"),
    [(16, DTYPES), (PAIRWISE_LIMIT + 1, [torch.int64])],
    ids=["pairwise", "radix"],
)
@pytest.mark.usefixtures("either_route")
def test_accumulating_duplicates(most, dtypes, monkeypatch):
    def function(index, *pairs):
        return [accumulate(x, index, values) for x, values in pairs]

    def make(m, n):
        pairs = [[whole(m, 2, dtype=d), whole(n, 2, dtype=d).sign()] for d in dtypes]
        pairs[-1][1] *= 2**50 + 1  # more than a float can hold
        return torch.randint(-m, m, (n,)), *pairs

    count = Dim("n", max=most)
    dims = ({0: count}, *[[{0: M}, {0: count}]] * len(dtypes))
    sizes = [(4, 9), (1, 16), (32, most), (17, most - 1), (3, 1), (3, 0)]
    program = check(function, make, dims, sizes, **EXACT)

    # A card may let any of the duplicates land last.
    scatter = reference.LAYERS["SCATTER"]
    monkeypatch.setitem(
        reference.LAYERS, "SCATTER", lambda s, x, at, rows: scatter(s, x, at[::-1], rows[::-1])
    )
    agree(program, function, make(4, 16), **EXACT)


@pytest.mark.parametrize("most", [BLOCK, BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 1])
@pytest.mark.usefixtures("either_route")
def test_accumulating_the_longest_chain(most):
    def make(n):
        dtype = torch.float32 if most % 2 else torch.bool
        return torch.zeros(3, dtype=dtype), torch.ones(n).long(), (torch.arange(n) < 1).to(dtype)

    count = Dim("n", max=most)
    check(accumulate, make, (None, {0: count}, {0: count}), [5, most], **EXACT)


@pytest.mark.usefixtures("either_route")
def test_groups_may_begin_and_end_anywhere_in_a_block():
    most = 4 * BLOCK + 1

    def function(x, index, values):
        return x.index_add(1, index, values)

    def make(start, end):
        order = torch.randperm(most)
        index = (order >= start).long() + (order >= end)
        return whole(2, 4, dtype=torch.int64), index, 2 ** torch.arange(most).repeat(2, 1)

    groups = [(start, end) for end in range(most + 1) for start in range(end + 1)]
    check(function, make, None, groups, **EXACT)


def scatters_in_series(program):
    """The most scatters of floats on one path through the network. Those of indices are ints."""
    (engine,) = program._plan.steps
    before = {}
    for layer in engine.definition.layers:
        count = max((before.get(number, 0) for number in layer.inputs), default=0)
        before[layer.outputs[0]] = count + (layer.kind == "SCATTER" and layer.dtypes == ["float32"])
    return max(before[number] for number in engine.definition.outputs)


@pytest.mark.parametrize(("edges", "rounds"), [(BLOCK, 1), (BLOCK + 1, 1), (4 * BLOCK + 1, 3)])
def test_every_round_in_a_chain_of_accumulations_ends_in_a_scatter(edges, rounds):
    """TensorRT may fuse rounds with no scatter between them into a kernel that builds slowly."""
    links = 3  # few enough that a fused chain still builds, and fails here

    def function(x, ends):
        for _ in range(links):
            x = torch.zeros_like(x).index_add(0, ends[1], x[ends[0]]).relu()
        return x

    program = check(
        function, lambda: (whole(6, 16), torch.randint(6, (2, edges))), None, [()], **EXACT
    )
    assert scatters_in_series(program) >= links * rounds


@pytest.mark.usefixtures("either_route")
def test_accumulating_keeps_the_sign_of_zero():
    args = torch.full([3], -0.0), torch.tensor([1, 1, 2]), torch.tensor([-0.0, -0.0, 0.0])
    program = compile_function(accumulate, args, (None, {0: N}, {0: N}))
    assert str(program.evaluate(*args).tolist()) == "[-0.0, -0.0, 0.0]"


@pytest.mark.usefixtures("either_route")
def test_an_infinity_stays_in_its_own_entry():
    def function(x, index, values):
        return [accumulate(x.to(dtype), index, values.to(dtype)) for dtype in DTYPES[:3]]

    x = torch.tensor([0, 1, 2, 3, -math.inf, 5])
    values = torch.tensor([math.inf, 1, 2, 2, math.inf, -math.inf, 1, 1, -1])
    args = x, torch.tensor([0, 0, 1, 1, 3, 3, 4, 2, 2]), values
    for result in check(function, lambda: args, None, [()], **EXACT).evaluate(*args):
        assert str(result.tolist()) == "[inf, 5.0, 2.0, nan, -inf, 5.0]"


@pytest.mark.usefixtures("either_route")
def test_half_precision_sums_are_rounded_once():
    args = torch.full([1], 256).bfloat16(), torch.zeros(12).long(), torch.ones(12).bfloat16()
    assert compile_function(accumulate, args).evaluate(*args).item() == 268  # 256 + 1 is 256


@pytest.mark.parametrize(
    ("shape", "axis", "count", "dynamic"),
    [
        ([2**24], 0, 1024, False),
        ([2**24], 0, 100_000, False),
        ([4096, 4096], 1, 1024, False),
        ([4000, 4200], 1, 1024, False),  # the largest values that are scattered
        ([1024, 16384], 0, 1024, False),
        ([16384, 1024], 1, 1024, True),
    ],
)
def test_accumulating_into_16_million_elements_needs_little_scratch(
    shape, axis, count, dynamic, caplog
):
    def function(x, index, values):
        return put(x, [*[None] * axis, index], values, True)

    values = whole(*shape[:axis], count, *shape[axis + 1 :])
    args = torch.zeros(shape), torch.randint(999, (count,)) * (shape[axis] // 999), values
    length = Dim("n", max=count)
    dims = (None, {0: length}, {axis: length}) if dynamic else None
    with caplog.at_level(logging.DEBUG, "tokenjet.trt"):
        program = compile_function(function, args, dims, require_full=True)
    (scratch_bytes,) = re.findall(r"Total Activation Memory: (\d+) bytes", caplog.text)
    assert 0 < int(scratch_bytes) < 100e6
    assert torch.equal(program.evaluate(*args), function(*args))


def test_the_evaluator_refuses_an_index_out_of_range():
    def function(x, i, j):
        return put(x, [i, j], x[0, 0])

    x, row = torch.zeros(3, 4), torch.tensor([1])
    program = compile_function(function, (x, row, row.clone()))
    for column in 4, -5:
        with pytest.raises(trt.InputError, match=r"index_put.*out of range.*size 4"):
            program.evaluate(x, row, torch.tensor([column]))


@pytest.mark.usefixtures("either_route")
def test_the_evaluator_refuses_to_accumulate_out_of_range():
    args = whole(4), torch.tensor([0, 1]), whole(2)
    program = compile_function(accumulate, args, (None, {0: N}, {0: N}))
    for index in 4, -5:
        with pytest.raises(trt.InputError, match=r"out of range.*size 4"):
            program.evaluate(whole(4), torch.tensor([0, index]), whole(2))


def test_a_position_without_a_dimension_is_told_how_to_get_one():
    def scalar(cache, position, values):
        cache[:, position] = values

    def advised(cache, position, values):
        cache[:, position[None]] = values[:, None]

    args = whole(2, 8), torch.tensor(3), whole(2)
    try:
        program = compile_function(scalar, args)
    except trt.TensorRTError as error:  # unless this PyTorch can trace it
        assert "cache[:, position[None]] = values[:, None]" in str(error)
        program = compile_function(advised, args, require_full=True)
    agree(program, scalar, (whole(2, 8), torch.tensor(-2), whole(2)), **EXACT)
