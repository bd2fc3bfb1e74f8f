"""One choice of one request, as the scheduler sees it: tokens, and a count of those that are computed."""

import sys
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.grammar.token_filter import TokenFilter
from engine.kernels.interface import NO_SLOT
from engine.types.lora import LoraAdapter
from engine.types.messages import Media, Ranges
from engine.types.params import SamplingParams

NEVER = sys.maxsize


@dataclass(slots=True)
class StateSlots:
    """A running sequence's slots for recurrent states, as its next chunk uses them."""

    own: int
    source: int  # the state before that chunk: its own, a checkpoint, or NO_SLOT at the very start
    landmarks: list[int] = field(default_factory=list)  # the boundaries, in blocks, whose checkpoints matter most
    checkpoint: int = NO_SLOT  # gets the state after `checkpoint_at` tokens
    checkpoint_at: int = 0
    latest: bytes | None = None  # the key of its last checkpoint, unless that was at a landmark

    @property
    def held(self) -> set[int]:
        return {self.own, self.source, self.checkpoint} - {NO_SLOT}


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice's tokens and its place in the KV cache.

    It holds only plain values. The runner and the sampler keep its tensors and its grammar matcher.
    """

    request_id: str
    index: int
    params: SamplingParams  # as admitted, so nothing is left unset
    tokens: "array[int]"  # the prompt, then the answer so far
    prompt_length: int
    max_length: int
    cache_salt: str = ""  # the root of its blocks' digests, which covers its adapter
    lora: LoraAdapter | None = None
    group: str = ""
    media: tuple[Media, ...] = ()  # without their pixels
    low_priority: bool = False
    owner: str = ""
    priority: int = 0
    token_filter: TokenFilter | None = None
    forced_token: int | None = None  # what must follow `tokens`, to close its thinking
    forced_from: int = NEVER  # the first position at which a token may turn out to be forced
    bidirectional: tuple[Ranges, ...] = ()  # groups of tokens that all see each other, in order
    position_shift: int = 0  # added to the index of a token past the media, it gives the token's position
    unscored: range = range(0)  # positions whose logits are still wanted, for the logprobs of the prompt's next tokens
    computed: int = 0  # tokens whose keys and values are cached, once the steps already scheduled have run
    reached: int = 0  # how many were computed when it was last preempted
    in_flight: int = 0  # tokens that scheduled steps will sample, whose ids we haven't read yet
    rope_offset: int = 0  # where its rotations begin in rope's table: past the short ones, once it is too long for them
    tables: list[list[int]] = field(default_factory=list)  # its blocks, for each group of layers
    room: int = 0  # the length up to which those need no attention
    settled: int = 0  # leading blocks that it has finished with, so that sliding tables keep only the window after them
    shared_blocks: int = 0  # leading blocks that it had in common with earlier sequences, when it last started
    state: StateSlots | None = None
    digests: list[bytes] = field(default_factory=list)  # of the full blocks, as far as anyone has asked
    published: int = 0  # leading blocks that have been offered to the prefix cache
    cached_tokens: int | None = None  # prompt tokens found in the prefix cache when it first ran
    cacheable_tokens: int = 0  # prompt tokens that the prefix cache holds once they are computed
    origin: "Sequence | None" = None  # the real sequence, if this is a copy of it that ends in draft tokens

    @property
    def length(self) -> int:
        """Its number of tokens, with those in flight."""
        return len(self.tokens) + self.in_flight

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def is_running(self) -> bool:
        return bool(self.tables)

    @property
    def is_ending(self) -> bool:
        """Whether its last token is in flight, so that there is nothing more to compute."""
        return self.length == self.max_length

    def chunk_end(self, wanted: int) -> int:
        """Returns the first position from `wanted` on at which a chunk may end, which is outside every group."""
        for group in self.bidirectional:
            if group[0][0] < wanted < group[-1][1]:
                return group[-1][1]
        return wanted

    def lookahead(self, start: int, end: int) -> bytes:
        """Returns what the keys of these tokens depend on later in the prompt: the groups that begin among them."""
        seen = b""
        for first, last in ((group[0][0], group[-1][1]) for group in self.bidirectional if start <= group[0][0] < end):
            media = "".join(f"{item.digest}@{item.offset}" for item in self.media if first <= item.offset < last)
            seen += f"{first}:{last}".encode() + self.tokens[first:last].tobytes() + media.encode()
        return seen


@dataclass(slots=True)  # not frozen, which would make it several times as slow to build
class Chunk:
    """The tokens of a sequence that one step computes. It samples if it reaches the sequence's end."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    drafts: tuple[Sequence, ...] = ()  # its last rows, which sample too: the sequence as it is with each draft token

    @property
    def rows(self) -> int:
        return self.end - self.start


class Scores(NamedTuple):
    """What a step tells of one token when logprobs are wanted: its own, its rank, and the likeliest tokens'."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]
    named: tuple[tuple[int, float, int], ...] = ()  # each of `logprob_token_ids`, with its logprob and its rank


def with_first_rows(chunks: Iterable[Chunk]) -> Iterator[tuple[int, Chunk]]:
    """Yields each chunk with its first row in the step, whose rows are its chunks' end to end."""
    row = 0
    for chunk in chunks:
        yield row, chunk
        row += chunk.rows
