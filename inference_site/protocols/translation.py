"""Parses another protocol's body as the chat that it stands for, so that one conversation is one prompt by any route.

A translation remembers where each part of the chat came from, so that errors name the fields that the client sent.
"""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from engine.types import InvalidRequest
from inference_site.jobs.spec import as_sent, sent_name
from inference_site.protocols.base import Json, ParsedRequest
from inference_site.protocols.openai import chat


class Translation:
    """A chat's body, as it is being built from another."""

    def __init__(self, messages_field: str) -> None:
        self.messages: list[Json] = []
        self.names: dict[str, str] = {"messages": messages_field}  # the client's name for a field, by the chat's
        self._fields: Json = {}

    def set(self, name: str, value: Any, field: str = "") -> None:
        """Sets one of the chat's fields. `field` is the client's name for it, if that differs."""
        if value is not None:
            self._fields[name] = value
        if field:
            self.names[name] = field

    def add_message(self, message: Json, field: str, part_fields: Iterable[str] = ()) -> None:
        """Appends a message that came from `field`, and whose content's parts came from `part_fields`."""
        name = f"messages[{len(self.messages)}]"
        self.messages.append(message)
        self.names[name] = field
        self.names |= {f"{name}.content[{index}]": one for index, one in enumerate(part_fields)}

    def parse(self, values: Json, ignored: list[str], **spec_fields: Any) -> ParsedRequest:
        """Parses the chat, and returns it as a request whose body is `values`. Raises `InvalidRequest`."""
        try:
            parsed = chat.parse({**self._fields, "messages": self.messages})
        except InvalidRequest as error:
            raise as_sent(error, self.names) from error
        names = self.names | {own: sent_name(name, self.names) for own, name in parsed.spec.field_names.items()}
        return replace(
            parsed,
            body=values,
            spec=replace(parsed.spec, field_names=names, **spec_fields),
            ignored_fields=[*ignored, *(sent_name(name, names) for name in parsed.ignored_fields)],
        )
