"""Reads a JSON object into the struct that describes it. The OpenAPI schema is generated from the same structs.

Each field is honoured, refused by name, or listed as ignored. A null means "not set", and a number or a boolean may
be sent as text.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Meta, inspect

from engine.types import InvalidRequest, Validator
from inference_site.protocols.lax import coerce

_check = Validator(InvalidRequest)


class Body(msgspec.Struct):
    """The base of the objects that clients send."""


B = TypeVar("B", bound=Body)


class _Field(NamedTuple):
    annotation: Any
    info: inspect.Type
    required: bool
    nested: type[Body] | None  # what an object in this field is read into


def about(description: str, **bounds: Any) -> Meta:
    """Returns a field's description for the schema, with any bounds that `msgspec.Meta` takes."""
    return Meta(description=description, **bounds)


def only(*neutral: Any, instead: str = "") -> Meta:
    """Marks a field that would change the answer and that we can't honour. `neutral` values ask for nothing."""
    advice = "Leave it out" + (f", or send {json.dumps(neutral[0])}. " if neutral else ". ") + instead
    extra = {"neutral": neutral, "advice": advice.strip()}
    return about(f"Not supported. {extra['advice']}", extra=extra, extra_json_schema={"enum": [*neutral, None]})


# The usual kinds of such a field. All but the first also take their empty value.
Unsupported = Annotated[Any, only()]
UnsupportedFlag = Annotated[Any, only(False)]
UnsupportedList = Annotated[Any, only([])]
UnsupportedObject = Annotated[Any, only({})]


def unsupported(name: str, advice: str) -> InvalidRequest:
    return InvalidRequest(f"This {name} is not supported. {advice}", name, "unsupported_parameter")


def read_fields(kind: type[B], values: Mapping[str, Any], prefix: str = "") -> B:
    """Returns `values` as a `kind`, or raises `InvalidRequest` with the name of the first field that doesn't fit."""
    given = {}
    for name, field in _fields(kind).items():
        if (value := values.get(name)) is not None or field.required:
            given[name] = _read(prefix + name, value, field)
    return kind(**given)


def coerced(kind: type[Body], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns unchecked `values` with their numbers and booleans as `read_fields` would read them."""
    fields = _fields(kind)
    return {name: coerce(value, fields[name].info) if name in fields else value for name, value in values.items()}


def ignored_fields(body: Body, values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Returns the names in `values` that `body`, which was read from them, has no field for."""
    fields = _fields(type(body))
    names = [prefix + name for name, value in values.items() if value is not None and name not in fields]
    for name in values:
        if name in fields and isinstance(nested := getattr(body, name), Body):
            names += ignored_fields(nested, values[name], f"{prefix}{name}.")
    return names


def _read(name: str, value: Any, field: _Field) -> Any:
    """Checks and converts one field's value. An empty object and a neutral value mean "not set"."""
    if field.nested and isinstance(value, dict):
        return read_fields(field.nested, value, f"{name}.") if value else None
    if isinstance(field.info, inspect.Metadata) and (rule := field.info.extra):
        value = coerce(value, field.info)
        if not any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in rule["neutral"]):
            raise unsupported(name, rule["advice"])
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)  # a table with gaps in a column is exported with 4.0 for 4
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, field.annotation)
    try:
        return msgspec.convert(coerce(value, field.info), field.annotation)
    except msgspec.ValidationError:
        _check.refuse(name, value, _expected(field.info))


@cache
def _fields(kind: type[Body]) -> dict[str, _Field]:
    fields = {}
    for field in msgspec.structs.fields(kind):
        nested = next((one for one in get_args(field.type) if isinstance(one, type) and issubclass(one, Body)), None)
        fields[field.name] = _Field(field.type, inspect.type_info(field.type), field.required, nested)
    return fields


def _expected(info: inspect.Type) -> str:
    """Describes a type in words that complete "… must be"."""
    match info:
        case inspect.Metadata():
            return _expected(info.type)
        case inspect.UnionType():
            return " or ".join(_expected(one) for one in info.types if not isinstance(one, inspect.NoneType))
        case inspect.LiteralType():
            return " or ".join(map(json.dumps, info.values))
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            return ("an integer" if isinstance(info, inspect.IntType) else "a number") + _range(info.ge, info.le)
        case inspect.StrType():
            return f"text that matches {info.pattern}" if info.pattern else "text" + _length(info, "characters")
        case inspect.ListType():
            return f"a list{_length(info, 'items')} (each {_expected(info.item_type)})"
        case inspect.DictType() if not isinstance(info.value_type, inspect.AnyType):
            return f"an object{_length(info, 'pairs')} (each {_expected(info.key_type)}: {_expected(info.value_type)})"
    return "an object"


def _range(low: float | None, high: float | None) -> str:
    return ("" if low is None else f" from {low}") + ("" if high is None else f" to {high}")


def _length(info: inspect.StrType | inspect.ListType | inspect.DictType, unit: str) -> str:
    if info.max_length is None:
        return " that isn't empty" if info.min_length else ""
    return f" of {info.min_length or 0} to {info.max_length} {unit}"
