"""The fields of a JSON object, as a client means them: an explicit null is "not set"."""

from collections.abc import Mapping
from typing import Any

from engine.types import InvalidRequest, Validator

LIMITS = ("min_tokens", "max_tokens", "max_completion_tokens")
INTEGERS = ("n", "top_k", "seed", "logprobs", "top_logprobs", "prompt_logprobs", *LIMITS)

_check = Validator(InvalidRequest)


class Fields:
    """Hands out each field once, so that those left over are the ignored ones."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._left = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix
        self._inner: list[Fields] = []

    def take(self, name: str, default: Any = None) -> Any:
        """A table with gaps in a column is exported with 4.0 for 4, which means the same as long as it is exact."""
        value = self._left.pop(name, default)
        whole = name in INTEGERS and isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return int(value) if whole else value

    def flag(self, name: str, default: bool = False) -> bool:
        _check.boolean(self._prefix + name, value := self.take(name, default))
        return value

    def integer(self, name: str, low: int, high: int) -> int | None:
        if (value := self.take(name)) is not None:
            _check.integer(name, value, low, high)
        return value

    def mapping(self, name: str) -> dict[str, Any]:
        if not isinstance(value := self.take(name, {}), dict):
            _check.refuse(name, value, "an object")
        return value

    def inner(self, name: str) -> "Fields":
        """Those of an object, whose left-overs count as this one's."""
        self._inner.append(inner := Fields(self.mapping(name), f"{name}."))
        return inner

    def left_over(self) -> list[str]:
        inside = [name for inner in self._inner for name in inner.left_over()]
        return [self._prefix + name for name in self._left] + inside
