"""Compiles chat templates: sandboxed Jinja, with the extensions and helpers that transformers gives them."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from engine.chat.sandbox import BoundedEnvironment
from engine.types.errors import InvalidConfig


class GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks text for training, and renders only its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def compile_template(source: str) -> Template:
    """Returns the compiled template. Raises `InvalidConfig` for a syntax error."""
    environment = BoundedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        raise InvalidConfig(f"chat_template is broken on line {error.lineno}: {error}", "chat_template") from error


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys: no model was trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
