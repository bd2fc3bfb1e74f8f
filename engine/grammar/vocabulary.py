"""The bytes that each token spells, which may be only part of a character."""

import re

from tokenizers import Tokenizer

from engine.grammar.formats import CHANNEL_DELIMITERS, DELIMITERS

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + i): byte for i, byte in enumerate(_OTHERS)}


class Vocabulary:
    """A tokenizer's tokens as bytes. `delimiter_ids` are the added tokens that grammars and parsers see as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        marks = DELIMITERS.union(
            *(group for group in CHANNEL_DELIMITERS if tokenizer.token_to_id(group[0]) is not None)
        )
        self.delimiter_ids = frozenset(i for i, token in self._added.items() if token.content in marks)
        self._spellings: dict[int, bytes] = {}  # bounded by the vocabulary
        self.is_byte_level = self._decode("Ġ") == " "

    def spell(self, token_id: int) -> bytes:
        """Returns a token's bytes, as it reads in the middle of a text.

        Ids that only pad the embedding matrix spell nothing.
        """
        if (spelling := self._spellings.get(token_id)) is None:
            spelling = self._spellings[token_id] = self._look_up(token_id)
        return spelling

    def spell_after(self, previous: int | None, token_id: int) -> bytes:
        """Returns a token's bytes, less the space that some decoders put between two added tokens."""
        spelling = self.spell(token_id)
        if previous in self._added and (added := self._added.get(token_id)) and spelling[1:] == added.content.encode():
            return spelling[1:]
        return spelling

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _look_up(self, token_id: int) -> bytes:
        piece = self.tokenizer.id_to_token(token_id) or ""
        if self.is_byte_level:
            is_encoded = token_id not in self._added and all(letter in _BYTE_OF for letter in piece)
            return bytes(_BYTE_OF[letter] for letter in piece) if is_encoded else piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self._decode(piece).encode()

    def _decode(self, piece: str) -> str:
        # Decoders drop the space that starts a text, so the piece must not come first.
        decoder = self.tokenizer.decoder
        return decoder.decode(["a", piece])[1:] if decoder else piece
