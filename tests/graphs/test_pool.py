"""Capture steps around eager functions, and a replay equals a call."""

import gc
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from tokenjet import graphs, ops


@pytest.fixture
def pool(device):
    pool = graphs.GraphPool(device)
    yield pool
    pool.close()


@graphs.eager
def scale_into(out: Tensor, x: Tensor, batch) -> None:
    batch.calls += 1
    torch.mul(x, batch.scale, out=out)


@graphs.eager
def gather(table, *, rows):
    return {"rows": table[rows], "largest": table.new_full((), rows.max().item()), "none": None}


def test_replay_reads_new_inputs_and_the_batch_by_reference(pool, device):
    x, batch = torch.ones(4, 6, device=device), SimpleNamespace(scale=2, calls=0)

    def fn():
        y = x + 1
        out = torch.empty(4, 2, device=device)
        scale_into(out, y[:, 1::3], batch)
        return out - 1

    graph = pool.capture(fn)
    assert batch.calls == 0
    for batch.scale in (3, 5):
        x.normal_()
        graph.replay()
        assert_close(graph.output, (x[:, 1::3] + 1) * batch.scale - 1)
    assert batch.calls == 2


def test_neither_outputs_nor_eager_arguments_are_kept_alive(pool, device):
    @dataclass(frozen=True, slots=True)
    class Result:
        parts: list[Tensor]

    x, made = torch.ones(2, device=device), []

    def fn():
        y = x + 1
        made.append(y if device.type == "cpu" else weakref.ref(y))
        scale_into(y, y, SimpleNamespace(scale=2, calls=0))
        return Result([y])

    graph = pool.capture(fn)
    graph.replay()
    assert graph.output.parts[0].tolist() == [4, 4]
    # The simulation has no pool, so it must keep every tensor.
    assert graph.output.parts[0] is not made[0] if device.type == "cpu" else made[0]() is None


def test_full_capture_goes_through_eager_functions(pool, device):
    x, out = torch.ones(4, device=device), torch.zeros(4, device=device)
    batch = SimpleNamespace(scale=2, calls=0)
    graph = pool.capture(lambda: scale_into(out, x, batch), full=True)
    batch.scale = 7
    graph.replay()
    assert (out.tolist(), batch.calls, graph.output) == ([2] * 4, 1, None)


def test_eager_results_reach_the_next_piece_and_its_inputs_are_real(pool, device):
    table, rows = torch.randn(8, 3, device=device), torch.tensor([0, 1], device=device)

    def fn():
        found = gather(table * 2, rows=rows + 1)
        return found["rows"] + found["largest"]

    graph = pool.capture(fn)
    rows += 4
    graph.replay()
    assert_close(graph.output, table[5:7] * 2 + 6)


def test_run_has_the_effect_of_exactly_one_call(pool, device):
    state, rows = torch.zeros(2, device=device), torch.tensor([0, 1], device=device)
    batch = SimpleNamespace(scale=3, calls=0)

    def fn():
        state.add_(1)
        scale_into(state, state, batch)
        return state.add_(gather(state, rows=rows)["rows"]) + 1

    graph = pool.capture(fn, run=True)
    assert (state.tolist(), graph.output.tolist(), batch.calls) == ([6, 6], [7, 7], 1)


@pytest.mark.filterwarnings("error")
def test_methods_nesting_and_empty_pieces(pool, device):
    class Layer:
        @graphs.eager
        def inner(self, x):
            return x.add_(1)

        @graphs.eager
        def outer(self, x) -> None:
            self.inner(x)

    x, layer = torch.zeros(2, device=device), Layer()
    graph = pool.capture(lambda: (layer.outer(x), layer.inner(x), layer.outer(x))[1])
    x.zero_()
    graph.replay()
    assert graph.output.tolist() == x.tolist() == [3, 3]


def test_an_eager_custom_op_is_stepped_around_on_both_routes(pool, device):
    @graphs.eager
    @ops.custom_op("test_pool::add_max", mutates_args=["x"])
    def add_max(x: Tensor) -> None:
        raise AssertionError("another kernel was registered")

    @add_max.register_kernel(device.type)
    def _(x):
        x.add_(x.max().item())

    x = torch.ones(2, device=device)
    graph = pool.capture(lambda: (add_max(x), torch.ops.test_pool.add_max(x)))
    graph.replay()
    assert x.tolist() == [4, 4]


@pytest.mark.parametrize(
    ("later", "complaint"),
    [
        (lambda x: x[:1] + 1, r"returned torch.float32 \[1\], but torch.float32 \[2\]"),
        (lambda x: (x, x), "returned 2 values, but 1"),
        (lambda x: 3, "returned 3, but"),
        (lambda x: x + 1, "a new tensor, but one of its arguments"),
    ],
)
def test_an_eager_result_that_changes_form_is_an_error(pool, device, later, complaint):
    x, forms = torch.ones(2, device=device), [lambda x: x, later]
    step = graphs.eager(lambda x: forms.pop(0)(x))
    graph = pool.capture(lambda: step(x) * 2)
    with pytest.raises(RuntimeError, match=complaint):
        graph.replay()


def test_a_graph_captured_in_inference_mode_replays_outside_it(pool, device):
    x, batch = torch.ones(2, device=device), SimpleNamespace(scale=2, calls=0)

    def fn():
        y = x + 1
        scale_into(y, y, batch)
        return y

    with torch.inference_mode():
        first = pool.capture(fn)
    second = pool.capture(fn)
    for graph in (first, second):
        graph.replay()
        assert graph.output.tolist() == [4, 4]


def test_a_python_error_names_its_line_and_leaves_the_pool_usable(pool, device):
    x = torch.ones(2, device=device)

    def broken():
        return (x + 1).view(3)

    with pytest.raises(graphs.CaptureError, match=r"`return \(x \+ 1\).view\(3\)`.*in broken"):
        pool.capture(broken)
    assert gc.isenabled()
    graph = pool.capture(lambda: x + 2)
    graph.replay()
    assert graph.output.tolist() == [3, 3]


def test_a_closed_pool_refuses_work(pool, device):
    x = torch.ones(2, device=device)
    graph = pool.capture(lambda: x + 1)
    pool.close()
    with pytest.raises(RuntimeError, match="closed"):
        graph.replay()
    with pytest.raises(RuntimeError, match="closed"):
        pool.capture(lambda: x + 1)


def test_a_pool_needs_cuda():
    with pytest.raises(ValueError, match="need a CUDA device"):
        graphs.GraphPool("cpu")


@pytest.mark.gpu
def test_close_returns_the_memory():
    x = torch.ones(1 << 26, device="cuda")
    pool = graphs.GraphPool()
    gc.collect()
    pool.trim()
    before = torch.cuda.memory_reserved()
    pool.capture(lambda: x + 1).replay()
    assert torch.cuda.memory_reserved() - before >= x.nbytes
    pool.close()
    assert torch.cuda.memory_reserved() - before < x.nbytes / 16


@pytest.mark.gpu
def test_random_numbers_differ_between_replays():
    graph = graphs.GraphPool().capture(lambda: torch.rand(64, device="cuda"))
    graph.replay()
    first = graph.output.clone()
    graph.replay()
    assert not torch.equal(first, graph.output)
