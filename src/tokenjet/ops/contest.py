"""Checks and times every tactic on one call, and names the winner."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tokenjet.ops.tactic import Tactic
from tokenjet.ops.tensors import copy_with_strides, tensors_in
from tokenjet.ops.timing import MAX_LAUNCHES, Timer

if TYPE_CHECKING:
    from tokenjet.ops.tunable import Tunable

Agree = Callable[[float], float]

_NEAR_TIE = 1.01
_SAMPLE_US = 1500
_COMPARED_AT_ONCE = 1 << 24
# Weights this large flush the cache by themselves, and a copy might not fit.
_LARGEST_COPY_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class TuningResult:
    """Each tactic that supports the call is in `times_us`, or in `failures` with the reason."""

    op: str
    key: str
    bucket: int
    winner: str
    times_us: Mapping[str, float]
    failures: Mapping[str, str]


class _Dropped(Exception):
    """A tactic is out of the contest, on every rank."""


class Contest:
    """Holds what the tactics share: the reference's result and the copies of the weights."""

    def __init__(
        self, tunable: "Tunable", args: tuple[Any, ...], timer: Timer, agree: Agree
    ) -> None:
        self._tunable, self._args, self._timer, self._agree = tunable, args, timer, agree
        self._expected = self._outcome(tunable.reference)
        weights = [arg for position, arg in enumerate(args) if position in tunable.weights]
        weight_bytes = sum(tensor.nbytes for tensor in tensors_in(weights))
        self._rotation = [self._copy(args, (*tunable.mutates, *tunable.dynamic))]
        if 0 < weight_bytes < _LARGEST_COPY_BYTES:
            copies = min(math.ceil(2 * timer.cache_bytes / weight_bytes), MAX_LAUNCHES - 1)
            first = self._rotation[0]
            self._rotation += [self._copy(first, tunable.weights) for _ in range(copies)]

    def run(self, key: str, bucket: int) -> TuningResult:
        times_us, failures = {}, {}
        for tactic in self._tunable.tactics:
            if self._agree(float(not tactic.supports(*self._args))):
                continue
            try:
                times_us[tactic.name] = self._measure(tactic)
            except _Dropped as reason:
                failures[tactic.name] = str(reason)
        if not times_us:
            raise RuntimeError(
                f"No tactic works for {key} in bucket {bucket}: {failures}. "
                "The first tactic must handle every shape and match the reference."
            )
        limit_us = min(times_us.values()) * _NEAR_TIE
        winner = next(name for name, time_us in times_us.items() if time_us <= limit_us)
        return TuningResult(self._tunable.name, key, bucket, winner, times_us, failures)

    def _measure(self, tactic: Tactic) -> float:
        calls = [functools.partial(tactic.run, *args) for args in self._rotation]
        self._on_all_ranks(lambda: self._check(tactic))
        # Ranks share the estimate, so a collective is launched equally often on each.
        estimate_us = self._on_all_ranks(lambda: self._timer.estimate_us(calls[0]))
        count = max(1, min(MAX_LAUNCHES, int(_SAMPLE_US / max(estimate_us, 1.0))))
        launches = [calls[i % len(calls)] for i in range(count)]
        samples = 5 if estimate_us < _SAMPLE_US else 3
        self._on_all_ranks(lambda: self._timer.load(launches))
        return self._on_all_ranks(lambda: self._timer.median_us(samples) / count)

    def _on_all_ranks(self, step: Callable[[], float | None]) -> float:
        reason = "it failed on another rank"
        try:
            value = step() or 0.0
        except Exception as error:
            value, reason = math.inf, f"{type(error).__name__}: {error}"
        value = self._agree(value)
        if value == math.inf:
            raise _Dropped(reason)
        return value

    def _check(self, tactic: Tactic) -> None:
        found = self._outcome(tactic.run)
        if len(found) != len(self._expected):
            raise ValueError(f"it gives {len(found)} tensors, not {len(self._expected)}")
        for index, (got, expected) in enumerate(zip(found, self._expected, strict=True)):
            if (got.dtype, got.shape) != (expected.dtype, expected.shape):
                raise ValueError(
                    f"result {index} is {got.dtype} {list(got.shape)}, "
                    f"not {expected.dtype} {list(expected.shape)}"
                )
            error = relative_error(got, expected)
            if not error <= self._tunable.tolerance:
                raise ValueError(f"result {index} differs from the reference by {error:.3g}")

    def _outcome(self, run: Callable[..., Any]) -> list[Tensor]:
        mutates = self._tunable.mutates
        args = self._copy(self._args, (*mutates, *self._tunable.dynamic))
        result = run(*args)
        return list(tensors_in([result, [arg for i, arg in enumerate(args) if i in mutates]]))

    @staticmethod
    def _copy(args: tuple[Any, ...], positions: tuple[int, ...]) -> tuple[Any, ...]:
        return tuple(copy_with_strides(a) if i in positions else a for i, a in enumerate(args))


def relative_error(got: Tensor, expected: Tensor) -> float:
    """Returns the norm of the difference over the norm of `expected`, or NaN if either has one."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(got, expected) else math.inf
    wide = expected.dtype if expected.element_size() >= 4 else torch.float32
    error = scale = 0.0
    # In parts, so that comparing a KV cache does not take several times its memory.
    parts = (tensor.reshape(-1).split(_COMPARED_AT_ONCE) for tensor in (got, expected))
    for a, b in zip(*parts, strict=True):
        a, b = a.to(wide), b.to(wide)
        # Equal infinities, as in masked logits, are no error and add nothing to the scale.
        error = math.hypot(error, torch.where(a == b, 0, a - b).norm().item())
        scale = math.hypot(scale, torch.where(b.isinf(), 0, b).norm().item())
    if error == 0:
        return 0.0
    return error / scale if scale else math.inf
