"""The three ways to ask for a structured answer, as the engine's one. An error names the field that was sent."""

from collections.abc import Mapping
from typing import Any

from engine.types import FIELD, KINDS, InvalidRequest, StructuredOutputsParams, Validator
from inference_site.protocols.fields import Fields
from inference_site.protocols.unsupported import refuse_unless

GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")  # each has an older spelling, as guided_json
SETTINGS = (*KINDS, "whitespace_pattern", "disable_any_whitespace")
REFUSED: dict[str, tuple[Any, ...]] = {"structural_tag": (), "disable_additional_properties": (False,)}

Given = dict[str, tuple[str, Any]]  # by the engine's name for a setting: the field that it came in, and its value

_check = Validator(InvalidRequest)


def read_structure(fields: Fields) -> StructuredOutputsParams | None:
    given = _gather(fields)
    if not given.keys() & set(KINDS):  # the other settings only say how to space JSON
        return None
    try:
        return StructuredOutputsParams(**{name: value for name, (_, value) in given.items()})
    except InvalidRequest as error:
        raise _renamed(error, given) from error


def as_sent(error: InvalidRequest, body: Mapping[str, Any]) -> InvalidRequest:
    """An error of the engine's, about a body that has been read."""
    return _renamed(error, _gather(Fields(body))) if error.param.startswith(FIELD) else error


def _renamed(error: InvalidRequest, given: Given) -> InvalidRequest:
    setting = error.param.partition(".")[2] or next((kind for kind in KINDS if kind in given), "")
    if setting not in given:
        return error
    field = given[setting][0]
    param = field if error.param != FIELD else field.partition(".")[0]
    return InvalidRequest(error.message.replace(error.param, param, 1), param, error.code)


def _gather(fields: Fields) -> Given:
    own = fields.inner(FIELD)
    for name, neutral in REFUSED.items():
        refuse_unless(f"{FIELD}.{name}", own.take(name), neutral)
    found = [
        *_response_format(fields),
        *((name, f"{FIELD}.{name}", own.take(name)) for name in SETTINGS),
        *((name, f"guided_{name}", fields.take(f"guided_{name}")) for name in GUIDED),
    ]
    given: Given = {}
    for name, field, value in found:
        if value is None or (name == "json_object" and value is False) or (field == "guided_choice" and value == []):
            continue
        if rival := next((other for other in (KINDS if name in KINDS else [name]) if other in given), None):
            raise InvalidRequest(f"{field} can't be used together with {given[rival][0]}. Send one of them.", field)
        given[name] = field, value
    if (unknown := own.left_over()) and not given.keys() & set(KINDS):  # a slip would otherwise get a free answer
        raise InvalidRequest(f"{FIELD} must have one of {', '.join(KINDS)}, not {unknown[0][:100]}.", FIELD)
    return given


def _response_format(fields: Fields) -> list[tuple[str, str, Any]]:
    if not (form := fields.mapping("response_format")):
        return []
    _check.choice("response_format.type", kind := form.get("type"), ("text", "json_object", "json_schema"))
    if kind != "json_schema":
        if form.get("schema") is not None:
            raise InvalidRequest('A schema goes in "json_schema": {"schema": …}, with that type.', "response_format")
        return [("json_object", "response_format", kind == "json_object")]
    described = form.get("json_schema")
    if not isinstance(described, dict) or ("schema" not in described and described.keys() & {"type", "properties"}):
        _check.refuse("response_format.json_schema", described, 'an object such as {"name": …, "schema": {…}}')
    if described.get("schema") is None:
        return [("json_object", "response_format", True)]
    return [("json", "response_format.json_schema.schema", described["schema"])]
