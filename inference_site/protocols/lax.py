"""Reads numbers and booleans that were sent as text, by the rules of Pydantic's lax mode, which vLLM's clients rely on.

A value that can't be read that way is left as it is, for the field's own check to refuse.
"""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import inspect

TRUE, FALSE = ("1", "on", "t", "true", "y", "yes"), ("0", "off", "f", "false", "n", "no")
LONGEST = 100  # characters of a number
DIGITS = r"[0-9]+(?:_[0-9]+)*"
INTEGER = re.compile(rf"([+-]?{DIGITS})(?:\.0+)?")
DECIMAL = re.compile(rf"[+-]?(?:{DIGITS}(?:\.(?:{DIGITS})?)?|\.{DIGITS})(?:[eE][+-]?[0-9]+)?")


def coerce(value: Any, info: inspect.Type) -> Any:
    """Returns a copy of `value` with a number or a boolean wherever the type wants one and the value spells one."""
    options = list(_options(info))
    if isinstance(value, str) and any(isinstance(one, inspect.StrType | inspect.AnyType) for one in options):
        return value
    for option in options:
        match option, value:
            case inspect.IntType(), str() if found := _number(INTEGER, value):
                return int(found[1])
            case inspect.FloatType(), str() if found := _number(DECIMAL, value):
                return float(found[0])
            case inspect.ListType(), list():
                has_text = not {int, float}.issuperset(map(type, value))  # a prompt may have a million ids
                return [coerce(item, option.item_type) for item in value] if has_text else value
            case inspect.DictType(), dict():
                return {key: coerce(item, option.value_type) for key, item in value.items()}
            case inspect.StructType(), dict() if option.tag_field is None or value.get(option.tag_field) == option.tag:
                fields = (field for field in option.fields if field.encode_name in value)
                return value | {field.encode_name: coerce(value[field.encode_name], field.type) for field in fields}
    kinds = set(map(type, options))
    if inspect.BoolType in kinds and (isinstance(value, str) or not kinds & {inspect.IntType, inspect.FloatType}):
        return _boolean(value)
    return value


def _options(info: inspect.Type) -> Iterator[inspect.Type]:
    """Yields the types that a field may have. One that is refused has the types of its neutral values."""
    if isinstance(info, inspect.UnionType):
        for one in info.types:
            yield from _options(one)
    elif not isinstance(info, inspect.Metadata):
        yield info
    elif neutral := (info.extra or {}).get("neutral"):
        yield from (inspect.type_info(float if type(one) is int else type(one)) for one in neutral)
    else:
        yield from _options(info.type)


def _number(form: re.Pattern[str], text: str) -> re.Match[str] | None:
    return form.fullmatch(text.strip()) if len(text) <= LONGEST else None


def _boolean(value: Any) -> Any:
    if isinstance(value, str) and len(value) <= LONGEST and value.lower() in TRUE + FALSE:
        return value.lower() in TRUE
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else value
