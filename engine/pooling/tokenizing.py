"""Tokenizes texts in batches, and puts special tokens around them. A tokenizer itself never truncates or pads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer, normalizers

from engine.types.errors import InvalidRequest

BATCH_CHARACTERS = 2**20  # tokenized at once, since an encoding takes far more memory than its text
READ_CHARACTERS = 2**17  # of one text, unless they give too few tokens to fill the window
MARGIN = 128  # tokens that are read beyond the window, since a cut in the text changes the tokens near it


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around one text or a pair, and the type ids of all."""

    around: tuple[list[int], ...]  # before each text, and after the last
    around_types: tuple[bytes, ...]
    text_types: tuple[int, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer, texts: int) -> "Frame":
        """Finds a tokenizer's frame, by having it frame texts of one token."""
        probes = [tokenizer.encode("a", add_special_tokens=False) for _ in range(texts)]
        for probe in probes:
            probe.truncate(1)
        framed = tokenizer.post_process(probes[0], probes[1] if texts == 2 else None)
        places = [at for at, is_special in enumerate(framed.special_tokens_mask) if not is_special]
        if len(places) != texts:  # there is no tokenizer
            return cls.bare(texts)
        between = [slice(start + 1, end) for start, end in zip([-1, *places], [*places, None], strict=True)]
        ids, types = framed.ids, bytes(framed.type_ids)
        return cls(tuple(ids[s] for s in between), tuple(types[s] for s in between), tuple(types[at] for at in places))

    @classmethod
    def bare(cls, texts: int) -> "Frame":
        """Returns the frame that adds nothing."""
        return cls(([],) * (texts + 1), (b"",) * (texts + 1), (0,) * texts)

    @property
    def size(self) -> int:
        return sum(map(len, self.around))

    def ids(self, texts: Sequence[list[int]]) -> list[int]:
        ids = self.around[0]
        for text, after in zip(texts, self.around[1:], strict=True):
            ids = ids + text + after
        return ids

    def types(self, texts: Sequence[list[int]]) -> bytes:
        parts = zip(texts, self.text_types, self.around_types[1:], strict=True)
        return self.around_types[0] + b"".join(bytes([kind]) * len(text) + after for text, kind, after in parts)


class BatchTokenizer:
    """Tokenizes many texts with no special tokens, and reads little more of a huge one than a window can hold."""

    def __init__(self, tokenizer: Tokenizer, window: int, *, lower_case: bool) -> None:
        if lower_case:
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
            )
        self._tokenizer, self._wanted = tokenizer, window + MARGIN
        self.read_characters = max(READ_CHARACTERS, 8 * self._wanted)

    def is_huge(self, text: str) -> bool:
        """Tells whether `encode` may leave part of this text unread."""
        return len(text) > self.read_characters

    def encode(self, texts: Sequence[str], side: str) -> Iterator[list[int]]:
        """Yields each text's ids. Those of a huge text stop well past the window, on the `side` that is dropped."""
        batch, size = [], 0
        for index, text in enumerate(texts, 1):
            batch.append(text := self.shorten(text, side))
            if (size := size + len(text)) >= BATCH_CHARACTERS or index == len(texts):
                yield from (one.ids for one in self._tokenizer.encode_batch_fast(batch, add_special_tokens=False))
                batch, size = [], 0

    def encode_after(self, prompt: str, texts: Sequence[str], most: int | None, side: str) -> Iterator[list[int]]:
        """Yields the ids of each text after a prompt. Each keeps at `most` so many tokens of its own."""
        if prompt and most:
            texts, most = self.cut_all(texts, most, side), None
        return (keep(ids, most, side) for ids in self.encode([prompt + text for text in texts], side))

    def shorten(self, text: str, side: str) -> str:
        """Returns the text, or of a huge one, enough to overfill the window."""
        size = self.read_characters
        while size < len(text):
            part = text[-size:] if side == "left" else text[:size]
            if len(self._tokenizer.encode_batch_fast([part], add_special_tokens=False)[0]) >= self._wanted:
                return part
            size *= 4
        return text

    def cut_all(self, texts: Sequence[str], count: int | None, side: str) -> list[str]:
        """Returns each text with at most `count` tokens, and of a huge one only enough to overfill the window."""
        return [self.cut(self.shorten(text, side), count, side) for text in texts]

    def cut(self, text: str, count: int | None, side: str) -> str:
        """Returns as much of a text as has `count` tokens, having dropped the rest from this side."""
        if count is None:
            return text
        if count >= len(offsets := self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets):
            return text
        return text[offsets[len(offsets) - count - 1][1] :] if side == "left" else text[: offsets[count][0]]


def check_texts(texts: Sequence[str], field: str) -> None:
    """Raises `InvalidRequest` unless each is a string of whole characters."""
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InvalidRequest(f"{field}[{index}] must be text, not {type(text).__name__}.", field)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            message = f"{field}[{index}] holds {text[error.start]!a}, half of a surrogate pair. Send whole characters."
            raise InvalidRequest(message, field) from error


def share_room(lengths: Sequence[int], room: int) -> list[int]:
    """Returns how many tokens one text or a pair keeps. The longer of a pair is cut first, as transformers does."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def keep(ids: list[int], count: int | None, side: str) -> list[int]:
    """Returns at most `count` ids, having dropped the others from this side."""
    if count is None or count >= len(ids):
        return ids
    return ids[len(ids) - count :] if side == "left" else ids[:count]
