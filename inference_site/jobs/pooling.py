"""What a pooling request asks for, and its result. It has no partial answer: an attempt gives all of it, or nothing."""

import struct
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from engine.types import PoolingParams

FLOAT_BYTES = 4
JSON_GROWTH = 5  # how many times larger vectors are as JSON numbers than as they are stored


class PoolingRequestSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The texts of an embedding, scoring or classifying request, and the settings that they share."""

    task: Literal["embed", "score", "classify"]
    inputs: list[str | list[int]]  # all text or all token ids. When scoring, these are the documents
    queries: list[str] = []  # when scoring: one for all the documents, or one for each
    params: PoolingParams = PoolingParams()
    prompt_name: str | None = None
    add_special_tokens: bool | None = None
    instruction: str | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None

    @property
    def size(self) -> int:
        """The characters or ids that a tokenizer must read. What all inputs share counts once for each."""
        shared = len(self.instruction or "") + (len(self.queries[0]) if len(self.queries) == 1 else 0)
        own = sum(map(len, self.queries)) if len(self.queries) > 1 else 0
        return sum(map(len, self.inputs)) + own + shared * len(self.inputs)


class Pooled(Struct, frozen=True, omit_defaults=True):
    """One vector for each input: an embedding, a score, or the probability of each label."""

    data: bytes  # little-endian float32 of [inputs, width]
    width: int
    labels: tuple[str, ...] = ()  # when classifying
    truncated: int = 0  # how many of the inputs were cut

    @property
    def count(self) -> int:
        return len(self.data) // (self.width * FLOAT_BYTES)

    def rows(self) -> Iterator[bytes]:
        """Yields each vector's bytes."""
        size = self.width * FLOAT_BYTES
        return (self.data[start : start + size] for start in range(0, len(self.data), size))

    def vectors(self) -> Iterator[tuple[float, ...]]:
        return struct.iter_unpack(f"<{self.width}f", self.data)
