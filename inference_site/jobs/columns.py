"""The binary columns of a request. Its spec and prompts are compressed, since each repeats the text of the body."""

import zlib
from typing import Any

import msgspec

from inference_site.fields import JSONText

COMPRESSION = 3  # higher levels are several times slower on token ids


def compress(value: Any) -> bytes:
    return zlib.compress(msgspec.json.encode(value), COMPRESSION)


class CompressedJSON(JSONText):
    """Stores a value of the type `schema` as compressed JSON. A migration sees a plain `BinaryField`."""

    def deconstruct(self) -> Any:
        return self.name, "django.db.models.BinaryField", [], {"null": True}

    def get_internal_type(self) -> str:
        return "BinaryField"

    def from_db_value(self, value: Any, *_: Any) -> Any:
        return None if value is None else self._decoder.decode(zlib.decompress(value))

    def get_prep_value(self, value: Any) -> Any:
        return value if isinstance(value, bytes | None) else compress(value)


class Packed(CompressedJSON):
    """Stores a value of the type `schema` as MessagePack, in which bytes stay as they are."""

    def __init__(self, schema: Any = Any, **options: Any) -> None:
        super().__init__(**options)
        self._unpack = msgspec.msgpack.Decoder(schema).decode

    def from_db_value(self, value: Any, *_: Any) -> Any:
        return None if value is None else self._unpack(value)

    def get_prep_value(self, value: Any) -> Any:
        return None if value is None else msgspec.msgpack.encode(value)
