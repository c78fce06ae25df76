import random
from dataclasses import dataclass

import pytest
import torch

from tokenjet.parallel import WindowPool

F32 = torch.float32


def counts(free=0, leased=0, quarantined=0):
    return {"free": free, "leased": leased, "quarantined": quarantined}


class Boom(Exception):
    pass


@dataclass
class Box:
    content: object


class Program:
    """Random nested scopes, beside a plain account of which leases each should own."""

    def __init__(self, seed):
        self.random, self.pool = random.Random(seed), WindowPool()
        self.reserved = self.pool.reserve(400, 4096)
        self.reserved_starts = {window.start for window in self.pool._windows}
        self.owner, self.tensors, self.escaping = {}, {}, set()  # by lease; a scope is its depth
        self.quarantined, self.order, self.capturing = set(), [], False

    def lease(self, depth):
        size = self.random.choice([1, 7, 1024] + [1025, 5000] * (not self.capturing))
        tensor = self.pool.lease((size,), F32)
        start, name = tensor.data_ptr(), len(self.order)
        assert start not in {live.data_ptr() for live in self.tensors.values()} | self.quarantined
        assert (start in self.reserved_starts) == self.capturing
        self.owner[name], self.tensors[name] = depth, tensor.fill_(name)
        self.order.append(start)

    def some(self):
        """A few live leases, and views of them hidden in containers."""
        names = [name for name in self.tensors if self.random.random() < 0.3]
        views = lambda t: t, lambda t: t[-1], lambda t: t.view(torch.uint8)[1:], torch.detach
        found = [self.random.choice(views)(self.tensors[name]) for name in names]
        return names, {"box": Box(found[::2]), "rest": (3, torch.zeros(1), found[1::2])}

    def end(self, depth, failed):
        for name in [name for name, owner in self.owner.items() if owner == depth]:
            if name in self.escaping and not failed:
                self.owner[name] = depth - 1
            else:
                del self.owner[name]
                start = self.tensors.pop(name).data_ptr()
                self.quarantined |= {start} if failed else set()
            self.escaping.discard(name)

    def scope(self, depth):
        names, inputs = self.some()
        for name in names:
            if (self.tensors[name].data_ptr() in self.reserved_starts) == self.capturing:
                self.owner[name] = depth
                self.escaping.discard(name)
        failed = True
        try:
            with self.pool.scope(inputs) as scope:
                self.body(depth, scope)
            failed = False
        finally:
            self.end(depth, failed)

    def capture(self, depth):
        failed = self.capturing = True
        try:
            with self.reserved:
                self.body(depth, None)
            failed = False
        finally:
            self.capturing = False
            self.end(depth, failed)

    def body(self, depth, scope):
        for _ in range(self.random.randrange(7) if depth else 25):
            choice = self.random.random()
            if choice < 0.4:
                self.lease(depth)
            elif choice < 0.6 and scope is not None:
                names, outputs = self.some()
                assert scope.escape(outputs) is outputs
                self.escaping |= {name for name in names if self.owner[name] == depth}
            elif choice < 0.95 and depth < 5:
                try:
                    (self.scope if choice < 0.88 or self.capturing else self.capture)(depth + 1)
                except Boom:
                    if depth and self.random.random() < 0.4:
                        raise
            elif choice >= 0.95 and depth:
                raise Boom
            found = self.pool.counts()
            assert (found["leased"], found["quarantined"]) == (
                len(self.owner),
                len(self.quarantined),
            )
            assert all((tensor == name).all() for name, tensor in self.tensors.items())

    def choices(self):
        """Which window each lease got, in terms that do not depend on addresses."""
        self.body(0, None)
        first_use = {start: i for i, start in reversed(list(enumerate(self.order)))}
        return [first_use[start] for start in self.order]


@pytest.mark.parametrize("seeds", [range(first, first + 15) for first in range(0, 60, 15)], ids=str)
def test_no_live_buffer_is_leased_twice_and_none_leaks(seeds):
    quarantines = 0
    for seed in seeds:
        program = Program(seed)
        program.body(0, None)
        with program.pool.scope(program.tensors):
            pass
        assert program.pool.counts()["leased"] == 0
        quarantines += len(program.quarantined)
    assert quarantines > 0


@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_make_the_same_calls_get_the_same_windows(seed):
    first, second = Program(seed), Program(seed)
    choices = first.choices()
    assert choices == second.choices() and len(set(choices)) < len(choices)


def test_a_chain_of_layers_needs_the_same_few_buffers_at_any_depth():
    pool, hidden = WindowPool(), torch.zeros(4, 8)
    with pool.scope():
        for _ in range(100):
            with pool.scope(hidden) as scope:
                inner = torch.add(hidden, 1, out=pool.lease((4, 8), F32))
                hidden = scope.escape(torch.add(inner, 1, out=pool.lease((4, 8), F32))[:, :])
        assert (hidden == 200).all() and pool.holds(hidden) and not pool.holds(inner)
    assert pool.counts() == counts(free=3) and not pool.registered


def test_an_exception_quarantines_what_was_adopted_or_about_to_escape():
    pool = WindowPool()
    given, kept = pool.lease((2,), F32), pool.lease((2,), F32)
    with pytest.raises(KeyboardInterrupt), pool.scope(given) as scope:
        scope.escape(pool.lease((2,), F32))
        raise KeyboardInterrupt
    with pool.scope((given, kept)):
        pass
    assert pool.counts() == counts(free=1, quarantined=2)


def test_an_empty_view_escapes_and_is_adopted_like_any_other():
    pool = WindowPool()
    with pool.scope() as scope:
        view = scope.escape(pool.lease((2, 8), F32)[2:])
    empty = pool.lease((0, 8), F32)
    assert pool.counts() == counts(leased=2) and not pool.holds(torch.empty(0))
    with pool.scope((view, empty, torch.empty(2, device="meta"))):
        pass
    assert pool.counts() == counts(free=2)


def test_a_lease_is_contiguous_and_usable_in_either_mode():
    pool = WindowPool()
    for inference in (True, False):
        with torch.inference_mode(inference), pool.scope([torch.eye(2).to_sparse()]):
            for shape in ((), (0, 3), (2, 3, 5)):
                tensor = pool.lease(shape, torch.bfloat16).zero_()
                assert tensor.shape == shape and tensor.is_contiguous()


def test_misuse_is_refused():
    pool = WindowPool()
    reserved = pool.reserve(1, 100)
    with reserved:
        with pytest.raises(RuntimeError, match="no free window of 8,192 bytes"):
            pool.lease((2048,), F32)
        with pytest.raises(RuntimeError, match="in use already"), reserved:
            pass
    with pool.scope() as outer, pool.scope(), pytest.raises(RuntimeError, match="innermost"):
        outer.escape(None)
    with pytest.raises(RuntimeError, match="innermost"):
        outer.__exit__(None, None, None)
    with pytest.raises(ValueError, match="shape"):
        pool.lease((-1, -1), F32)
    with pytest.raises(ValueError, match="positive"):
        pool.grow(0, 16)
    assert pool.counts() == counts(free=1)
    pool.close()
    with pytest.raises(RuntimeError, match="closed"):
        pool.lease((1,), F32)
