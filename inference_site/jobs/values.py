"""A request's prompts and answers, as they are stored, and the messages that carry them from a worker."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from msgspec import Struct, field

from engine.types import NEUTRAL, CallPiece, Prompt, SamplingParams, join_calls
from inference_site.jobs.pooling import Pooled


class Echo(Struct, frozen=True):
    """What a choice is to give back of its prompt. Each count is of the likeliest tokens, and None asks for none."""

    text: str = ""
    logprobs: int | None = None  # before the answer's own
    prompt_logprobs: int | None = None  # apart from them
    token_ids: list[int] | None = None
    prompt_text: str | None = None  # as the template wrote it
    span: range | None = None  # the tokens that `logprobs` are for, if not all


class Input(Struct, frozen=True):
    """One prompt as the engine gets it, with the settings in force."""

    prompt: Prompt
    params: SamplingParams
    echo: Echo | None = None
    is_capped: bool = False  # its `max_tokens` is the operator's limit on every answer


class StoredInputs(Struct, frozen=True, kw_only=True):
    """What an attempt added to a request's spec. Every later attempt reuses it, seeds included."""

    prompts: list[Prompt]  # without pixels
    seeds: list[int | None]  # these two have an item for each prompt
    max_tokens: list[int | None]
    defaults: dict[str, Any]  # the settings in force that differ from the spec's, which are the model's defaults

    @classmethod
    def of(cls, inputs: Sequence[Input], asked: SamplingParams) -> "StoredInputs":
        """Returns the stored form of one request's inputs. `asked` are the settings in its spec."""
        shared = vars(inputs[0].params.for_prompt(asked.seed, asked.max_tokens))
        return cls(
            prompts=[item.prompt.without_pixels() for item in inputs],
            seeds=[item.params.seed for item in inputs],
            max_tokens=[item.params.max_tokens for item in inputs],
            defaults={name: value for name, value in shared.items() if value != getattr(asked, name)},
        )

    @classmethod
    def of_refused(cls, inputs: Sequence[Input], asked: SamplingParams, defaults: dict[str, Any]) -> "StoredInputs":
        """Returns the stored form of inputs that will never run. Token ids are kept only where there is no text."""
        prompts = (item.prompt.without_pixels() for item in inputs)
        return cls(
            prompts=[prompt if prompt.text is None else replace(prompt, token_ids=()) for prompt in prompts],
            seeds=[item.params.seed for item in inputs],
            max_tokens=[item.params.max_tokens for item in inputs],
            defaults={name: defaults.get(name) for name in NEUTRAL if getattr(asked, name) is None},
        )

    def restore(self, asked: SamplingParams) -> list[Input]:
        """Returns the inputs that this was made of, without their pixels."""
        shared, each = replace(asked, **self.defaults), zip(self.prompts, self.seeds, self.max_tokens, strict=True)
        return [Input(prompt, shared.for_prompt(seed, max_tokens)) for prompt, seed, max_tokens in each]


class Candidate(Struct, frozen=True, array_like=True, gc=False):
    """One token's logprob."""

    token: bytes
    logprob: float
    token_id: int = 0
    rank: int = 1  # 0 for a prompt's first token, which has no logprob


class Position(Struct, frozen=True, array_like=True, gc=False):
    """The logprobs at one position: the chosen token's, and those of the likeliest."""

    chosen: Candidate
    top: tuple[Candidate, ...]


class EchoedPrompt(Struct, frozen=True, omit_defaults=True):
    """The prompt's text, logprobs and ids, as an `Echo` asked for them."""

    text: str
    logprobs: list[Position]
    prompt_logprobs: list[Position]
    token_ids: list[int] | None = None
    prompt_text: str | None = None


class Step(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """How much one of the engine's deltas added to each part of an answer. Text is counted in characters."""

    text: int = 0
    reasoning: int = 0
    reasoning_tokens: int = 0
    calls: tuple[tuple[int, int], ...] = ()  # each call's index, with what was added to its arguments
    tokens: int = 1


class Times(Struct, frozen=True, array_like=True):
    """The moments of an answer that its row has no column for."""

    scheduled: datetime
    first_content: datetime | None  # the first text or call, after any thinking
    last_token: datetime


class ChoiceOutput(Struct, omit_defaults=True):
    """One answer, or a delta of one."""

    token_ids: list[int] = []
    text: str = ""
    logprobs: list[Position] = []
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    cached_tokens: int = 0
    reasoning: str = ""
    reasoning_tokens: int = 0
    calls: list[CallPiece] = []  # one item for each call
    echoed: EchoedPrompt | None = field(default=None, name="preface")  # only in the first delta
    steps: list[Step] = []  # only if the spec `keeps_steps`
    cacheable_tokens: int = 0  # of the prompt, which the prefix cache holds once it has been read
    # These two are only in a whole answer.
    is_capped: bool = False  # as its `Input` says
    times: Times | None = None  # if the spec `records_times`

    @property
    def full_text(self) -> str:
        """The text, after any echoed prompt."""
        return self.echoed.text + self.text if self.echoed else self.text

    @property
    def ending(self) -> str | None:
        """Why it ended, as a chat's client is told: `finish_reason`, or "tool_calls" if it stopped after a call."""
        return "tool_calls" if self.calls and self.finish_reason == "stop" else self.finish_reason

    def extend(self, more: "ChoiceOutput") -> None:
        """Appends the next delta."""
        self.token_ids += more.token_ids
        self.text += more.text
        self.logprobs += more.logprobs
        self.finish_reason, self.stop_reason = more.finish_reason, more.stop_reason
        self.cached_tokens = max(self.cached_tokens, more.cached_tokens)
        self.cacheable_tokens = max(self.cacheable_tokens, more.cacheable_tokens)
        self.reasoning += more.reasoning
        self.reasoning_tokens += more.reasoning_tokens
        if more.calls:
            self.calls[-1:] = join_calls([*self.calls[-1:], *more.calls])
        self.echoed = self.echoed or more.echoed
        self.steps += more.steps

    def after(self, start: "ChoiceOutput") -> "ChoiceOutput | None":
        """Returns the delta that follows `start`, or None if this answer doesn't begin that way."""
        count, calls = len(start.token_ids), _calls_after(self.calls, start.calls)
        begins = self.text.startswith(start.text) and self.reasoning.startswith(start.reasoning)
        if not begins or calls is None or self.token_ids[:count] != start.token_ids:
            return None
        return ChoiceOutput(
            self.token_ids[count:],
            self.text[len(start.text) :],
            self.logprobs[count:],
            self.finish_reason,
            self.stop_reason,
            self.cached_tokens,
            reasoning=self.reasoning[len(start.reasoning) :],
            reasoning_tokens=self.reasoning_tokens - start.reasoning_tokens,
            calls=calls,
            echoed=None if start.echoed else self.echoed,
            steps=self.steps[len(start.steps) :],
            cacheable_tokens=self.cacheable_tokens,
        )


def count_tokens(output: list[ChoiceOutput] | None) -> int:
    return sum(len(choice.token_ids) for choice in output or ())


def _calls_after(calls: list[CallPiece], start: list[CallPiece]) -> list[CallPiece] | None:
    if not start:
        return list(calls)
    *whole, begun = start
    if len(calls) < len(start) or calls[: len(whole)] != whole:
        return None
    current, *later = calls[len(whole) :]
    if current.name != begun.name or not current.arguments.startswith(begun.arguments):
        return None
    rest = current.arguments[len(begun.arguments) :]
    return [replace(current, name=None, arguments=rest), *later] if rest else later


class ChoiceDelta(Struct, frozen=True, array_like=True):
    """What was added to one choice, and where."""

    index: int  # of the choice, counted across the request's prompts
    offset: int  # how many tokens the choice had before
    added: ChoiceOutput


class Update(Struct, frozen=True, array_like=True, tag=True):
    """Tells a web process that an attempt has accepted the prompt, and perhaps added to the answer."""

    request_id: str
    attempt: int
    prompt_tokens: int
    delta: ChoiceDelta | None = None


class Ended(Struct, frozen=True, array_like=True, tag=True):
    """Tells a web process that the row holds the result. Small vectors come along, which saves reading the row."""

    request_id: str
    pooled: Pooled | None = None
    prompt_tokens: int = 0


class AttemptId(Struct, frozen=True, array_like=True, tag=True):
    """Names one attempt. Sent to a worker, it says that the attempt was cancelled or has lost its claim."""

    request_id: str
    attempt: int


class Follow(Struct, frozen=True, array_like=True, tag=True):
    """Asks a worker to stream an attempt's answer to another web process, beginning with all that it has so far."""

    attempt: AttemptId
    listener: str
