"""The scheduler against a simulated KV cache, one step ahead of its results as in the engine."""

import random
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.scheduler import simulator
from tests.scheduler.simulator import SimulatedRunner, least_blocks, make_limits
from tokenjet.core.messages import Request
from tokenjet.core.params import SamplingParams
from tokenjet.core.step import DraftLimits, StepCosts
from tokenjet.scheduler import Scheduler


class Driver:
    def __init__(self, limits, caching=True, num_drafts=lambda: 0):
        self.limits, self.num_drafts = limits, num_drafts
        self.scheduler = Scheduler(limits, caching)
        self.runner = SimulatedRunner(limits)
        self.flying = None
        self.requests, self.started, self.reasons = [], {}, {}
        self.tokens, self.scores = defaultdict(list), defaultdict(list)

    def add(self, prompt, max_tokens, seed=0, ends=(), logprobs=None, **fields):
        params = SamplingParams(max_tokens=max_tokens, logprobs=logprobs)
        prompt = np.array(prompt, np.int32).tobytes()
        request = Request(len(self.requests), prompt, params, max_tokens, seed, ends, **fields)
        self.requests.append(request)
        self.scheduler.add(request)
        return request.id

    def step(self):
        landing, self.flying = self.flying, None
        if step := self.scheduler.schedule(self.num_drafts()):
            self.runner.forward(step.plan)
            self.flying = step, self.runner.sample(None)
        assert landing or self.flying or not len(self.scheduler), "stuck"
        if landing:
            self.take(self.scheduler.update(landing[0], landing[1].wait()))

    def take(self, update):
        for started in update.started:
            assert self.started.setdefault(started.id, started) is started
        for id_, token in zip(update.request_ids, update.token_ids, strict=True):
            assert id_ in self.started and id_ not in self.reasons
            self.tokens[id_].append(token)
        for index, scores in sorted(update.logprobs.items()):
            self.scores[update.request_ids[index]].append(scores)
        for finished in update.finished:
            assert finished.id not in self.reasons
            self.reasons[finished.id] = finished.reason
            self.tokens[finished.id] += finished.token_ids

    def drain(self):
        for _ in range(20_000):
            if not (len(self.scheduler) or self.flying):
                break
            self.step()
        stats = self.scheduler.stats()
        assert (stats.running, stats.waiting, stats.kv_cache_usage) == (0, 0, 0)
        for request in self.requests:
            self.check(request)

    def check(self, request):
        prompt, tokens = np.frombuffer(request.prompt, np.int32).tolist(), self.tokens[request.id]
        ends = request.end_token_ids
        expected = simulator.continuation(
            prompt, request.seed, request.max_tokens, ends, self.limits.vocab_size
        )
        if self.reasons[request.id] == "abort":
            assert tokens == expected[: len(tokens)]
            return
        assert tokens == expected
        assert self.reasons[request.id] == ("stop" if expected[-1] in ends else "length")
        logprobs = map(simulator.logprob, simulator.prefix_states(prompt + tokens))
        scored = list(zip((prompt + tokens)[1:], logprobs, strict=False))
        for count, got, want in (
            (
                request.prompt_logprobs,
                self.started[request.id].prompt_scores,
                scored[: len(prompt) - 1],
            ),
            (request.params.logprobs, self.scores.get(request.id), scored[len(prompt) - 1 :]),
        ):
            if count is None:
                assert got is None
            else:
                assert [(s.token_ids[0], s.logprobs[0]) for s in got] == want
                assert all(len(s.token_ids) == 1 + count for s in got)

    def cached_tokens(self, prompt, max_tokens=1, **fields):
        id_ = self.add(prompt, max_tokens, **fields)
        self.drain()
        return self.started[id_].num_cached_tokens


def random_limits(rng):
    max_len, step_tokens = rng.choice([20, 40, 100]), rng.choice([1, 3, 16, 64, 300])
    size = rng.choice([1, 2, 3, 4, 7, 16, 100])
    windows = rng.choice([(0,), (0,), (8,), (0, 8), (5, 0), (1,), (3, 17), (0, 0, 4, 33)])
    least = least_blocks(max_len, step_tokens, size, windows)
    blocks = int(least * rng.choice([1, 1, 1.3, 2, 6]))
    limits = make_limits(max_len, rng.choice([1, 3, 12, 12]), step_tokens, size, blocks, windows)
    return replace(limits, ridge_tokens=rng.choice([0, 4, 16]))


def with_drafts(limits, most):
    """They may be in steps with prompts too."""
    tokens, costs = limits.max_num_batched_tokens, StepCosts((1,), {0: (1,), most: (1,)}, 0, 0)
    return replace(limits, drafts=DraftLimits((most,), tokens, 8, tokens, costs))


@pytest.mark.parametrize(("first_seed", "headroom"), [(0, 0), (100, 0), (200, 4), (300, 64)])
@pytest.mark.parametrize("drafts", [(0,), (0, 0, 1, 3, 7, 7)], ids=["plain", "drafts"])
def test_any_traffic_gets_the_right_tokens_and_leaks_no_block(
    first_seed, headroom, drafts, monkeypatch
):
    monkeypatch.setattr("tokenjet.scheduler.scheduler.HEADROOM_TOKENS", headroom)
    monkeypatch.setattr("tokenjet.scheduler.scheduler.FEWEST_SAVED_READS", 1)
    monkeypatch.setattr("tokenjet.scheduler.scheduler.FEWEST_CARRIERS", 1)
    monkeypatch.setattr("tokenjet.scheduler.budget.DOUBLE_COST_POSITION", 16 + first_seed)
    monkeypatch.setattr("tokenjet.scheduler.budget.WAVE_TOKENS", 3)
    preemptions = hits = 0
    for seed in range(first_seed, first_seed + 30):
        rng = random.Random(seed)
        limits = with_drafts(random_limits(rng), 7)
        driver = Driver(limits, rng.random() < 0.85, partial(rng.choice, drafts))
        max_len = limits.max_model_len
        for _ in range(16):
            prompt = rng.choices(range(3), k=rng.randint(1, max_len // rng.choice([1, 2, 8])))
            if driver.requests and rng.random() < 0.6:
                earlier = rng.choice(driver.requests)
                text = np.frombuffer(earlier.prompt, np.int32).tolist() + driver.tokens[earlier.id]
                prompt = text[: rng.randint(1, 2 * len(text))] + prompt[: rng.randint(0, 5)]
            prompt = prompt[: max_len - 1]
            logprobs = rng.choice([None, None, 0, 3])
            driver.add(
                prompt,
                max_tokens=min(rng.randint(1, max_len), max_len - len(prompt)),
                seed=rng.randrange(2),
                ends=rng.choice([(), (), (7,), (7, 8, 9)]),
                logprobs=logprobs,
                stream=logprobs is not None or rng.random() < 0.5,
                prompt_logprobs=rng.choice([None, None, None, 0, 2]),
                cache_salt=rng.choice([None, None, None, "a"]),
                group=(group := rng.choice([None, 100, 100, 101])),
                priority=seed % 3 and (group or len(prompt)) * seed % 5,
            )
            for _ in range(rng.choice([0, 0, 1, 4, 30])):
                driver.step()
            if rng.random() < 0.2:
                victim = rng.choice(driver.requests).id
                driver.scheduler.abort(victim)
                driver.reasons.setdefault(victim, "abort")
        driver.drain()
        preemptions += driver.scheduler.stats().preemptions
        hits += driver.scheduler.stats().prefix_cache_hits
        # Every block is still there for a request that needs as many as one can.
        driver.cached_tokens([5] * (max_len - 1))
    assert hits and (preemptions > 10 or headroom == 64)


@pytest.mark.parametrize("windows", [(0,), (8,), (0, 8), (6, 13)])
def test_a_repeated_prompt_skips_its_full_blocks_but_runs_its_last_token(windows):
    driver = Driver(make_limits(windows=windows))
    assert driver.cached_tokens(range(40)) == 0
    assert driver.cached_tokens(range(40)) == 36
    assert driver.cached_tokens(range(43)) == 40
    assert driver.cached_tokens([*range(22), 0, 0, 0]) == 20
    assert driver.cached_tokens([1, *range(1, 40)]) == 0


@pytest.mark.parametrize("windows", [(0,), (0, 6)])
@pytest.mark.parametrize("max_tokens", range(20, 25))
def test_the_next_turn_reuses_the_answer(windows, max_tokens):
    driver = Driver(make_limits(windows=windows))
    driver.cached_tokens(range(10), max_tokens)
    computed = 10 + max_tokens - 1
    assert driver.cached_tokens([*range(10), *driver.tokens[0], 1, 2]) == computed // 4 * 4


def test_requests_of_one_step_share_their_prefix():
    driver = Driver(make_limits())
    for seed in range(4):
        driver.add(range(21), 3, seed)
    driver.drain()
    assert driver.runner.plans[0].counts.tolist() == [1, 1, 1, 21]


@pytest.mark.parametrize("windows", [(0,), (8,), (0, 8)])
def test_a_chunk_of_the_same_step_lengthens_a_hit_across_strangers(windows):
    driver = Driver(make_limits(step_tokens=64, windows=windows))
    driver.cached_tokens(range(9))
    ids = [driver.add(prompt, 2) for prompt in (range(21), [30] * 9, [*range(17), 0], range(11))]
    driver.drain()
    assert [driver.started[id_].num_cached_tokens for id_ in ids] == [8, 0, 16, 8]


@pytest.mark.parametrize(
    ("decodes", "prompts", "step_tokens"),
    [
        (4, [40], [16, 16, 16, 8, 4]),
        (4, [100], [80, 16, 16, 4]),
        (4, [30, 30], [48, 16, 8, 4]),
        (4, [12], [16, 4]),
        (3, [40], [43, 3]),
    ],
)
def test_a_prompt_s_end_is_spread_over_steps_that_decode(decodes, prompts, step_tokens):
    limits = make_limits(max_model_len=128, rows=8, step_tokens=128, blocks=400)
    driver = Driver(replace(limits, ridge_tokens=16))
    for index in range(decodes):
        driver.add([index], 50)
    driver.step()
    for index, length in enumerate(prompts):
        driver.add([10 + index] * length, 1)
    driver.drain()
    found = [plan.counts.sum() for plan in driver.runner.plans[1:]]
    assert found[: len(step_tokens)] == step_tokens


@pytest.mark.parametrize("decodes", [128, 200, 254])
def test_a_spread_prompt_ends_soon_however_little_room_the_decodes_leave(decodes):
    limits = make_limits(max_model_len=600, rows=256, step_tokens=1024, blocks=20000)
    driver = Driver(replace(limits, ridge_tokens=256))
    for _ in range(decodes):
        driver.add([1], 12)
    driver.step()
    driver.add([2] * 550, 1)
    driver.drain()
    assert sum(plan.counts.max() > 1 for plan in driver.runner.plans) <= 5


def test_salts_keep_caches_apart():
    driver = Driver(make_limits())
    salts = [None, "a", "b", "", "a", None]
    assert [driver.cached_tokens(range(9), cache_salt=s) for s in salts] == [0, 0, 0, 0, 8, 8]


def test_scoring_a_prompt_skips_the_cache_and_still_fills_it():
    driver = Driver(make_limits(step_tokens=7))
    assert [driver.cached_tokens(range(21), prompt_logprobs=n) for n in (1, 1, None)] == [0, 0, 20]


def test_eviction_takes_the_oldest_prompt_from_its_end():
    driver = Driver(make_limits(max_model_len=32, blocks=9))
    a, b, c = [1] * 17, [2] * 17, [3] * 9
    for prompt in (a, b, a, c):
        driver.cached_tokens(prompt)
    assert driver.cached_tokens(a) == 16
    assert driver.cached_tokens(b) == 8


def test_a_window_group_gives_its_blocks_back():
    driver = Driver(make_limits(max_model_len=400, windows=(0, 8)))
    driver.add(range(50), 350)
    while driver.scheduler.stats().generation_tokens < 340:
        driver.step()
    assert driver.scheduler.stats().kv_cache_usage * 256 == pytest.approx(98 + 3)
    driver.drain()


def test_a_long_prompt_beside_decodes_in_a_tight_cache_is_rarely_preempted():
    driver = Driver(make_limits(max_model_len=512, block_size=16, blocks=40))
    for index in range(8):
        driver.add([index] * (400 if index == 3 else 10), 100 if index == 3 else 200)
    driver.drain()
    run = sum(int(plan.counts.sum()) for plan in driver.runner.plans)
    assert driver.scheduler.stats().preemptions <= 3
    assert run < 1.25 * (7 * 210 + 500)


def test_an_end_token_costs_one_surplus_step_and_max_tokens_none():
    expected = simulator.continuation([1], 0, 5, (), 50)
    for ends, steps in (((), 5), ((expected[1],), 3)):
        driver = Driver(make_limits())
        driver.add([1], 5, ends=ends)
        driver.drain()
        assert len(driver.runner.plans) == steps


def test_requests_start_in_order_of_arrival():
    driver = Driver(make_limits(rows=2))
    for index in range(9):
        driver.add([index] * (30 - 3 * index), 1 + index % 4, seed=index)
    driver.drain()
    assert [a.seed for plan in driver.runner.plans for a in plan.admissions] == list(range(9))


@pytest.mark.parametrize("seed", range(20))
def test_a_repeated_step_is_the_one_that_planning_anew_gives(seed):
    def run(repeats):
        rng, plans = random.Random(seed), []
        driver = Driver(random_limits(rng))
        if not repeats:
            driver.scheduler._repeat = lambda: None
        max_len = driver.limits.max_model_len
        for _ in range(12):
            prompt = rng.choices(range(3), k=rng.randint(1, max_len // 4))
            driver.add(prompt, rng.randint(1, max_len // 2), ends=rng.choice([(), (7,)]))
            for _ in range(rng.choice([0, 1, 12])):
                driver.step()
                if driver.flying:
                    plan = driver.flying[0].plan
                    entries = np.stack((plan.rows, plan.starts, plan.counts, plan.samples), 1)
                    plans.append((entries.tolist(), driver.scheduler.stats()))
        driver.drain()
        return plans

    assert run(repeats=True) == run(repeats=False)


@pytest.mark.parametrize(
    ("sizes", "prompt_len", "max_tokens", "caching"),
    [
        (dict(rows=8, blocks=2000), 100, 300, True),  # it could take every row,
        (dict(rows=128, blocks=160), 300, 100, True),  # every block,
        (dict(rows=128, blocks=400, windows=(0, 8)), 300, 100, True),
        (dict(rows=8, blocks=2000), 100, 1, False),  # or every step's tokens
    ],
)
def test_a_large_group_lets_newcomers_in(sizes, prompt_len, max_tokens, caching):
    driver = Driver(make_limits(max_model_len=400, **sizes), caching)
    for seed in range(16):
        driver.add([1] * prompt_len, max_tokens, seed, group=0)
    for _ in range(15 if max_tokens == 1 else 60):
        driver.step()
    newcomers = [driver.add([2] * 30, 30, seed, group=16) for seed in range(2)]
    for _ in range(12):
        driver.step()
    assert all(id_ in driver.started for id_ in newcomers)
    driver.drain()
    assert driver.scheduler.stats().preemptions < 25


def test_siblings_that_share_their_prompt_start_together():
    driver = Driver(make_limits(rows=8))
    for id_ in range(12):
        driver.add([id_ // 4] * 9, 5, seed=id_, group=id_ // 4 * 4)
    driver.drain()
    assert [a.seed for plan in driver.runner.plans for a in plan.admissions] == list(range(12))
    assert driver.scheduler.stats().preemptions == 0


def test_drafts_that_stand_save_steps_and_share_the_budget():
    driver = Driver(make_limits(step_tokens=12), num_drafts=lambda: 5)
    for seed in range(4):
        driver.add([seed], 100, seed, logprobs=1, stream=True)
    driver.drain()
    assert driver.runner.plans[1].counts.tolist() == [3] * 4
    assert len(driver.runner.plans) < 65
    assert driver.scheduler.stats().generation_tokens == 400


@pytest.mark.parametrize(("length", "counts"), [(8, [4, 4, 8]), (25, [1, 1, 25])])
def test_a_step_with_a_prompt_has_drafts_if_they_fit(length, counts):
    driver = Driver(with_drafts(make_limits(), 3), num_drafts=lambda: 3)
    for prompt in ([1], [2], [3] * length):
        driver.add(prompt, 20)
        driver.step()
    driver.drain()
    assert driver.runner.plans[2].counts.tolist() == counts


def test_the_plan_names_the_prefix_that_saves_the_most_reads(monkeypatch):
    monkeypatch.setattr("tokenjet.scheduler.scheduler.FEWEST_SAVED_READS", 100)
    driver = Driver(make_limits(rows=12, step_tokens=512, windows=(8, 0)))
    opening, system = [1] * 4, [1] * 4 + [2] * 42
    for id_, prefix in enumerate([opening] * 3 + [system] * 4 + [system + [3] * 20] * 2 + [[]]):
        driver.add(prefix + [10 + id_] * 9, 5, seed=id_)
    driver.drain()
    first, second, third = driver.runner.plans[:3]
    seeds = {admission.row: admission.seed for admission in first.admissions}
    sharers = second.rows[second.shares]
    assert sorted(seeds[row] for row in sharers) == [3, 4, 5, 6, 7, 8]
    assert second.shared_tokens == 44
    assert first.shares is None and third.shares is second.shares


@pytest.mark.parametrize(("decoding", "chunks"), [(0, [32, 32, 32, 4]), (1, [31, 16, 13, 11])])
def test_a_chunk_deep_in_a_prompt_is_shorter_while_others_decode(decoding, chunks, monkeypatch):
    monkeypatch.setattr("tokenjet.scheduler.budget.DOUBLE_COST_POSITION", 32)
    driver = Driver(make_limits())
    for _ in range(decoding):
        driver.add([1], 50)
        driver.step()
    driver.add([2] * 100, 1)
    driver.drain()
    assert [plan.counts[-1] for plan in driver.runner.plans[decoding:][:4]] == chunks


def test_a_step_deep_in_a_prompt_ends_on_whole_waves(monkeypatch):
    monkeypatch.setattr("tokenjet.scheduler.budget.DOUBLE_COST_POSITION", 32)
    monkeypatch.setattr("tokenjet.scheduler.budget.WAVE_TOKENS", 5)
    driver = Driver(make_limits())
    driver.add([1], 50)
    driver.step()
    driver.add([2] * 100, 1)
    driver.drain()
    assert [plan.counts.sum() for plan in driver.runner.plans[1:][:5]] == [32, 15, 15, 10, 10]


def test_the_highest_priority_number_is_preempted_though_it_came_first(monkeypatch):
    monkeypatch.setattr("tokenjet.scheduler.scheduler.HEADROOM_TOKENS", 0)
    driver = Driver(make_limits(40, 2, 16, 4, least_blocks(40, 16, 4, (0,)), (0,)))
    late = driver.add([1], 38, priority=1)
    driver.step()
    urgent = driver.add([2], 38)
    driver.drain()
    assert list(driver.reasons) == [urgent, late] and driver.scheduler.stats().preemptions


def test_drafts_that_find_no_blocks_are_left_out_and_preempt_nobody(monkeypatch):
    monkeypatch.setattr("tokenjet.scheduler.scheduler.HEADROOM_TOKENS", 0)
    driver = Driver(with_drafts(make_limits(16, 2, 32, 4, 4), 7), True, lambda: 7)
    driver.add([1] * 4, 3)
    driver.add([2] * 4, 12)
    driver.drain()
    assert driver.scheduler.stats().preemptions == 0
