"""What a worker and its engine say to each other over their socket, after the `Load` that opens it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import Struct

from engine.types import Delta, EngineConfig, EngineRequest, ModelInfo, Prompt

HOLD_SECONDS = 0.1  # the longest that an engine keeps tokens back, so that quick steps share a report


class Load(Struct, frozen=True):
    config: EngineConfig
    gpu: str | None = None  # the UUID of the only card that the engine may see


class ExtraPrompt(Struct, frozen=True, array_like=True):
    """What sets a further prompt of an API request apart from its first."""

    id: str
    prompt: Prompt
    resume: tuple[tuple[int, ...] | None, ...]
    seed: int | None
    max_tokens: int | None


class Add(Struct, frozen=True, tag=True):
    """The prompts of one API request. Their settings, which may hold a large schema, are sent once."""

    request: EngineRequest
    extra_prompts: tuple[ExtraPrompt, ...] = ()

    @classmethod
    def of(cls, requests: Sequence[EngineRequest]) -> "Add":
        rest = (
            ExtraPrompt(one.id, one.prompt, one.resume, one.params.seed, one.params.max_tokens) for one in requests[1:]
        )
        return cls(requests[0], tuple(rest))

    def requests(self) -> Iterator[EngineRequest]:
        yield self.request
        for one in self.extra_prompts:
            params = self.request.params.for_prompt(one.seed, one.max_tokens)
            yield replace(self.request, id=one.id, prompt=one.prompt, resume=one.resume, params=params)


class Abort(Struct, frozen=True, tag=True):
    request_id: str


class Downloading(Struct, frozen=True, tag=True):
    done: int
    total: int


class Stage(Struct, frozen=True, tag=True):
    text: str  # what the starting engine is doing now


class Loaded(Struct, frozen=True, tag=True):
    info: ModelInfo


class LoadFailed(Struct, frozen=True, tag=True):
    message: str


class Crashed(Struct, frozen=True, tag=True):
    message: str


class Refused(Struct, frozen=True, tag=True):
    request_id: str
    message: str
    param: str
    code: str


class Stepped(Struct, frozen=True, tag=True):
    """One step, or a few quick ones. Sent even with no deltas, since it is also the engine's sign of life."""

    deltas: list[Delta]
    running: int = 0  # sequences
    waiting: int = 0
    cache_use: float = 0  # the share of the KV cache that they hold


Command = Add | Abort
Report = Stage | Downloading | Loaded | LoadFailed | Crashed | Refused | Stepped
