"""Keeps a special token or a media marker that was typed inside a message as ordinary text.

Typed ones are replaced by unguessable escapes while the template renders, so every one in its output is the template's
own. Those are then renamed, the typed ones put back, and the whole string is tokenized once by a tokenizer that knows
special tokens only under the new names.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from tokenizers import AddedToken, Tokenizer


class SpecialTokenEscaper:
    """Escapes one tokenizer's special tokens and a family's media markers, and tokenizes text that holds escapes."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._special = {i: token for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._ids = {token.content: i for i, token in self._special.items()}
        self._escaped = sorted({*self._ids, *markers})
        self._numbers = {text: number for number, text in enumerate(self._escaped)}
        self._any_special, self._any_escaped = any_of(self._ids), any_of(self._escaped)
        self._secret = secrets.token_hex(12)
        self._any_escape = re.compile(rf"{self._secret}(\d+)z")

    def escape(self, value: Any) -> Any:
        """Returns a copy of JSON-like data with each special token and marker in its strings escaped."""
        if isinstance(value, str):
            return self._any_escaped.sub(lambda match: f"{self._secret}{self._numbers[match[0]]}z", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def unescape(self, rendered: str) -> str:
        """Returns the text with what was typed back in place of each escape."""
        return self._any_escape.sub(lambda match: self._escaped[int(match[1])], rendered)

    def encode(
        self, pieces: Sequence[str], located: Collection[int] = (), *, add_special_tokens: bool = False
    ) -> tuple[list[int], list[int]]:
        """Tokenizes the joined pieces, with whatever was escaped as ordinary text.

        Returns the ids, and the index of the first token of each piece whose index is in `located`.
        """
        has_escapes = any(self._secret in piece for piece in pieces)
        tokenizer, true_ids = self._renaming_tokenizer if has_escapes else (self._tokenizer, {})
        if true_ids:
            renamed = (self._any_special.sub(lambda m: self._new_name(self._ids[m[0]]), piece) for piece in pieces)
            pieces = [self.unescape(piece) for piece in renamed]
        # The batch calls are those that release the GIL, and the fast one skips character offsets.
        encode = tokenizer.encode_batch if located else tokenizer.encode_batch_fast
        (encoding,) = encode(["".join(pieces)], add_special_tokens=add_special_tokens)
        starts = [0, *accumulate(map(len, pieces))]
        token_indices: list[Any] = [encoding.char_to_token(starts[i]) for i in located]  # each is within a token
        return [true_ids.get(i, i) for i in encoding.ids], token_indices

    def _new_name(self, token_id: int) -> str:
        return f"<{token_id}:{self._secret}>"

    @cached_property
    def _renaming_tokenizer(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A tokenizer that knows special tokens only by their new names, and the true id for each of its new ids."""
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                AddedToken(self._new_name(i), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for i, token in self._special.items()
            ]
        )
        return tokenizer, {tokenizer.token_to_id(self._new_name(i)): i for i in self._special}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a regex whose one group matches any of the texts, and the longest where several start together."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")
