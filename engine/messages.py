"""What goes into an engine and what comes out: frozen values that can cross a process boundary."""

from dataclasses import dataclass
from typing import Literal

from engine.params import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: tuple[int, ...]
    text: str | None = None  # as rendered; None when the caller gave ids


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: Prompt
    params: SamplingParams
    cache_salt: str = ""  # only requests with one salt share cached blocks
    # Per choice, the ids that an earlier attempt delivered. Deltas carry on after them, with the text that was
    # still held back. None marks a choice that has ended, and gets no delta.
    resume: tuple[tuple[int, ...] | None, ...] = ()
    group: str = ""  # a group with many choices waiting takes turns with the rest; without one, order of arrival holds


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model itself, before temperature, penalties and masks."""

    token_id: int
    logprob: float
    rank: int  # 1 is the likeliest
    token_bytes: bytes  # may be part of a character

    @property
    def decoded_token(self) -> str:
        return self.token_bytes.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    chosen: Logprob
    top: tuple[Logprob, ...]  # likeliest first


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step added to one choice. Each choice gets exactly one delta with a finish reason, its last."""

    request_id: str
    index: int
    offset: int  # how many tokens the choice had before these
    token_ids: tuple[int, ...]
    text: str
    logprobs: tuple[TokenLogprobs, ...] = ()  # one per token, when asked for
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the caller's stop token or stop string; None for EOS
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    error: str | None = None  # why the reason is "error"
