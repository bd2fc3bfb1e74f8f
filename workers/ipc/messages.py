"""The messages between a worker and its engine. The worker sends one `Load` and then commands; the engine reports."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import Struct, field

from engine.types import Delta, EngineConfig, EngineRequest, ModelInfo, PoolingRequest, Prompt

HOLD_SECONDS = 0.1  # the longest that an engine keeps tokens back, so that quick steps share a report


class Load(Struct, frozen=True):
    """The worker's first message, which says what to load."""

    config: EngineConfig
    gpu: str | None = None  # the UUIDs of the only GPUs that the engine may see, with commas between
    is_awaited: bool = False  # whether it loads on demand, so that whatever can be left for later should be


class ExtraPrompt(Struct, frozen=True, array_like=True):
    """A further prompt of an API request, with only the fields in which it differs from the first."""

    id: str
    prompt: Prompt
    resume: tuple[tuple[int, ...] | None, ...]
    seed: int | None
    max_tokens: int | None


class Add(Struct, frozen=True, tag=True):
    """Adds the prompts of one API request. Their settings, which may hold a large schema, are sent once."""

    request: EngineRequest
    extra_prompts: tuple[ExtraPrompt, ...] = ()

    @classmethod
    def of(cls, requests: Sequence[EngineRequest]) -> "Add":
        """Packs the engine requests of one API request."""
        rest = (
            ExtraPrompt(one.id, one.prompt, one.resume, one.params.seed, one.params.max_tokens) for one in requests[1:]
        )
        return cls(requests[0], tuple(rest))

    def requests(self) -> Iterator[EngineRequest]:
        """Yields the engine requests that `of` packed."""
        yield self.request
        for one in self.extra_prompts:
            params = self.request.params.for_prompt(one.seed, one.max_tokens)
            yield replace(self.request, id=one.id, prompt=one.prompt, resume=one.resume, params=params)


class Pool(Struct, frozen=True, tag=True):
    """Adds a request for vectors or scores, with all of its inputs."""

    request: PoolingRequest


class Abort(Struct, frozen=True, tag=True):
    """Stops a request, and frees what it holds in the engine."""

    request_id: str


class Downloading(Struct, frozen=True, tag=True):
    """Reports how many bytes of the checkpoint have been downloaded."""

    done: int
    total: int


class LoadProgress(Struct, frozen=True, tag=True):
    """Reports what a starting engine is doing."""

    text: str  # such as "loading weights"


class Loaded(Struct, frozen=True, tag=True):
    """Reports that the engine is ready for commands."""

    info: ModelInfo
    other_ranks: list[int] = []  # their pids, if the model is split


class LoadFailed(Struct, frozen=True, tag=True):
    """Reports why the model can't be loaded. The process then exits."""

    message: str


class Crashed(Struct, frozen=True, tag=True):
    """Reports the error that a step raised, or the loss of a rank. The process then exits, or is to be killed."""

    message: str


class RequestRejected(Struct, frozen=True, tag=True):
    """Reports that the engine found a request invalid, and didn't add it."""

    request_id: str
    message: str
    param: str
    code: str


class StepStats(Struct):
    """What an engine measured of the steps in one report."""

    step_tokens: list[int] = []  # that each step computed, without draft tokens
    token_gaps: list[tuple[float, int]] = []  # seconds between two tokens of a choice, and how many choices had that
    scheduled: dict[str, float] = {}  # requests with a choice that ran for the first time, and when: `time.monotonic()`
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


class Stepped(Struct, frozen=True, tag=True):
    """Reports one step, or a few quick ones. It is sent even with no deltas, to show that the engine is alive."""

    deltas: list[Delta]
    running: int = 0  # sequences
    waiting: int = 0
    cache_use: float = 0  # the share of the KV cache that they hold
    stats: StepStats = field(default_factory=StepStats)


Command = Add | Pool | Abort
Report = LoadProgress | Downloading | Loaded | LoadFailed | Crashed | RequestRejected | Stepped
