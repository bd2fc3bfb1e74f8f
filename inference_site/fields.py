"""A column for typed JSON. It is text, because PostgreSQL's own JSON refuses NUL and reorders keys."""

from typing import Any

import msgspec
from django.db import models


class JSONText(models.Field):
    def __init__(self, schema: Any = Any, **options: Any) -> None:
        self._decoder = msgspec.json.Decoder(schema)
        super().__init__(**{**options, "null": True, "editable": False})

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        return None if value is None else self._decoder.decode(value)

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()
