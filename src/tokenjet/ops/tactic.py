"""One implementation of a tunable operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def _always(*args: Any) -> bool:
    return True


@dataclass(frozen=True, slots=True)
class Tactic:
    """`run` and `supports` both take the op's positional arguments.

    The answer of `supports` is remembered, so it may depend only on the cache key and the bucket.
    """

    name: str
    run: Callable[..., Any]
    supports: Callable[..., bool] = _always
