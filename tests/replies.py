"""Schemas of many kinds, and a chat template for each way of calling tools."""

from tests.checkpoints import CHATML


def record(**fields):
    """Returns the schema of an object that has exactly these fields."""
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


WORD, DIGIT = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": 0, "maximum": 9}
CHAIN = record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]})
SCHEMAS = {
    "flat": record(name=WORD, age=DIGIT),
    "nested": record(owner=record(name=WORD, home=record(city=WORD, floor=DIGIT))),
    "enum": record(colour={"enum": ["red", "green", "", 'a "b"', 7, None]}),
    "string enum": record(unit={"type": "string", "enum": ["C", "Celsius", "7"]}),
    "const": record(kind={"const": {"a": [1, True]}}),
    "union": record(value={"anyOf": [DIGIT, WORD, {"type": "null"}]}),
    "type list": record(value={"type": ["boolean", "null"]}),
    "one of": record(pet={"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"})]}),
    "all of": record(value={"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]}),
    "ref": {**record(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"}), "$defs": {"point": record(x=DIGIT)}},
    "older ref": {**record(a={"$ref": "#/definitions/word"}), "definitions": {"word": WORD}},
    "recursive": CHAIN,
    "pattern": record(code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}),
    "digits as text": record(pin={"type": "string", "pattern": r"^\d{4}$"}),
    "lengths": record(word={"type": "string", "minLength": 3, "maxLength": 5}),
    "bounds": record(low={"type": "integer", "exclusiveMinimum": -20, "maximum": -11}),
    "multiples": record(even={"type": "integer", "multipleOf": 2, "minimum": 10, "maximum": 99}),
    "fractions": record(share={"type": "number", "minimum": 0.25, "maximum": 0.75}),
    "formats": record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    "array": record(items={"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4}),
    "tuple": record(pair={"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2}),
    "optional": {**record(a=DIGIT, b=WORD, c={"type": "boolean"}), "required": ["b"]},
    "non-ASCII keys": record(**{"名前": WORD, "größe": DIGIT, "🙂": {"type": "boolean"}}),
    "free text": record(text={"type": "string"}),
    "empty": record(),
}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def _template(call, *, before="", between="", after=""):
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "{% if message.tool_calls %}" + before + "{% for call in message.tool_calls %}{% set f = call.function %}"
        "{% if not loop.first %}" + between + "{% endif %}" + call + "{% endfor %}" + after + "{% endif %}"
        "{{ message.tool_call_id }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


_PAIRS = "{% for key, value in f.arguments.items() %}{{ '\n' }}PAIR{% endfor %}{{ '\n' }}"
_VALUE = "{{ value if value is string else value | tojson }}"
TEMPLATES = {
    "generic": CHATML,
    "hermes": _template("<tool_call>\n{{ f | tojson }}\n</tool_call>", between="{{ '\n' }}"),
    "llama": _template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "mistral": _template(
        '{{ (f | tojson)[:-1] }}, "id": "{{ call.id }}"}', before="[TOOL_CALLS][", between=", ", after="]"
    ),
    "mistral-args": _template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"),
    "glm": _template(
        "<tool_call>{{ f.name }}"
        + _PAIRS.replace("PAIR", "<arg_key>{{ key }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>")
        + "</tool_call>",
        between="{{ '\n' }}",
    ),
    "qwen-xml": _template(
        "<tool_call>\n<function={{ f.name }}>"
        + _PAIRS.replace("PAIR", "<parameter={{ key }}>\n" + _VALUE + "\n</parameter>")
        + "</function>\n</tool_call>",
        between="{{ '\n' }}",
    ),
}


def thinking(template, opening=""):
    """Returns the same template for a model that thinks, with `opening` at the start of its turn."""
    return template + "{# </think> #}{% if add_generation_prompt %}{{ " + repr(opening) + " }}{% endif %}"
