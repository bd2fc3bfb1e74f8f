"""Keeps a control token or a media marker that was typed inside a message as text.

Typed ones are hidden behind unguessable stand-ins while the template renders, so every one in its output is the
template's own. Those are then renamed, the typed ones put back, and the whole string is tokenized once by a tokenizer
that knows control tokens only under the new names.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from tokenizers import AddedToken, Tokenizer


class Literals:
    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._control = {i: token for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._ids = {token.content: i for i, token in self._control.items()}
        self._hidden = sorted({*self._ids, *markers})
        self._numbers = {text: number for number, text in enumerate(self._hidden)}
        self._any_control, self._any_hidden = any_of(self._ids), any_of(self._hidden)
        self._secret = secrets.token_hex(12)
        self._any_stand_in = re.compile(rf"{self._secret}(\d+)z")

    def hide(self, value: Any) -> Any:
        """A copy of JSON-like data with a stand-in for each control token and marker in its strings."""
        if isinstance(value, str):
            return self._any_hidden.sub(lambda match: f"{self._secret}{self._numbers[match[0]]}z", value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def reveal(self, rendered: str) -> str:
        return self._any_stand_in.sub(lambda match: self._hidden[int(match[1])], rendered)

    def encode(
        self, pieces: Sequence[str], marked: Collection[int] = (), *, add_special_tokens: bool = False
    ) -> tuple[list[int], list[int]]:
        """The ids of the joined pieces, with what was hidden as ordinary text, and where each marked piece starts."""
        has_escapes = any(self._secret in piece for piece in pieces)
        tokenizer, true_ids = self._renaming_tokenizer if has_escapes else (self._tokenizer, {})
        if true_ids:
            pieces = [self.reveal(self._any_control.sub(lambda m: self._new_name(self._ids[m[0]]), p)) for p in pieces]
        # The batch calls are those that release the GIL, and the fast one skips character offsets.
        run = tokenizer.encode_batch if marked else tokenizer.encode_batch_fast
        (encoding,) = run(["".join(pieces)], add_special_tokens=add_special_tokens)
        starts = [0, *accumulate(map(len, pieces))]
        places: list[Any] = [encoding.char_to_token(starts[i]) for i in marked]  # each is within a token
        return [true_ids.get(i, i) for i in encoding.ids], places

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


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them that starts first, as its one group."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")
