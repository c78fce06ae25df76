"""The tuning cache survives damage, other writers and a read-only home."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenjet.ops import cache
from tokenjet.ops.cache import TacticCache


def store(path, key, bucket, tactic):
    each = TacticCache(path)
    each.put(key, bucket, tactic)
    each.save()


def test_the_users_results_override_the_shipped_ones(tmp_path, monkeypatch):
    shipped, user = tmp_path / "tuned" / "card.json", tmp_path / "tactics.json"
    store(shipped, "key", 1, "shipped"), store(shipped, "key", 16, "shipped")
    monkeypatch.setattr(cache, "SHIPPED_DIR", shipped.parent)
    store(user, "key", 1, "mine")
    assert TacticCache(user).winners("key") == {1: "mine", 16: "shipped"}
    assert user.read_text().splitlines()[1:] == ['"key":{"1":"mine"}', "}}"]


@pytest.mark.filterwarnings("error")
def test_concurrent_writers_lose_nothing_and_readers_see_whole_files(tmp_path):
    # Each has its own cache object and its own handle on the lock, as processes would.
    path = tmp_path / "tactics.json"
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda bucket: store(path, "key", bucket, "a"), range(1, 41)))
    assert len(TacticCache(path).winners("key")) == 40
    assert {file.name for file in tmp_path.iterdir()} == {"tactics.json", "tactics.lock"}


def document(**changes):
    fields = {"format": cache.FORMAT, "version": cache.VERSION, "entries": {"key": {"1": "a"}}}
    return json.dumps(fields | changes).encode()


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b"\xff\xfe\xfd",
        b"[]",
        pytest.param(b"[" * 100_000, id="deep"),
        document()[:-3],
        document(format="other"),
        document(version=99),
        document(entries=[]),
        document(entries={"key": {"1": "a", "0": "b"}}),
        document(entries={"key": {"1": 7}}),
    ],
)
def test_a_damaged_or_foreign_file_is_reported_unused_and_set_aside(tmp_path, contents):
    path = tmp_path / "tactics.json"
    path.write_bytes(contents)
    with pytest.warns(UserWarning, match="Ignoring the tuning cache"):
        store(path, "other", 1, "b")
    reread = TacticCache(path)
    assert (reread.winners("key"), reread.winners("other")) == ({}, {1: "b"})
    assert path.with_suffix(".bak").read_bytes() == contents


def test_results_stay_in_memory_if_they_cannot_be_saved(tmp_path):
    (tmp_path / "file").touch()
    each = TacticCache(tmp_path / "file" / "tactics.json")
    each.put("key", 1, "a")
    with pytest.warns(UserWarning, match="Set TOKENJET_CACHE_DIR"):
        each.save()
    assert each.winners("key") == {1: "a"}


def test_where_the_cache_lives(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.cache_path().parent == tmp_path / "cache"
    monkeypatch.delenv("TOKENJET_CACHE_DIR")
    assert cache.cache_path().parent == tmp_path / "xdg" / "tokenjet"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.cache_path().parent == tmp_path / ".cache" / "tokenjet"
