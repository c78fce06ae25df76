"""The mode in which ops give a token the same bits, whatever else is in its batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_INVARIANT = ContextVar("invariant", default=False)


def is_invariant() -> bool:
    return _INVARIANT.get()


@contextmanager
def invariance(on: bool = True) -> Iterator[None]:
    """Makes this thread's ops sum in an order that only the weights and the positions decide."""
    token = _INVARIANT.set(on)
    try:
        yield
    finally:
        _INVARIANT.reset(token)
