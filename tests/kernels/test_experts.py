import pytest
import torch

from tests.kernels.cases import BF16, expert_weights, experts_call
from tests.kernels.checks import assert_matches, error
from tokenjet.kernels import experts_launch, mxfp4
from tokenjet.kernels.experts import EXPERTS, experts
from tokenjet.kernels.launch import Card, compiling
from tokenjet.kernels.route import route, route_triton


def test_packing_keeps_every_code_and_exponent():
    torch.manual_seed(0)
    codes, exponents = torch.randint(16, (48, 3, 32)), torch.randint(100, 140, (48, 3))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    real = magnitudes[codes & 7] * (1 - codes // 8 * 2) * 2.0 ** (exponents[..., None] - 127)
    blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
    assert torch.equal(mxfp4.unpack(*mxfp4.pack(blocks, exponents.byte()))[:, :96], real.flatten(1))


def test_nan_logits_still_choose_distinct_experts(device):
    ids, _ = route_triton(torch.full((3, 6), torch.nan, device=device), None, 4, True)
    assert ids.tolist() == [[0, 1, 2, 3]] * 3


def test_one_token_programs_refill_their_buffers_over_many_tiles(device, monkeypatch):
    monkeypatch.setattr(experts_launch, "card", lambda tensor: Card(90, 2, 232448))
    assert_matches(experts_call(experts_launch.by_row, "mxfp4", 1, 160, 96), device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "count", "chosen", "width", "inner"),
    [("mxfp4", 32, 4, 2880, 2880), ("plain", 128, 8, 2048, 768), ("group", 128, 8, 2048, 768)],
)
def test_every_tactic_at_real_shapes(form, count, chosen, width, inner):
    torch.manual_seed(0)
    calls = []
    with torch.device("cuda"):
        up = expert_weights(form, count, 2 * inner, width, BF16)
        down = expert_weights(form, count, width, inner, BF16)
        for tokens in (2, 3, 61, 250, 2000):
            # Skewed, the first expert gets every token and the last gets none.
            for skew in (0, 30):
                logits = torch.randn(tokens, count) + skew * torch.linspace(1, -1, count) ** 9
                slots = torch.arange(tokens, dtype=torch.int32).flip(0) - 1
                x = torch.randn(tokens, width, dtype=BF16)
                x[-1] = torch.nan  # padding
                calls.append(
                    (x, *route(logits, slots, chosen, True), *up, *down, 7.0 * (count == 32))
                )
    with compiling():
        for args in calls:
            for tactic in EXPERTS.candidates(*args):
                tactic.run(*args)
    for args in calls:
        expected = experts.reference(args[0].float(), *args[1:])
        for tactic in EXPERTS.candidates(*args):
            with EXPERTS.force(tactic.name):
                got = experts(*args)
                assert torch.equal(got, experts(*args)), tactic.name
            assert error(got, expected) < 0.01, f"{tactic.name} at {len(got)} tokens"
