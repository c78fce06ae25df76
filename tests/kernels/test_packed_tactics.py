"""The tactics that untuned shapes get can run them, on any card, and are right on this one."""

import pytest
import torch

from tests.kernels.checks import error, moved
from tests.kernels.packed_cases import BF16, F32, experts_args, linear_args
from tokenjet.kernels import launch
from tokenjet.kernels.packed import experts, linear
from tokenjet.ops.invariance import invariance

CARDS = launch.Card(80, 108, 166912), launch.Card(89, 128, 101376), launch.Card(90, 132, 232448)
FORMS = [{}, dict(kind="uint8", group=32), dict(kind="e2m1", group=16), dict(dtype=F32)]


@pytest.mark.parametrize("card", CARDS, ids=lambda card: str(card.capability))
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_default_takes_the_call_and_holds_for_its_whole_bucket(monkeypatch, card, form):
    monkeypatch.setattr(launch, "_describe", lambda device: card)
    for module, tunable, make in (
        (linear, linear.PACKED_LINEAR, lambda rows: linear_args(rows, 256, 1024, **form)),
        (experts, experts.PACKED_EXPERTS, lambda rows: experts_args(rows, **form)),
    ):
        chosen = {}
        for rows in (1, 2, 16, 17, 32, 33, 48, 65, 96, 129, 192, 257, 384, 512, 513, 768):
            name = module._default(*(args := make(rows)))
            assert name in [tactic.name for tactic in tunable.candidates(*args)]
            assert chosen.setdefault(tunable.bucket(*args), name) == name


@pytest.mark.parametrize("card", CARDS, ids=lambda card: str(card.capability))
@pytest.mark.parametrize("form", [*FORMS, dict(ordered=True)], ids=str)
def test_invariance_allows_a_triton_tile_only_as_the_one_tactic(monkeypatch, card, form):
    monkeypatch.setattr(launch, "_describe", lambda device: card)
    for module, tunable, make in (
        (linear, linear.PACKED_LINEAR, lambda rows: linear_args(rows, 256, 1024, **form)),
        (linear, linear.PACKED_LINEAR, lambda rows: linear_args(rows, 256, 1000, **form)),
        (experts, experts.PACKED_EXPERTS, lambda rows: experts_args(rows, **form)),
    ):
        allowed = set()
        for args in map(make, (1, 16, 30, 120, 700, 1100)):
            with invariance():
                names = {tactic.name for tactic in tunable.candidates(*args)}
                assert module._default(*args) in names
            allowed |= names
        assert len(allowed) == 1 or all(n.startswith(("gluon", "widened")) for n in allowed)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8, 64, 200, 600])
def test_the_default_is_right_and_repeatable_at_a_real_size(rows):
    args = [moved(arg, "cuda") for arg in linear_args(rows, 4096, 14336, dtype=BF16, kind="uint4")]
    first = linear.packed_linear(*args)
    assert error(first, linear.packed_linear.reference(*args)) < 1e-2
    assert all(torch.equal(linear.packed_linear(*args), first) for _ in range(5))
