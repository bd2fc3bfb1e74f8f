"""The column type of a request's spec and prompts. They are compressed, since each repeats the text of the body."""

import zlib
from typing import Any

import msgspec
from django.db import models

COMPRESSION = 3  # higher levels are several times slower on token ids


class CompressedJSON(models.Field):
    """Stores a value of the type `schema` as compressed JSON. A migration sees a plain `BinaryField`."""

    def __init__(self, schema: Any = Any, **options: Any) -> None:
        self._decoder = msgspec.json.Decoder(schema)
        super().__init__(**{**options, "null": True, "editable": False})

    def deconstruct(self) -> Any:
        return self.name, "django.db.models.BinaryField", [], {"null": True}

    def get_internal_type(self) -> str:
        return "BinaryField"

    def from_db_value(self, value: bytes | None, *_: Any) -> Any:
        return None if value is None else self._decoder.decode(zlib.decompress(value))

    def get_prep_value(self, value: Any) -> bytes | None:
        return None if value is None else zlib.compress(msgspec.json.encode(value), COMPRESSION)
