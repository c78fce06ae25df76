import threading
from contextlib import closing

import pytest
import torch

from tests.parallel.processes import wait_until
from tests.parallel.sums import SCALES, Sum
from tests.parallel.threads import Ranks
from tokenjet import ops
from tokenjet.ops.cache import TacticCache, current_cache
from tokenjet.parallel import WindowPool
from tokenjet.parallel.all_reduce import AllReduce
from tokenjet.parallel.nccl import CollectiveError
from tokenjet.parallel.tactics import share_tactics

F32, WIDTH = torch.float32, 160


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENJET_CACHE_DIR", str(tmp_path))
    with closing(Ranks(3)) as ranks:
        yield ranks


@pytest.fixture
def with_windows(monkeypatch):
    """Lets the window tactic run over gloo, on plain memory."""
    monkeypatch.setattr(WindowPool, "registered", True)


@pytest.mark.parametrize("name", ["nccl", "window"])
@pytest.mark.parametrize("kind", SCALES)
def test_a_tactic_sums_adds_and_normalizes(ranks, name, kind):
    cases = [Sum(0, 3, 5, WIDTH, torch.bfloat16, kind=kind) for _ in range(2)]

    def run(group):
        reduce = AllReduce(group, 8, WIDTH, torch.bfloat16)
        (tactic,) = (each for each in reduce.tunable.tactics if each.name == name)
        for case, in_window in zip(cases, (False, True), strict=True):
            residual, given, *rest = case.args[group.rank]
            with reduce.pool.scope():
                part = reduce.new_part(5).copy_(given) if in_window else given.clone()
                case.check(group.rank, tactic.run(residual, part, *rest), exact=False)
                assert part.equal(given)
        return reduce.pool.counts()

    assert ranks.each(run) == [{"free": 2, "leased": 0, "quarantined": 0}] * 3


def tune(group, spoil=lambda reduce: None):
    reduce = AllReduce(group, 2, WIDTH, F32, tuning=True)
    spoil(reduce)
    with ops.tuning(agree=group.maximum, retune=True) as session:
        reduce.tune()
    return [
        (result.winner, set(result.times_us), set(result.failures)) for result in session.results
    ]


def test_tactics_that_the_host_lacks_are_left_out(ranks):
    assert ranks.each(tune) == [[("nccl", {"nccl"}, set())] * 2] * 3


def test_ranks_agree_on_the_winner_and_use_it_from_then_on(ranks, with_windows):
    first, *rest = ranks.each(tune)
    assert rest == [first] * 2 and [timed for _, timed, _ in first] == [{"nccl", "window"}] * 2
    for chosen in ranks.each(lambda group: AllReduce(group, 2, WIDTH, F32).chosen):
        assert [chosen[1], chosen[2]] == [winner for winner, _, _ in first]


def test_a_tactic_that_is_wrong_on_one_rank_is_dropped_on_all(ranks, with_windows):
    def spoil(reduce):
        def all_reduce(x, out, real=reduce.group.all_reduce):
            real(x, out)
            if reduce.group.rank == 2 and reduce.pool.holds(out):
                out[:, 0] += 9

        reduce.group.all_reduce = all_reduce

    assert ranks.each(lambda g: tune(g, spoil)) == [[("nccl", {"nccl"}, {"window"})] * 2] * 3


def test_only_a_bucket_that_was_tuned_on_these_hosts_leaves_plain_nccl(ranks, with_windows):
    def other_than_plain(group):
        chosen = AllReduce(group, 8, WIDTH, F32).chosen
        return {bucket: name for bucket, name in chosen.items() if name != "nccl"}

    assert ranks.each(other_than_plain) == [{}] * 3
    key = ranks.each(lambda g: AllReduce(g, 8, WIDTH, F32).tunable.cache_key(torch.empty(0)))[0]
    current_cache().put(key, 4, "window")
    current_cache().put(key, 2, "one_shot")  # which the CPU lacks
    assert ranks.each(other_than_plain) == [{4: "window"}] * 3
    for group in ranks.groups:
        group.fingerprint = "elsewhere"
    assert ranks.each(other_than_plain) == [{}] * 3


def test_every_rank_takes_the_tactics_of_rank_0(ranks, tmp_path, monkeypatch):
    own = threading.local()
    monkeypatch.setattr("tokenjet.parallel.tactics.current_cache", lambda: own.cache)

    def run(group):
        own.cache = TacticCache(tmp_path / f"{group.rank}.json")
        own.cache.put("gemm", 16, f"tile {group.rank}")
        own.cache.put("gemm", 32 << group.rank, "other")
        share_tactics(group)
        return own.cache.winners("gemm")

    assert ranks.each(run) == [{16: "tile 0", 32: "other"}] * 3


def test_a_rank_that_waits_in_a_collective_can_be_woken(ranks):
    def run(group):
        if group.rank == 0:
            group.all_reduce(torch.ones(2), torch.ones(2))
        wait_until(lambda: ranks.groups[0].collectives > group.collectives)
        ranks.groups[0].abort("Rank 1 hung.")

    with pytest.raises(CollectiveError, match="Rank 1 hung"):
        ranks.each(run)
