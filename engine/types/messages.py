"""An engine's inputs and outputs: frozen values that can cross a process boundary."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from engine.types.lora import LoraAdapter
from engine.types.params import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]
Ranges = tuple[tuple[int, int], ...]  # of tokens, in order: each one's first, and the one after its last


@dataclass(frozen=True, slots=True)
class Pixels:
    """One image of [height, width, 3]. The model sees (value - mean) / spread, for each colour."""

    data: bytes
    dtype: str
    height: int
    width: int
    mean: tuple[float, ...]
    spread: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Tile:
    """What a vision tower encodes in one pass: a picture, a part of one, or frames that it merges."""

    frames: tuple[Pixels, ...]
    facts: tuple[int, ...] = ()  # whatever else the family's tower must know


@dataclass(frozen=True, slots=True)
class Grid:
    """Consecutive tokens with M-RoPE positions: a time, a row and a column, each counted from the first token's."""

    times: tuple[int, ...]
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return len(self.times) * self.rows * self.columns

    @property
    def extent(self) -> int:
        """How many positions it takes up."""
        return max(self.times[-1] + 1, self.rows, self.columns)


@dataclass(frozen=True, slots=True)
class Media:
    """A picture or clip in a prompt, from its first placeholder to its last."""

    modality: str
    digest: str  # of the content and of how it was prepared
    offset: int
    length: int
    slots: tuple[int, ...] = ()  # for each feature of each tile, the token that it goes to; -1 if to none
    grids: tuple[tuple[int, Grid], ...] = ()  # each with its offset
    tiles: tuple[Tile, ...] = ()
    bidirectional: Ranges = ()  # tokens that also see the later ones of their range
    sees_other_ranges: bool = True  # and those of every other range in the prompt
    characters: tuple[int, int] = (0, 0)  # where its marker starts and ends in the prompt's text; empty if it has none


class Argument(NamedTuple):
    """The types that a tool's tagged argument may have, where its text doesn't show which."""

    key: str | None  # None stands for every key that the schema doesn't name
    types: tuple[str, ...] = ()  # as JSON Schema names them; none if the schema doesn't say
    texts: tuple[str, ...] = ()  # strings of its enum that would read as another type


@dataclass(frozen=True, slots=True)
class Function:
    """A tool that the model may call, as the grammar and the parser need it."""

    name: str
    field: str  # its name in errors, as in tools[0].function
    schema: str | None  # the JSON schema that its arguments are held to; None allows any
    text_keys: tuple[str, ...] = ()  # where arguments are tagged, those that are strings, written unquoted
    typed: tuple[Argument, ...] = ()  # and the others that aren't simply JSON
    strict: bool = True  # if not, its schema is loosened where it can't be compiled


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """The format of a chat's reply, if it can hold thinking or tool calls as well as content."""

    thinking: tuple[str, str] | None  # the delimiters of the thinking that may come first; None once it is past
    thinking_open: bool  # the prompt has already opened the thinking
    call_format: str  # a key of `grammar.formats.FORMATS`
    functions: tuple[Function, ...] = ()
    must_call: bool = False
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class Prompt:
    """A tokenized prompt, with its media and the format of its reply."""

    token_ids: tuple[int, ...]
    text: str | None = None  # as rendered, with one marker for each picture or clip; None when the caller gave ids
    media: tuple[Media, ...] = ()
    reply: ReplyFormat | None = None

    @property
    def position_shift(self) -> int:
        """What to add to a token's index for its position, once the grids are behind it."""
        return sum(grid.extent - grid.tokens for item in self.media for _, grid in item.grids)

    @property
    def bidirectional_groups(self) -> tuple[Ranges, ...]:
        """The sets of tokens that all see each other, in order."""
        ranges = tuple(one for item in self.media for one in item.bidirectional)
        if ranges and self.media[0].sees_other_ranges:
            return (ranges,)
        return tuple((one,) for one in ranges)

    def without_pixels(self) -> "Prompt":
        """Returns a copy that is small enough to store. It shows where the media stand, but can't be run."""
        return replace(self, media=tuple(replace(item, slots=(), grids=(), tiles=()) for item in self.media))


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One prompt for the engine to generate from, with its sampling and scheduling settings."""

    id: str
    prompt: Prompt
    params: SamplingParams
    cache_salt: str = ""  # only requests with one salt share cached blocks
    # Per choice, the ids that an earlier attempt delivered. Deltas carry on after them, with the text that was
    # still held back. None marks a choice that has ended, and gets no delta.
    resume: tuple[tuple[int, ...] | None, ...] = ()
    group: str = ""  # groups take turns to start their waiting choices; without one, they start in order of arrival
    low_priority: bool = False  # it gives way to requests that aren't, but is never starved
    owner: str = ""  # owners share the engine equally, by the tokens that each is served
    priority: int = 0  # among its owner's waiting requests, a lower one starts earlier
    lora: LoraAdapter | None = None  # it is loaded when it is needed


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model itself, before temperature, penalties and masks."""

    token_id: int
    logprob: float
    rank: int  # 1 is the likeliest. A prompt's first token has 0, and no logprob to speak of.
    token_bytes: bytes  # may be part of a character

    @property
    def decoded_token(self) -> str:
        return self.token_bytes.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The logprobs at one position: of the token that stands there, and of the likeliest ones."""

    chosen: Logprob
    top: tuple[Logprob, ...]  # likeliest first, or the chosen token and then `logprob_token_ids`


@dataclass(frozen=True, slots=True)
class CallPiece:
    """A tool call, or what a step added to one."""

    index: int
    name: str | None  # only in its first piece
    arguments: str  # JSON, once the pieces are joined


@dataclass(slots=True)  # not frozen, which would make it several times as slow to build
class Delta:
    """What one step added to one choice. Each choice gets exactly one delta with a finish reason, its last."""

    request_id: str
    index: int
    offset: int  # how many tokens the choice had before these
    token_ids: tuple[int, ...]
    text: str  # the content: with a reply format, neither thinking nor calls
    logprobs: tuple[TokenLogprobs, ...] = ()  # one per token, when asked for
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the caller's stop token or stop string; None for EOS
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    error: str | None = None  # why the reason is "error"
    error_param: str | None = None  # the caller's field that caused it, if one did
    reasoning: str = ""
    reasoning_tokens: int = 0  # how many of `token_ids` were thinking
    calls: tuple[CallPiece, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # when asked for: one per prompt token, in the delta at offset 0
    cacheable_tokens: int = 0  # prompt tokens that the prefix cache now holds, in the delta at offset 0
    pooled: bytes = b""  # the answer to a `PoolingRequest`: float32 [inputs, width]
