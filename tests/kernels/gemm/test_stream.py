"""The streamed GEMM where the cases do not reach: long runs of items, and a GPU's overlap."""

import pytest
import torch

from tests.kernels.cases import BF16, F16, TOLERANCE, gemm_args, gemm_call
from tests.kernels.checks import assert_matches, error
from tokenjet.kernels import launch
from tokenjet.kernels.gemm import tactics
from tokenjet.kernels.gemm.kernels import run_streamed
from tokenjet.kernels.gemm.linear import LINEAR
from tokenjet.ops.invariance import invariance


@pytest.mark.parametrize("scales", [None, "block"])
def test_a_program_takes_item_after_item_through_its_ring(device, monkeypatch, scales):
    monkeypatch.setattr(launch, "_describe", lambda device: launch.Card(90, 2, 232448))
    assert_matches(gemm_call(run_streamed, 5, 640, 1152, scales=scales), device)


def test_it_takes_only_what_it_can_run(monkeypatch):
    def takes(*sizes, **options):
        return "stream" in [t.name for t in LINEAR.candidates(*gemm_args(*sizes, **options))]

    monkeypatch.setattr(launch, "_describe", lambda device: launch.Card(90, 132, 232448))
    assert takes(64, 8, 64)
    assert not takes(65, 8, 64)
    assert not takes(4, 8, 96)
    assert not takes(4, 8, 64, dtype=torch.float32)
    assert not takes(4, 8, 64, strict=True)  # the kernel ahead may be writing the weight
    with invariance():
        assert not takes(4, 8, 64)
    monkeypatch.setattr(launch, "_describe", lambda device: launch.Card(100, 148, 232448))
    assert not takes(4, 8, 64)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("N", "K", "options"),
    [
        (1024, 3072, {}),
        (12352, 4096, {"dtype": F16}),
        (4224, 2112, {"gated": True}),
        (28672, 4096, {"scales": "row", "gated": True, "out": "static"}),
        (4096, 14336, {"scales": "tensor"}),
        (5120, 2048, {"scales": "block"}),
    ],
)
def test_real_shapes_are_right_and_repeat(N, K, options):
    torch.manual_seed(0)
    with torch.device("cuda"):
        calls = [gemm_args(M, N, K, **options) for M in (1, 3, 16, 23, 64)]
    with launch.compiling():
        for args in calls:
            run_streamed(*args)
    for args in calls:
        first, *later = (run_streamed(*args) for _ in range(8))
        assert error(first, tactics.reference(*args)) <= TOLERANCE[first.dtype], len(first)
        assert all(torch.equal(first.view(torch.uint8), y.view(torch.uint8)) for y in later)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 32])
def test_a_chain_that_overlaps_gives_the_bits_of_one_that_does_not(tokens):
    torch.manual_seed(0)
    with torch.device("cuda"):
        x = torch.randn(tokens, 1024, dtype=BF16)
        weights = torch.randn(24, 1024, 1024, dtype=BF16) / 32

    def chain(between):
        y = x
        for w in weights:
            y = run_streamed(y, w, None, None, None, None, False, BF16, False)
            between()
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(got, expected)
