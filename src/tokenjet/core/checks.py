"""Checks and normalises the fields of a frozen dataclass that users fill in."""

import math
import reprlib
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn


def is_integer(value: object) -> bool:
    """True for Python's and numpy's integers, but not for a bool."""
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def is_number(value: Any) -> bool:
    """True for a real number that a float can hold, infinities included and NaN not."""
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        return False
    try:
        return not math.isnan(value)
    except OverflowError:
        return False


class FieldChecks:
    """Each method checks one field of `owner`, and stores it back as a plain Python value."""

    def __init__(self, owner: object, error: Callable[[str, str], Exception]) -> None:
        self._owner = owner
        self._error = error  # takes the message and the field's name

    def store(self, name: str, value: object) -> None:
        object.__setattr__(self._owner, name, value)

    def refuse(self, name: str, expected: str) -> NoReturn:
        value = reprlib.repr(getattr(self._owner, name))
        raise self._error(f"{name} must be {expected}, not {value}.", name)

    def integer(self, name: str, low: int, high: int = 2**31 - 1, optional: bool = False) -> None:
        value = getattr(self._owner, name)
        if value is None and optional:
            return
        if not is_integer(value) or not low <= value <= high:
            self.refuse(name, f"an integer from {low:,} to {high:,}")
        self.store(name, int(value))

    def number(self, name: str, low: float, high: float, above: bool = False) -> None:
        """With `above`, `low` itself is refused."""
        value = getattr(self._owner, name)
        if not is_number(value) or not low <= value <= high or (above and value == low):
            span = f"above {low:g} and at most" if above else f"from {low:g} to"
            self.refuse(name, f"a number {span} {high:g}")
        self.store(name, float(value))

    def flag(self, name: str) -> None:
        if not isinstance(getattr(self._owner, name), bool):
            self.refuse(name, "True or False")

    def text(self, name: str, optional: bool = False) -> None:
        value = getattr(self._owner, name)
        if not (value is None and optional) and not (isinstance(value, str) and value):
            self.refuse(name, "a non-empty string")

    def choice(self, name: str, spellings: Mapping[str, str | None]) -> None:
        """Stores what `spellings` maps the field's text to. A torch.dtype reads as its name."""
        spelling = str(getattr(self._owner, name)).lower().removeprefix("torch.")
        if spelling not in spellings:
            self.refuse(name, "one of " + ", ".join(spellings))
        self.store(name, spellings[spelling])
