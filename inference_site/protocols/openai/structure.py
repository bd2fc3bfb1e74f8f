"""Turns the three ways to ask for structured output into the engine's one, and remembers which the client used."""

from typing import Annotated, Any, Literal

from engine.types import FIELD, KINDS, InvalidRequest, StructuredOutputsParams, Validator
from inference_site.jobs.spec import as_sent
from inference_site.protocols.base import Json
from inference_site.protocols.fields import Body, Unsupported, UnsupportedFlag, about, coerced

GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")  # each has an older spelling, as guided_json

JsonSchema = Annotated[Json | str, about("A JSON schema. One that can't be enforced is a 400 naming the keyword.")]

_check = Validator(InvalidRequest)


class NamedSchema(Body):
    """A schema, which is always enforced. OpenAI's name, description and strict change nothing."""

    name: Any = None
    description: Any = None
    schema: JsonSchema | None = None
    strict: Any = None


class ResponseFormat(Body):
    """OpenAI's way to ask for JSON."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    """vLLM's way to constrain an answer. Give one of json, json_object, regex, choice and grammar."""

    json: JsonSchema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], about("The answer is one of these.", min_length=1)] | None = None
    grammar: Annotated[str, about("GBNF or Lark.")] | None = None
    disable_any_whitespace: Annotated[bool, about("Keep JSON on one line.")] | None = None
    whitespace_pattern: Annotated[str, about("A regex for what may stand between JSON's tokens.")] | None = None
    structural_tag: Unsupported = None
    disable_additional_properties: UnsupportedFlag = None


def read_structure(values: Json) -> tuple[StructuredOutputsParams | None, dict[str, str]]:
    """Returns the constraint in a body whose fields have been checked, and the client's name for each setting."""
    given = coerced(StructuredOutputs, values.get(FIELD) or {})
    own = {name: value for name, value in given.items() if value is not None}
    found = [
        *_response_format(values.get("response_format") or {}),
        *((name, f"{FIELD}.{name}", own.get(name)) for name in StructuredOutputsParams.__dataclass_fields__),
        *((name, f"guided_{name}", values.get(f"guided_{name}")) for name in GUIDED),
    ]
    settings: Json = {}
    names: dict[str, str] = {}
    for name, field, value in found:
        if value in (None, False, []):
            continue
        if rival := next((other for other in (KINDS if name in KINDS else [name]) if other in settings), None):
            message = f"{field} can't be used together with {names[f'{FIELD}.{rival}']}. Send one of them."
            raise InvalidRequest(message, field)
        settings[name], names[f"{FIELD}.{name}"] = value, field
        if name in KINDS:
            names[FIELD] = field.partition(".")[0]
    if FIELD not in names:  # the other settings only say how to space JSON
        if unknown := [name for name in own if name not in StructuredOutputs.__struct_fields__]:
            # A misspelt constraint would otherwise get a free answer.
            raise InvalidRequest(f"{FIELD} must have one of {', '.join(KINDS)}, not {unknown[0][:100]}.", FIELD)
        return None, {}
    try:
        return StructuredOutputsParams(**settings), names
    except InvalidRequest as error:
        raise as_sent(error, names) from error


def _response_format(form: Json) -> list[tuple[str, str, Any]]:
    """Returns the engine's setting, the field that it came in, and its value. A misplaced schema is refused."""
    if form.get("type") != "json_schema":
        if form.get("schema") is not None:
            raise InvalidRequest('A schema goes in "json_schema": {"schema": …}, with that type.', "response_format")
        return [("json_object", "response_format", form.get("type") == "json_object")]
    described = form.get("json_schema")
    if described is None or ("schema" not in described and described.keys() & {"type", "properties"}):
        _check.refuse("response_format.json_schema", described, 'an object such as {"name": …, "schema": {…}}')
    if described.get("schema") is None:
        return [("json_object", "response_format", True)]
    return [("json", "response_format.json_schema.schema", described["schema"])]
