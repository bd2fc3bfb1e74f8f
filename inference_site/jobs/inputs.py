"""The column that holds a request's prompts, with the settings in force.

The settings are stored once, since they may hold a large schema. The whole is compressed JSON, since a prompt's text
and its token ids each repeat the body.
"""

import zlib
from typing import Any

import msgspec
from django.db import models

from engine.types import Prompt, SamplingParams
from inference_site.jobs.values import Input

COMPRESSION = 3  # higher levels are several times slower on token ids


class _Stored(msgspec.Struct):
    params: SamplingParams  # of the first prompt
    prompts: list[tuple[Prompt, int | None, int | None]]  # each with its seed and its max_tokens


class InputsField(models.Field):
    """A `list[Input]` whose settings differ only as those of one request's prompts do."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "null": True, "editable": False})

    def get_internal_type(self) -> str:
        return "BinaryField"

    def from_db_value(self, value: bytes | None, *_: Any) -> list[Input] | None:
        if value is None:
            return None
        stored = msgspec.json.decode(zlib.decompress(value), type=_Stored)
        return [Input(prompt, stored.params.for_prompt(seed, most)) for prompt, seed, most in stored.prompts]

    def get_prep_value(self, value: Any) -> bytes | None:
        if not value:
            return None
        stored = _Stored(value[0].params, [(item.prompt, item.params.seed, item.params.max_tokens) for item in value])
        return zlib.compress(msgspec.json.encode(stored), COMPRESSION)
