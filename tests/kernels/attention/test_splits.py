from types import SimpleNamespace

import numpy as np
import pytest

from tokenjet.kernels.attention import splits
from tokenjet.kernels.attention.splits import LatentSplitter, Splitter, keys_ahead
from tokenjet.kernels.launch import PREFETCH_BYTES, Card

H100, L4 = Card(90, 132, 232448), Card(89, 58, 101376)


@pytest.fixture(params=[H100, L4], ids=["h100", "l4"])
def card(request, monkeypatch):
    monkeypatch.setattr(splits, "card", lambda tensor: request.param)
    return request.param


def caches():
    for heads in (1, 2, 8, 40, 200):
        for size, item_bytes in ((64, 2), (128, 1), (128, 2), (128, 4), (256, 2)):
            shape = 1, heads, 2, 16, size
            yield SimpleNamespace(shape=shape, is_cuda=True, element_size=lambda b=item_bytes: b)
    yield SimpleNamespace(shape=(1, 1, 1, 16, 576), is_cuda=True, element_size=lambda: 2)  # latents


def splitter_for(cache):
    return LatentSplitter(cache) if cache.shape[2] == 1 else Splitter(cache)


def test_every_batch_has_room_for_its_pieces(card):
    rng = np.random.default_rng(0)
    for cache in caches():
        splitter = splitter_for(cache)
        for count in (1, 2, 4, 16, 512):
            for longest in (1, 255, 256, 100_000):
                keys = (longest * rng.random(count) ** rng.integers(1, 9)).astype(np.int32) + 1
                pieces = splitter.count_pieces(keys, count)
                assert pieces.min() >= 1 and pieces.sum() <= splitter.most_pieces(count)


def test_a_long_lone_sequence_uses_most_multiprocessors(card):
    for cache in caches():
        (pieces,) = splitter_for(cache).count_pieces(np.array([32768]), 1)
        assert pieces * cache.shape[1] > 0.8 * card.multiprocessors


def test_large_batches_do_not_prefetch_and_a_lone_sequence_keeps_to_the_limit(card):
    for cache in caches():
        heads, size = cache.shape[1], cache.shape[4] * cache.element_size()
        assert keys_ahead(cache, 4 * card.multiprocessors + 1, 1) == keys_ahead(cache, 0, 1) == 0
        assert keys_ahead(cache, 1, 1) * heads * 2 * size <= PREFETCH_BYTES
