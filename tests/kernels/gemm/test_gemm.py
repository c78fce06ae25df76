"""Which GEMM tactics take a call, and that each one that does is right."""

import pytest
import torch

from tests.kernels.cases import BF16, F16, TOLERANCE, gemm_args, w8a16_args
from tests.kernels.checks import error, moved
from tokenjet.kernels import launch
from tokenjet.kernels.gemm import tactics
from tokenjet.kernels.gemm.linear import FP8_LINEAR, W8A16_LINEAR


@pytest.mark.parametrize(("cuda", "takes"), [("12.8", False), ("12.9", True), ("13.0", True)])
def test_block_scales_go_to_cublas_only_where_it_has_them(monkeypatch, cuda, takes):
    monkeypatch.setattr(launch, "_describe", lambda device: launch.Card(90, 132, 232448))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    args = gemm_args(256, 256, 512, scales="block")
    assert ("cublas" in [tactic.name for tactic in FP8_LINEAR.candidates(*args)]) == takes
    assert (tactics._default(*args) == "cublas") == takes


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "scales", "dtype", "gated"),
    [(1, "row", BF16, False), (24, "tensor", F16, True), (200, "block", BF16, True)],
)
def test_every_weight_only_tactic_is_right_and_repeats(rows, scales, dtype, gated):
    torch.manual_seed(0)
    args = [moved(arg, "cuda") for arg in w8a16_args(rows, 1280, 2048, scales, dtype, gated)]
    expected, candidates = tactics.reference(*args), W8A16_LINEAR.candidates(*args)
    with launch.compiling():
        for tactic in candidates:
            tactic.run(*args)
    for tactic in candidates:
        first, *later = (tactic.run(*args) for _ in range(8))
        assert error(first, expected) <= TOLERANCE[dtype], tactic.name
        assert all(torch.equal(first, each) for each in later), tactic.name
