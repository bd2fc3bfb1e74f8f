"""Keeps a control token that was typed inside a message as text.

Typed tokens are hidden behind unguessable stand-ins while the template renders, so every control token in its output
is the template's own. Those are then renamed, the typed ones put back, and the whole string is tokenized once by a
tokenizer that knows control tokens only under the new names.
"""

import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer


class Literals:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._control = {i: token for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._ids = {token.content: i for i, token in self._control.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._any_control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._secret = secrets.token_hex(12)
        self._any_stand_in = re.compile(rf"{self._secret}(\d+)z")

    def hide(self, value: Any) -> Any:
        """A copy of JSON-like data with a stand-in for each control token in its strings."""
        if isinstance(value, str):
            return self._any_control.sub(lambda match: f"{self._secret}{self._ids[match[0]]}z", value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def reveal(self, rendered: str) -> str:
        return self._any_stand_in.sub(lambda match: self._control[int(match[1])].content, rendered)

    def encode(self, rendered: str) -> list[int]:
        """The ids of a template's output, in which hidden tokens are spelled out as ordinary text."""
        if self._secret not in rendered:
            return encode(self._tokenizer, rendered)
        tokenizer, true_ids = self._renaming_tokenizer
        renamed = self._any_control.sub(lambda match: self._new_name(self._ids[match[0]]), rendered)
        return [true_ids.get(i, i) for i in encode(tokenizer, self.reveal(renamed))]

    def _new_name(self, token_id: int) -> str:
        return f"<{token_id}:{self._secret}>"

    @cached_property
    def _renaming_tokenizer(self) -> tuple[Tokenizer, dict[int | None, int]]:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                AddedToken(self._new_name(i), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for i, token in self._control.items()
            ]
        )
        return tokenizer, {tokenizer.token_to_id(self._new_name(i)): i for i in self._control}


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    # The batch call is the one that releases the GIL and skips character offsets.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
