"""Validates single values at the engine's edge."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

from engine.types.errors import InvalidValue


@dataclass(frozen=True)
class Validator:
    """Checks values, and raises `error` with a message that names the field."""

    error: type[InvalidValue]

    def refuse(self, name: str, value: Any, expected: str) -> NoReturn:
        """Raises the error "`name` must be `expected`, not `value`", with the value shortened."""
        brief = reprlib.Repr()
        brief.maxstring, brief.maxlevel = 80, 2
        raise self.error(f"{name} must be {expected}, not {brief.repr(value)}.", name)

    def integer(self, name: str, value: Any, low: int, high: int) -> None:
        if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
            self.refuse(name, value, f"an integer from {low} to {high}")

    def number(self, name: str, value: Any, low: float, high: float, *, above_low: bool = False) -> None:
        in_range = isinstance(value, Real) and not isinstance(value, bool) and value <= high and not value < low
        if not in_range or (above_low and value == low):
            span = f"above {low} and at most {high}" if above_low else f"from {low} to {high}"
            self.refuse(name, value, f"a number {span}")

    def boolean(self, name: str, value: Any) -> None:
        if not isinstance(value, bool):
            self.refuse(name, value, "true or false")

    def choice(self, name: str, value: Any, choices: Collection[str]) -> None:
        if not isinstance(value, str) or value not in choices:
            self.refuse(name, value, "one of " + ", ".join(choices))
