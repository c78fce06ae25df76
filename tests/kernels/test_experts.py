from dataclasses import replace

import pytest
import torch

from tests.kernels.cases import (
    BF16,
    CASES,
    FP8,
    TOLERANCE,
    exact_in_fp8,
    expert_weights,
    experts_call,
    mixture_call,
)
from tests.kernels.checks import assert_matches, error, moved
from tokenjet.kernels import launch
from tokenjet.kernels.launch import compiling
from tokenjet.kernels.moe import choice, mxfp4, tactics
from tokenjet.kernels.moe.experts import EXPERTS, FP8_EXPERTS, GELU, experts
from tokenjet.kernels.moe.route import route, route_triton


def test_packing_keeps_every_code_and_exponent():
    torch.manual_seed(0)
    codes, exponents = torch.randint(16, (48, 3, 32)), torch.randint(100, 140, (48, 3))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    real = magnitudes[codes & 7] * (1 - codes // 8 * 2) * 2.0 ** (exponents[..., None] - 127)
    blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
    assert torch.equal(mxfp4.unpack(*mxfp4.pack(blocks, exponents.byte()))[:, :96], real.flatten(1))


def test_nan_logits_still_choose_distinct_experts(device):
    logits = torch.tensor([[torch.nan] * 6, [0, 1, torch.nan, 2, 3, 4]], device=device)
    ids, weights = route_triton(logits, None, 4, True)
    assert ids.tolist() == [[0, 1, 2, 3], [2, 5, 4, 3]]
    assert weights.isnan().all()  # so that the request fails


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_routing_orders_signs_zeros_and_infinities(device, dtype):
    logits = torch.tensor([[-0.0, -3, 0.0, -torch.inf, -1e-3, 2, -torch.inf]], dtype=dtype)
    ids, weights = route_triton(logits.to(device), None, 7, False)
    assert ids.tolist() == [[5, 0, 2, 4, 1, 3, 6]]
    expected = logits.double().softmax(1)[:, ids[0].cpu()]
    torch.testing.assert_close(weights.cpu(), expected.float())


@pytest.mark.parametrize("gpu", [launch.Card(90, 132, 232448), launch.Card(89, 142, 101376)])
@pytest.mark.parametrize(("dtype", "fp8_inputs"), [(BF16, False), (FP8, False), (FP8, True)])
@pytest.mark.parametrize("shape", [(128, 8, 2048, 768), (8, 2, 4096, 14336), (512, 10, 2048, 512)])
def test_untuned_shapes_get_a_tactic_for_every_size(monkeypatch, gpu, dtype, fp8_inputs, shape):
    monkeypatch.setattr(launch, "_describe", lambda device: gpu)
    count, chosen, width, inner = shape
    with torch.device("meta"):
        up = torch.empty(count, 2 * inner, width, dtype=dtype)
        down = torch.empty(count, width, inner, dtype=dtype)
        for tokens in choice.BUCKETS:
            x = torch.empty(tokens, width, dtype=BF16)
            problem = choice.Problem(x, chosen, up, down, fp8_inputs)
            assert problem.best() is not None, tokens
            assert tokens > 1 or isinstance(problem.best_short(), tactics.Gemv)


@pytest.mark.parametrize("case", ["experts-gemv", "experts-low", "experts-fp8"])
def test_gelu(device, case):
    call = CASES[case]()
    assert_matches(replace(call, args=(*call.args[:-2], GELU, False)), device)


@pytest.mark.parametrize("half", [0, 1])
def test_a_nan_gate_or_up_survives_the_clamped_activation(device, half):
    call = CASES["experts-low"]()
    args = [moved(arg, device) for arg in call.args]
    args[6].view(len(args[6]), 2, -1)[:, half, 0] = torch.nan  # a bias
    assert call.kernel(*args)[0].isnan().all()


def test_the_second_one_token_gemm_refills_its_buffer(device):
    assert_matches(experts_call(tactics.Mxfp4Gemv(), "mxfp4", 1, 32, 1120, chosen=1), device)


@pytest.mark.parametrize(
    "case", ["mixture-gluon", "mixture-gemv", "mixture-low-fp8", "mixture-gluon-stream"]
)
def test_padding_gets_zeros_from_a_fused_moe_even_if_it_holds_nan(device, case):
    call = CASES[case]()
    x, *rest = (moved(arg, device) for arg in call.args)
    x[-1] = torch.nan
    live, *_, padding = call.kernel(x, *rest)
    assert live.isfinite().all()
    assert live.any()
    assert not padding.any()


@pytest.mark.gpu
@pytest.mark.parametrize("slots", [None, [3, 5], [3, -1]])
def test_a_fused_moe_at_real_shapes(slots):
    torch.manual_seed(0)
    with torch.device("cuda"):
        call = mixture_call(slots, 2880, 2880, choices=32, count=4)
    x, *rest = call.args
    got, again = (call.kernel(x.clone(), *rest) for _ in range(2))
    assert torch.equal(got, again)
    assert error(got, call.reference(x.clone(), *rest)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("slots", [[3], [3, 5, -1], [*range(7), -1], [*range(13), -1, -1, -1]])
@pytest.mark.parametrize("form", ["plain", "block"])
def test_a_fused_moe_of_many_experts(form, slots):
    torch.manual_seed(0)
    with torch.device("cuda"):
        call = mixture_call(slots, 2048, 768, 128, 8, form=form, fp8_inputs=form == "block")
    x, *rest = call.args
    got, again = (call.kernel(x.clone(), *rest) for _ in range(2))
    assert torch.equal(got, again)
    expected = call.reference(x.clone(), *rest)
    assert error(got.sum(1), expected.sum(1)) < max(call.tolerance, 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "fp8_inputs", "count", "chosen", "width", "inner"),
    [
        ("mxfp4", False, 32, 4, 2880, 2880),
        ("plain", False, 128, 8, 2048, 768),
        ("block", False, 128, 8, 2048, 768),
        ("block", True, 128, 8, 2048, 768),
        ("token", True, 32, 4, 2880, 1440),
    ],
)
def test_every_tactic_at_real_shapes(form, fp8_inputs, count, chosen, width, inner):
    torch.manual_seed(0)
    tunable, tolerance = (FP8_EXPERTS, TOLERANCE[FP8]) if fp8_inputs else (EXPERTS, 0.01)
    # Once transformers has loaded a model, linspace ignores the default device.
    calls, leaning = [], torch.linspace(1, -1, count, device="cuda") ** 9
    with torch.device("cuda"):
        up = expert_weights(form, count, 2 * inner, width, BF16)
        down = expert_weights(form, count, width, inner, BF16)
        for tokens in (2, 3, 13, 61, 250, 500, 2000):
            # Skewed, the first expert gets every token and the last gets none.
            for skew in (0, 30):
                logits = torch.randn(tokens, count) + skew * leaning
                slots = torch.arange(tokens, dtype=torch.int32).flip(0) - 1
                x = (exact_in_fp8 if fp8_inputs else torch.randn)(tokens, width).to(BF16)
                x[-1] = torch.nan  # padding
                rest = *up, *down, 7.0 * (count == 32), fp8_inputs
                calls.append((x, *route(logits, slots, chosen, True), *rest))
    with compiling():
        for args in calls:
            for tactic in tunable.candidates(*args):
                tactic.run(*args)
    for args in calls:
        expected = experts.reference(args[0].float(), *args[1:])
        for tactic in tunable.candidates(*args):
            with tunable.force(tactic.name):
                got = experts(*args)
                assert torch.equal(got, experts(*args)), tactic.name
            assert error(got, expected) < tolerance, f"{tactic.name} at {len(got)} tokens"
