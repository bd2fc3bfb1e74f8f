"""OpenAI's text completions, which continue raw text or token ids."""

from collections import defaultdict
from typing import Annotated, Any

from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace

from engine.types import InvalidRequest
from inference_site.jobs.models import Request
from inference_site.jobs.spec import RawText, RequestSpec, Source
from inference_site.jobs.values import ChoiceOutput
from inference_site.protocols import rendering
from inference_site.protocols.base import ApiProtocol, Json, ParsedRequest
from inference_site.protocols.fields import UnsupportedFlag, UnsupportedObject, about, only, read_fields
from inference_site.protocols.history import NO_HISTORY, History
from inference_site.protocols.openai import logprobs
from inference_site.protocols.openai.logprobs import CompletionLogprobs, PromptLogprobs
from inference_site.protocols.openai.sampling import GenerationBody, TokenId, TokenLimit, TopCount, parse_generation
from inference_site.protocols.rendering import Answer, ChoiceFields, Chunk, Count, Reason

MAX_PROMPTS = 1024

TokenIds = Annotated[list[TokenId], Meta(min_length=1)]


class CompletionRequest(GenerationBody, kw_only=True):
    """Prompts to continue, and how. The prompt is text, a list of token ids, or a list of either."""

    prompt: str | Annotated[list[TokenId | str | TokenIds], Meta(min_length=1)]
    max_tokens: Annotated[TokenLimit, about("0 only reads the prompt.")] = 16
    add_special_tokens: Annotated[bool, about("Add the tokenizer's own, such as BOS.")] = True
    logprobs: Annotated[TopCount | bool, about("How many of the likeliest tokens to give. True is 1.")] | None = None
    top_logprobs: Annotated[Any, only(0)] = None
    mm_processor_kwargs: UnsupportedObject = None
    media_io_kwargs: UnsupportedObject = None
    tool_choice: Annotated[Any, only("auto", "none")] = None
    continue_final_message: UnsupportedFlag = None


class CompletionChunkChoice(ChoiceFields):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[Count] | None = None  # in a stream, only in the choice's first chunk
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET


class CompletionChoice(CompletionChunkChoice):
    finish_reason: Reason
    prompt_logprobs: PromptLogprobs | None = None
    routed_experts: None = None
    weight_versions: None = None


class Completion(Answer, tag="text_completion"):
    """A text completion's whole answer."""

    choices: list[CompletionChoice]


class CompletionChunk(Chunk, tag="text_completion"):
    """One event of a streamed text completion."""

    choices: list[CompletionChunkChoice]


def parse(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    body = read_fields(CompletionRequest, values)
    is_one = isinstance(body.prompt, str) or set(map(type, body.prompt)) == {int}
    prompts: Any = [body.prompt] if is_one else body.prompt
    if len(prompts) > MAX_PROMPTS:
        raise InvalidRequest(f"prompt must be a list of at most {MAX_PROMPTS}. Split the request.", "prompt")
    if int in map(type, prompts):
        raise InvalidRequest("prompt must be text, a list of token ids, or a list of either, not a mix.", "prompt")
    sources: list[Source] = [RawText(one, body.add_special_tokens) if isinstance(one, str) else one for one in prompts]
    top = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
    if body.echo and body.return_token_ids and body.max_tokens:
        # As in vLLM, the prompt then comes back as ids, and its scores apart from the answer's.
        body = replace(body, echo=False, prompt_logprobs=top if body.prompt_logprobs is None else body.prompt_logprobs)
    echoed = top if body.echo else None
    return parse_generation(body, values, sources, prompt_field="prompt", logprobs=top, echo_logprobs=echoed)


def render(request: Request) -> Completion:
    spec = rendering.spec_of(request)
    choices = [_choice(CompletionChoice, index, choice, 0, spec) for index, choice in enumerate(request.output)]
    return Completion.of(request, choices)


class CompletionStream(rendering.ChunkStream):
    """Encodes a streamed text completion."""

    chunk_type = CompletionChunk

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._text_offsets: defaultdict[int, int] = defaultdict(int)  # by choice

    def _encode(self, index: int, added: ChoiceOutput) -> bytes:
        choice = _choice(CompletionChunkChoice, index, added, self._text_offsets[index], self._spec)
        if added.logprobs:
            self._text_offsets[index] += logprobs.text_length(added)
        return rendering.event(self._new_chunk([choice], usage=self._usage()))


def _choice(kind: Any, index: int, choice: ChoiceOutput, text_offset: int, spec: RequestSpec) -> Any:
    """Renders a whole choice or a delta of one, as a `kind`."""
    ids = rendering.token_ids(choice, spec)
    rendered = kind(index, choice.finish_reason, choice.stop_reason, ids, choice.full_text, logprobs=None)
    if choice.logprobs or spec.params.logprobs is not None:
        rendered.logprobs = logprobs.completion_logprobs(choice, text_offset, as_ids=spec.return_tokens_as_token_ids)
    if choice.echoed:
        rendered.prompt_logprobs, rendered.prompt_token_ids = logprobs.prompt_logprobs(choice), choice.echoed.token_ids
    return rendered


PROTOCOL = ApiProtocol(
    kind="completion",
    path="/v1/completions",
    id_prefix="cmpl-",
    parse=parse,
    render=render,
    stream=CompletionStream,
    error=rendering.render_error,
    summary="Continue or score text",
    example={"model": "a name from /v1/models", "prompt": "Once upon a time"},
    body_type=CompletionRequest,
    response_type=Completion,
    event_type=CompletionChunk,
    error_type=rendering.Error,
    end_marker=rendering.END_MARKER,
)
