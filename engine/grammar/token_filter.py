"""Narrows the tokens that an answer may have, by `allowed_token_ids` and `bad_words`.

A filter keeps no state, so a request's choices and their draft tokens share one, and resuming rebuilds nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from engine.grammar.vocabulary import Vocabulary
from engine.types.errors import InvalidRequest
from engine.types.params import SamplingParams

Mask = NDArray[np.int32]  # a bit for each token, lowest first


@dataclass(slots=True)
class _Ending:
    """A node in a trie of the answer's endings, which is walked from the last token back."""

    forbidden: list[int] = field(default_factory=list)  # each would complete a bad word
    longer: dict[int, "_Ending"] = field(default_factory=dict)  # by the token before


class TokenFilter:
    """The tokens that may follow an answer so far."""

    def __init__(self, vocab_size: int, allowed: Sequence[int], bad_words: Iterable[Sequence[int]]) -> None:
        self._endings = _Ending()
        for *leading, last in bad_words:
            ending = self._endings
            for token in reversed(leading):
                ending = ending.longer.setdefault(token, _Ending())
            ending.forbidden.append(last)
        bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
        bits[list(allowed) or slice(vocab_size)] = True
        bits[self._endings.forbidden] = False
        self._mask = np.packbits(bits, bitorder="little").view(np.int32)

    @property
    def looks_back(self) -> bool:
        """Whether what it allows depends on the tokens before."""
        return bool(self._endings.longer)

    def narrow(self, mask: Mask, tokens: Sequence[int], prompt_length: int) -> None:
        """Clears the bits of the tokens that may not follow `tokens`. A bad word never begins in the prompt."""
        mask &= self._mask
        ending = self._endings
        for position in reversed(range(prompt_length, len(tokens))):
            if tokens[position] not in ending.longer:
                break
            ending = ending.longer[tokens[position]]
            forbid(mask, ending.forbidden)


class TokenFilters:
    """Makes the filters for one model. Requests with the same settings share one, for as long as any uses it."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._in_use: WeakValueDictionary[tuple, TokenFilter] = WeakValueDictionary()

    def get(self, params: SamplingParams) -> TokenFilter | None:
        """Returns a request's filter, or None if it needs none. Raises `InvalidRequest` for a word with no tokens."""
        key = allowed, words = tuple(params.allowed_token_ids or ()), tuple(params.bad_words or ())
        if not allowed and not words:
            return None
        if (made := self._in_use.get(key)) is None:
            spellings = (ids for word in words for ids in self._spellings(word) if max(ids) < self._vocab_size)
            made = self._in_use[key] = TokenFilter(self._vocab_size, allowed, spellings)
        return made

    def _spellings(self, word: str) -> Iterator[list[int]]:
        """Yields a word's tokens with and without a space before it."""
        encode, bare = self._vocabulary.encode, word.lstrip() or word
        if not (ids := encode(bare)):
            raise InvalidRequest(f"bad_words holds {word!r}, for which this model has no tokens.", "bad_words")
        yield ids
        yield encode(" " + bare) or ids
        if not self._vocabulary.is_byte_level:  # such a tokenizer puts a space before a text's first word
            newline, line = encode("\n"), encode("\n" + bare)
            if line[: len(newline)] == newline != line:
                yield line[len(newline) :]


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def allow_only(mask: Mask, tokens: Iterable[int]) -> None:
    mask.fill(0)
    for token in tokens:
        mask.view(np.uint8)[token // 8] |= 1 << token % 8


def forbid(mask: Mask, tokens: Sequence[int]) -> None:
    ids = np.array(tokens, np.int64)
    np.bitwise_and.at(mask, ids // 32, ~(1 << ids % 32).astype(np.int32))
