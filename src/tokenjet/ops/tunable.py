"""An operation with several implementations, and the choice among them for each call."""

import bisect
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenjet.ops import keys
from tokenjet.ops.cache import current_cache
from tokenjet.ops.contest import Agree, Contest, Rules, TuningResult
from tokenjet.ops.invariance import is_invariant
from tokenjet.ops.tactic import Tactic
from tokenjet.ops.tensors import is_capturing
from tokenjet.ops.timing import Timers

Args = tuple[Any, ...]

_MEMO_ENTRIES = 1 << 15
_INVARIANT = " invariant"  # ends the cache keys of that mode, in which fewer tactics take a call
_TUNABLES: "weakref.WeakSet[Tunable]" = weakref.WeakSet()
# Per thread, so that one thread's tuning never stalls another that is serving.
_OBSERVERS: ContextVar[tuple[Callable[["Tunable", Args], None], ...]] = ContextVar(
    "observers", default=()
)
_SESSION: ContextVar["TuningSession | None"] = ContextVar("session", default=None)


class Tunable:
    """Runs the fastest known tactic for its arguments. It tunes only when asked to.

    Args:
        name: The op's name in the cache.
        reference: Gives the result that every tactic must match.
        tactics: The implementations. The first handles every shape.
        dynamic: The dynamic dimension of each argument that has one, by position. The first
            entry gives the call's size.
        buckets: The sizes to tune. A call rounds up to one, or takes the last.
        default: Names the tactic for a call that the cache cannot answer.
        weights: The positions of the arguments that a real call finds outside the L2 cache.
        mutates: The positions of the arguments that are written.
        version: Raise it when a kernel changes, to retire the cached results.
        tolerance: The largest error allowed, relative to the reference's norm, in the whole and
            in each row.
        key: Replaces the description of dtypes, layouts, static shapes and scalars.
    """

    def __init__(
        self,
        name: str,
        *,
        reference: Callable[..., Any],
        tactics: Sequence[Tactic],
        dynamic: Mapping[int, int],
        buckets: Sequence[int],
        default: Callable[..., str] | None = None,
        weights: Sequence[int] = (),
        mutates: Sequence[int] = (),
        version: int = 1,
        tolerance: float = 1e-2,
        key: Callable[..., str] | None = None,
    ) -> None:
        self._by_name = {tactic.name: tactic for tactic in tactics}
        if not tactics or len(self._by_name) != len(tactics):
            names = [tactic.name for tactic in tactics]
            raise ValueError(f"{name} needs tactics with distinct names, but got {names}.")
        if not dynamic:
            raise ValueError(f"{name} needs a dynamic dimension, such as dynamic={{0: 0}}.")
        if not buckets or min(buckets) < 1:
            raise ValueError(f"{name} needs positive buckets, but got {list(buckets)}.")
        if not tolerance >= 0:
            raise ValueError(f"{name} needs a tolerance of 0 or more, but got {tolerance}.")
        self.name = name
        self.reference = reference
        self.tactics = tuple(tactics)
        self.dynamic = dict(dynamic)
        self.buckets = tuple(sorted(set(buckets)))
        self.weights = tuple(weights)
        self.mutates = tuple(mutates)
        self.version = version
        self.tolerance = tolerance
        self._default = default
        self._key = key
        self._lead, self._lead_dim = next(iter(dynamic.items()))
        self._forced: Tactic | None = None
        self._memo: dict[Hashable, Tactic] = {}
        _TUNABLES.add(self)

    def __call__(self, *args: Any) -> Any:
        for observe in _OBSERVERS.get():
            observe(self, args)
        session = _SESSION.get()
        if session is not None and self._forced is None:
            session.visit(self, args)
        return self.choose(*args).run(*args)

    def choose(self, *args: Any) -> Tactic:
        """Returns the tactic that a call with these arguments runs."""
        if self._forced is not None:
            if not self._forced.supports(*args):
                raise ValueError(
                    f"The forced tactic {self._forced.name!r} does not support "
                    f"{self.cache_key(*args)} in bucket {self.bucket(*args)}. "
                    "Force one of `candidates(*args)`."
                )
            return self._forced
        memo_key: Hashable
        where = args[self._lead].device, is_invariant()
        if self._key is None:
            memo_key = (*where, keys.fingerprint(args))
        else:
            memo_key = (*where, self._key(*args), self.bucket(*args))
        tactic = self._memo.get(memo_key)
        if tactic is None:
            if len(self._memo) >= _MEMO_ENTRIES:
                self._memo.clear()
            tactic = self._memo[memo_key] = self._resolve(args)
        return tactic

    def candidates(self, *args: Any) -> list[Tactic]:
        """Lists the tactics that support these arguments."""
        return [tactic for tactic in self.tactics if tactic.supports(*args)]

    def bucket(self, *args: Any) -> int:
        """Returns the bucket of the call's size."""
        index = bisect.bisect_left(self.buckets, args[self._lead].shape[self._lead_dim])
        return self.buckets[min(index, len(self.buckets) - 1)]

    def cache_key(self, *args: Any) -> str:
        """Returns the line of the cache that holds the winners for calls like this one."""
        call = keys.describe(args, self.dynamic) if self._key is None else self._key(*args)
        device = keys.describe_device(args[self._lead].device)
        return f"{self.name}|v{self.version}|{device}|{call}" + _INVARIANT * is_invariant()

    @contextmanager
    def force(self, name: str) -> Iterator[None]:
        """Makes every call in the process run the tactic `name`."""
        previous, self._forced = self._forced, self._named(name)
        try:
            yield
        finally:
            self._forced = previous

    def tune(self, *args: Any, buckets: Sequence[int] | None = None) -> list[TuningResult]:
        """Tunes these buckets, or all, by repeating or cutting the dynamic arguments.

        Inside `tuning()` it follows that session. Otherwise it replaces any cached results.
        """
        sizes = self.buckets if buckets is None else buckets
        if any(size < 1 for size in sizes):
            raise ValueError(f"{self.name} needs positive buckets, but got {list(sizes)}.")
        session = _SESSION.get()
        if session is None:
            with tuning(retune=True):
                return self.tune(*args, buckets=sizes)
        first = len(session.results)
        for size in sizes:
            resized = list(args)
            for position, dim in self.dynamic.items():
                if position < len(args) and args[position] is not None:
                    resized[position] = _resize(args[position], dim, size)
            session.visit(self, tuple(resized))
        return session.results[first:]

    def _rules(self) -> Rules:
        arguments = tuple(self.dynamic), self.weights, self.mutates
        return Rules(self.name, self.reference, self.tactics, *arguments, self.tolerance)

    def _named(self, name: str) -> Tactic:
        if name not in self._by_name:
            raise ValueError(f"{self.name} has no tactic {name!r}. Use {list(self._by_name)}.")
        return self._by_name[name]

    def _resolve(self, args: Args) -> Tactic:
        cache, key = current_cache(), self.cache_key(*args)
        winners = cache.winners(key) or cache.winners(key.removesuffix(_INVARIANT))
        if winners:
            bucket = self.bucket(*args)
            nearest = min(winners, key=lambda tuned: (abs(math.log2(tuned / bucket)), -tuned))
            tactic = self._by_name.get(winners[nearest])
            if tactic is not None and tactic.supports(*args):
                return tactic
        if self._default is not None:
            tactic = self._named(self._default(*args))
            if tactic.supports(*args):
                return tactic
        return self.tactics[0]


def _resize(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Repeats the caller's values, because random ones could be out of range as indices."""
    if tensor.size(dim) == 0:
        raise ValueError(f"Cannot tune on an empty example {list(tensor.shape)}. Give it a row.")
    shape = list(tensor.shape)
    shape[dim] = size
    order = sorted(range(tensor.dim()), key=lambda d: -tensor.stride()[d])
    resized = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)
    rows = torch.arange(size, device=tensor.device) % tensor.size(dim)
    return resized.copy_(tensor.detach().index_select(dim, rows))


@dataclass(frozen=True, slots=True)
class _Options:
    progress: Callable[[TuningResult], None] | None
    agree: Agree
    retune: bool


class TuningSession:
    """One `tuning()` block. `results` has a record for each key and bucket that it timed."""

    def __init__(self, options: _Options) -> None:
        self.results: list[TuningResult] = []
        self._options = options
        self._visited: set[tuple[str, int]] = set()
        self._timers = Timers()

    def visit(self, tunable: Tunable, args: Args) -> None:
        """Tunes the call's key and bucket, unless that is done already."""
        key, bucket = tunable.cache_key(*args), tunable.bucket(*args)
        lead = args[tunable._lead]
        if (key, bucket) in self._visited or lead.numel() == 0 or is_capturing():
            return
        self._visited.add((key, bucket))
        cache, agree = current_cache(), self._options.agree
        names = list(tunable._by_name)
        cached = None if self._options.retune else cache.winners(key).get(bucket)
        index = float(names.index(cached)) if cached in names else math.inf
        # Ranks may have different caches. Unless all hold one winner, all of them tune.
        if agree(index) == -agree(-index) != math.inf:
            return
        with torch.no_grad():
            contest = Contest(tunable._rules(), args, self._timers.on(lead.device), agree)
            result = contest.run(key, bucket)
        self.results.append(result)
        cache.put(key, bucket, result.winner)
        for each in list(_TUNABLES):
            if each.name == tunable.name:
                each._memo.clear()
        if self._options.progress is not None:
            self._options.progress(result)


@contextmanager
def tuning(
    progress: Callable[[TuningResult], None] | None = None,
    agree: Agree | None = None,
    retune: bool = False,
) -> Iterator[TuningSession]:
    """Makes each untuned call of this thread tune on its arguments first, and saves on exit.

    Args:
        progress: Is called with each result.
        agree: For several ranks that make the same calls: takes a float, which may be infinite,
            and returns its maximum over the ranks.
        retune: Also tune what the cache holds already.
    """
    session = TuningSession(_Options(progress, agree or float, retune))
    token = _SESSION.set(session)
    try:
        yield session
    finally:
        _SESSION.reset(token)
        current_cache().save()
        session._timers.close()


@contextmanager
def recording() -> Iterator[list[tuple[Tunable, Args]]]:
    """Collects one `(tunable, args)` for each key and bucket that this thread calls."""
    calls: list[tuple[Tunable, Args]] = []
    seen: set[tuple[str, int]] = set()

    def record(tunable: Tunable, args: Args) -> None:
        place = (tunable.cache_key(*args), tunable.bucket(*args))
        if place not in seen:
            seen.add(place)
            calls.append((tunable, args))

    token = _OBSERVERS.set((*_OBSERVERS.get(), record))
    try:
        yield calls
    finally:
        _OBSERVERS.reset(token)
