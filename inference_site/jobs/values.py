"""A request's prompts and answers, as they are stored, and the messages that carry them from a worker."""

from msgspec import Struct, field

from engine.messages import Prompt
from engine.params import SamplingParams


class Input(Struct, frozen=True):
    """One prompt as the engine gets it, or as it is stored: its outline. Every attempt reuses it, seed included."""

    prompt: Prompt
    params: SamplingParams


class Candidate(Struct, frozen=True, array_like=True, gc=False):
    token: bytes
    logprob: float


class Position(Struct, frozen=True, array_like=True, gc=False):
    chosen: Candidate
    top: tuple[Candidate, ...]


class Choice(Struct, omit_defaults=True):
    """One answer, or a stretch of one."""

    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Position] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    cached_tokens: int = 0

    def extend(self, more: "Choice") -> None:
        self.token_ids += more.token_ids
        self.text += more.text
        self.logprobs += more.logprobs
        self.finish_reason, self.stop_reason = more.finish_reason, more.stop_reason
        self.cached_tokens = max(self.cached_tokens, more.cached_tokens)

    def after(self, start: "Choice") -> "Choice | None":
        """What follows `start`, or None if this answer doesn't begin that way."""
        count = len(start.token_ids)
        if self.token_ids[:count] != start.token_ids or not self.text.startswith(start.text):
            return None
        text = self.text[len(start.text) :]
        return Choice(self.token_ids[count:], text, self.logprobs[count:], self.finish_reason, self.stop_reason)


class Piece(Struct, frozen=True, array_like=True):
    index: int  # of the choice, counted across the request's prompts
    offset: int  # how many tokens the choice had before
    added: Choice


class Update(Struct, frozen=True, array_like=True, tag=True):
    """An attempt has accepted the prompt, and perhaps added to the answer."""

    request_id: str
    attempt: int
    prompt_tokens: int
    piece: Piece | None = None


class Ended(Struct, frozen=True, array_like=True, tag=True):
    """The row holds the result."""

    request_id: str


class Stop(Struct, frozen=True, array_like=True):
    """To a worker: this attempt was cancelled, or has lost its claim."""

    request_id: str
    attempt: int
