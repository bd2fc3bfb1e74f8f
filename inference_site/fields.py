"""A model field for typed JSON. Migrations import it by this path."""

from typing import Any

import msgspec
from django.db import connection, models

SQLITE_PAGE = b" " * 4096


class JSONText(models.Field):
    """Stores a value as JSON, and reads it back as the msgspec type `schema`.

    The column is text, because PostgreSQL's own JSON refuses NUL and reorders keys. `erased_unless` names a flag of the
    model. In a row where it is false, the text of this column and of the later ones is going to be erased.
    """

    def __init__(self, schema: Any = Any, *, erased_unless: str = "", **options: Any) -> None:
        self._decoder, self._erased_unless = msgspec.json.Decoder(schema), erased_unless
        super().__init__(**{**options, "null": True, "editable": False})

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        return None if value is None else self._decoder.decode(value)

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        """Puts a page of spaces before text that will be erased, so that SQLite keeps it in overflow pages.

        Those are overwritten when they are freed. The page that holds the start of a row can keep an old copy of it,
        when SQLite moves rows to another page.
        """
        value, flag = super().pre_save(model_instance, add), self._erased_unless
        if value is not None and flag and not getattr(model_instance, flag) and connection.vendor == "sqlite":
            return msgspec.Raw(SQLITE_PAGE + msgspec.json.encode(value))
        return value

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()
