"""The choice of how many drafts to verify, at costs like those of Llama-8B with a head."""

from dataclasses import replace

import numpy as np
import pytest

from tokenjet.core.step import NO_TOKEN, REJECTED, DraftLimits, StepCosts
from tokenjet.scheduler.drafts import DraftPolicy

STEPS = {0: (5.2, 5.6, 6.4, 8), 1: (5.7, 6.8, 8.5, 14), 3: (6.5, 9.5, 15, 30)}
HEAD = StepCosts((1, 64, 128, 256), STEPS, 4e-5, 1e-6, mask_wait=0.8, draft_mask=0.085)
SLOW = {drafts: tuple(cost + drafts * 1.5 for cost in costs) for drafts, costs in STEPS.items()}
MODEL = replace(HEAD, steps=SLOW, catch_up=6, missed_token=0.01)


def choices(policy, rates, sequences, steps=400, masked=0):
    """Draft j stands in `rates[j]` of the steps."""
    rng, made = np.random.default_rng(0), []
    for step in range(steps):
        made.append(drafts := policy.choose(sequences, 500 * sequences, step * sequences, masked))
        if drafts:
            policy.begin()
            stands = rng.random((sequences, 1)) < [1, *rates[:drafts]]
            policy.record(np.where(stands, 7, REJECTED))
    return made


def policy_for(costs=HEAD):
    return DraftPolicy(DraftLimits((1, 3), 512, 32, 2048, costs))


@pytest.mark.parametrize("sequences", [1, 8, 64])
def test_good_drafts_run_at_full_length(sequences):
    assert choices(policy_for(), (0.8, 0.6, 0.4), sequences).count(3) > 390


@pytest.mark.parametrize("costs", [HEAD, MODEL], ids=["head", "model"])
@pytest.mark.parametrize("sequences", [1, 64, 256])
def test_drafts_that_never_stand_cost_a_hundredth(costs, sequences):
    made = choices(policy_for(costs), (0, 0, 0), sequences, 3000)[100:]
    step = {n: np.interp(sequences, costs.sizes, row) for n, row in costs.steps.items()}
    spent, resting = 0, 0
    for drafts in made:
        spent += step[drafts] + 500 * sequences * costs.context_token
        if drafts and resting:
            spent += costs.catch_up + costs.missed_token * sequences * min(resting, 500)
        resting = 0 if drafts else resting + 1
    assert spent < 1.015 * len(made) * (step[0] + 500 * sequences * costs.context_token)


@pytest.mark.parametrize(("costs", "within"), [(HEAD, 40), (MODEL, 350)], ids=["head", "model"])
def test_drafts_return_when_they_stand_again(costs, within):
    choices(policy := policy_for(costs), (0, 0, 0), 1)
    assert set(choices(policy, (1, 1, 1), 1)[within:]) == {3}


def test_drafts_shorten_where_only_the_first_stands():
    assert choices(policy_for(), (0.8, 0, 0), 8)[-100:].count(1) > 90


def test_probes_are_paid_for_by_the_time_that_steps_take():
    made = choices(policy_for(replace(HEAD, context_token=0)), (1, 0, 0), 128)
    probes = np.flatnonzero(np.equal(made, 3))
    short, long = (STEPS[n][2] + 500 * 128 * n * HEAD.drafted_context_token for n in (1, 3))
    assert probes[-1] - probes[-2] == np.ceil(1.02 * (long - short) / (0.01 * short))


def test_a_stretch_without_first_drafts_says_nothing_against_the_later_ones():
    choices(policy := policy_for(MODEL), (0, 0, 0), 1)
    assert set(choices(policy, (1, 1, 1), 1)) == {0, 3}


def test_load_stops_drafts_that_pay_for_one_user():
    assert choices(policy_for(), (0.4, 0.2, 0.1), 1)[-100:].count(0) < 10
    assert choices(policy_for(), (0.3, 0.2, 0.1), 256)[-100:].count(0) > 95
    assert set(choices(policy_for(), (1, 1, 1), 257)) == {0}


@pytest.mark.parametrize(
    ("sequences", "masked", "drafts", "with_masks"),
    [(1, 1, 3, True), (8, 8, 3, True), (64, 1, 3, False), (128, 127, 0, True)],
)
def test_masked_rows_get_drafts_if_those_pay_for_the_wait(sequences, masked, drafts, with_masks):
    made = choices(policy := policy_for(), (0.8, 0.6, 0.4), sequences, masked=masked)
    assert made.count(drafts) > 380 and policy.with_masks == with_masks


def test_masks_cost_nothing_while_the_step_hides_them():
    policy = policy_for(replace(HEAD, overlaps=True))
    assert choices(policy, (0.8, 0.6, 0.4), 64, masked=1).count(3) > 380 and policy.with_masks


def test_only_what_was_proposed_is_counted():
    policy = policy_for()
    policy.record(np.array([[5, 0, REJECTED, NO_TOKEN], [5, *[NO_TOKEN] * 3], [5, 6, 7, 8]]))
    assert (policy.num_drafts, policy.num_draft_tokens) == (2, 5)
    assert policy.accepted == [2, 1, 1]
