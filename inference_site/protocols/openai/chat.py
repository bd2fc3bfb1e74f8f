"""OpenAI's chat completions. A whole answer and its chunks are built by the same code, so they agree."""

from itertools import islice
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace

from engine.types import CallPiece, InvalidRequest
from engine.validation import EFFORTS, MAX_MESSAGES, MAX_TOOLS, VERBOSITIES, media_parts
from inference_site.jobs.models import Request
from inference_site.jobs.spec import RequestSpec
from inference_site.jobs.values import ChoiceOutput
from inference_site.media.limits import MAX_PARTS
from inference_site.protocols import rendering
from inference_site.protocols.base import ApiProtocol, Json, MediaFields, ParsedRequest
from inference_site.protocols.fields import about
from inference_site.protocols.history import NO_HISTORY, History, call_id
from inference_site.protocols.openai import conversation
from inference_site.protocols.openai.conversation import Message, ToolChoice, ToolDefinition
from inference_site.protocols.openai.logprobs import ChatLogprobs, PromptLogprobs, chat_logprobs, prompt_logprobs
from inference_site.protocols.openai.sampling import GenerationBody, TopCount, parse_generation
from inference_site.protocols.rendering import Answer, ChoiceFields, Chunk, Count, Reason, Response

MAX_LABELS, LONGEST_NAME, LONGEST_VALUE = 16, 64, 512  # of metadata, as at OpenAI

Effort = Annotated[Literal[EFFORTS], about("How much to think, if the template can be told.")]  # type: ignore[valid-type]
Verbosity = Annotated[Literal[VERBOSITIES], about("Passed to a template that reads it.")]  # type: ignore[valid-type]
LabelName = Annotated[str, Meta(max_length=LONGEST_NAME)]
LabelValue = Annotated[str, Meta(max_length=LONGEST_VALUE)]
Metadata = Annotated[dict[LabelName, LabelValue], Meta(max_length=MAX_LABELS)]


class ChatRequest(GenerationBody, kw_only=True):
    """A conversation to answer, and how."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[ToolDefinition], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: Annotated[bool, about("False allows one call at most.")] = True
    add_generation_prompt: Annotated[bool, about("End the prompt with the start of the assistant's turn.")] = True
    continue_final_message: Annotated[bool, about("Carry on from the end of the last message.")] = False
    chat_template_kwargs: Annotated[Json, about("Variables for the template, such as enable_thinking.")] | None = None
    mm_processor_kwargs: Annotated[Json, about("How pictures and clips are prepared.")] | None = None
    media_io_kwargs: Annotated[Json, about("Under video: a clip's timing, and which frames to take.")] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[TopCount, about("Needs logprobs.")] = 0
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    include_reasoning: Annotated[bool, about("False leaves the model's thinking out of the answer.")] = True
    add_special_tokens: Annotated[bool, about("Add the tokenizer's own, beside the template's.")] = False
    return_prompt_text: Annotated[bool, about("Also give the prompt, as the template wrote it.")] = False
    metadata: Annotated[Json, about(f"Up to {MAX_LABELS} pairs of text, by which stored chats are listed.")] = {}


class FunctionCall(Response):
    name: str
    arguments: str


class FunctionCallDelta(Response):
    arguments: str
    name: str | UnsetType = UNSET


class ToolCall(Response):
    id: str
    type: Literal["function"]
    function: FunctionCall


class ToolCallDelta(Response):
    """Part of a tool call. Only the first has its id, its type and its function's name."""

    index: Count
    function: FunctionCallDelta
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET


class ReasoningFields(Response, kw_only=True):
    reasoning: str | UnsetType | None = UNSET
    reasoning_content: Annotated[str, about("The same as reasoning.")] | UnsetType = UNSET


class AssistantMessage(ReasoningFields):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    audio: None = None
    function_call: None = None
    tool_calls: list[ToolCall] | UnsetType = UNSET


class MessageDelta(ReasoningFields):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType = UNSET
    tool_calls: list[ToolCallDelta] | UnsetType = UNSET


class ChatChoice(ChoiceFields):
    finish_reason: Reason
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    routed_experts: None = None
    weight_versions: None = None


class ChatChunkChoice(ChoiceFields):
    delta: MessageDelta
    logprobs: ChatLogprobs | None


class ChatCompletion(Answer, tag="chat.completion"):
    """A chat's whole answer."""

    choices: list[ChatChoice]
    prompt_logprobs: PromptLogprobs | None = None
    prompt_token_ids: list[Count] | None = None
    prompt_text: str | None = None


class ChatCompletionChunk(Chunk, tag="chat.completion.chunk"):
    """One event of a streamed chat. Only the first tells of the prompt."""

    choices: list[ChatChunkChoice]
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[Count] | UnsetType | None = UNSET
    prompt_text: str | UnsetType | None = UNSET


def parse(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    body, chat = conversation.read_conversation(ChatRequest, values)
    if extra := next(islice(media_parts(chat.messages), MAX_PARTS, None), None):
        message = f"{extra.field} is one too many: a request has at most {MAX_PARTS} pictures and clips."
        raise InvalidRequest(message, extra.field)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    metadata = _labels(body.metadata)
    parsed = parse_generation(
        body,
        values,
        [chat],
        prompt_field="messages",
        logprobs=logprobs,
        include_reasoning=body.include_reasoning,
        return_prompt_text=body.return_prompt_text,
        metadata=metadata,
    )
    unused = [f"metadata.{name}" for name in body.metadata if name not in metadata]
    return replace(parsed, ignored_fields=parsed.ignored_fields + unused)


def _labels(metadata: Json) -> dict[str, str]:
    """Returns the pairs that have OpenAI's form. Proxies send others, which are no reason to refuse."""
    texts = ((name, value) for name, value in metadata.items() if isinstance(value, str))
    return dict(
        islice((one for one in texts if len(one[0]) <= LONGEST_NAME and len(one[1]) <= LONGEST_VALUE), MAX_LABELS)
    )


def render(request: Request) -> ChatCompletion:
    spec, choices = rendering.spec_of(request), []
    for index, choice in enumerate(_shown(one, spec) for one in request.output):
        message = AssistantMessage(role="assistant", content=choice.full_text, refusal=None)
        message.reasoning, message.reasoning_content = choice.reasoning or None, choice.reasoning or UNSET
        if choice.calls:
            message.content = message.content or None
            message.tool_calls = [_tool_call(request.id, index, call) for call in choice.calls]
        reason = _finish_reason(choice, called=bool(choice.calls))
        ids, scores = rendering.token_ids(choice, spec), chat_logprobs(choice, as_ids=spec.return_tokens_as_token_ids)
        choices.append(ChatChoice(index, reason, choice.stop_reason, ids, message, scores))
    answer = ChatCompletion.of(request, choices)
    if echoed := (first := request.output[0]).echoed:
        answer.prompt_logprobs = prompt_logprobs(first)
        answer.prompt_token_ids, answer.prompt_text = echoed.token_ids, echoed.prompt_text
    return answer


class ChatStream(rendering.ChunkStream):
    """Encodes a streamed chat, in chunks that OpenAI's SDKs put together rightly."""

    chunk_type = ChatCompletionChunk

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._id = request.id
        self._begun: set[int] = set()  # the choices that have had a chunk
        self._called: set[int] = set()  # those that have had a tool call

    def _encode(self, index: int, added: ChoiceOutput) -> bytes:
        opening, added = b"", _shown(added, self._spec)
        if index in self._begun and not self._has_news(added):
            return b""
        if added.logprobs and index not in self._begun:
            # The stream helper of OpenAI's Node SDK counts twice the logprobs in a choice's first chunk.
            opening = self._chunk(index, ChoiceOutput(echoed=added.echoed), unsent=len(added.token_ids))
            added = replace(added, echoed=None)
        if added.finish_reason and (added.calls or index not in self._begun):
            # The Python SDK's helper misses an ending that shares a chunk with the start of a choice or a call.
            opening += self._chunk(index, replace(added, finish_reason=None, stop_reason=None))
            added = ChoiceOutput(finish_reason=added.finish_reason, stop_reason=added.stop_reason)
        return opening + self._chunk(index, added)

    def _chunk(self, index: int, added: ChoiceOutput, unsent: int = 0) -> bytes:
        delta = MessageDelta(role=UNSET if index in self._begun else "assistant")
        is_first = not self._begun
        self._begun.add(index)
        delta.reasoning = delta.reasoning_content = added.reasoning or UNSET
        if added.calls:
            self._called.add(index)
            delta.tool_calls = [_tool_call_delta(self._id, index, call) for call in added.calls]
        called = index in self._called
        # Empty content is left out beside reasoning and calls, where clients take it for the start of an answer.
        if (text := added.full_text) or (not called and (added.finish_reason or not added.reasoning)):
            delta.content = text
        reason = _finish_reason(added, called=called)
        scores = chat_logprobs(added, as_ids=self._spec.return_tokens_as_token_ids)
        choice = ChatChunkChoice(
            index, reason, added.stop_reason, rendering.token_ids(added, self._spec), delta, scores
        )
        chunk = self._new_chunk([choice], usage=self._usage(unsent))
        if added.echoed and index == 0:
            chunk.prompt_logprobs = prompt_logprobs(added) or UNSET
            chunk.prompt_token_ids, chunk.prompt_text = added.echoed.token_ids, added.echoed.prompt_text
        elif is_first:
            chunk.prompt_token_ids = chunk.prompt_text = None
        return rendering.event(chunk)


def _shown(choice: ChoiceOutput, spec: RequestSpec) -> ChoiceOutput:
    """Returns what the client is sent of an answer or a delta. Hidden thinking takes its ids and logprobs along."""
    if spec.include_reasoning:
        return choice
    count = choice.reasoning_tokens
    return replace(choice, reasoning="", token_ids=choice.token_ids[count:], logprobs=choice.logprobs[count:])


def _finish_reason(choice: ChoiceOutput, *, called: bool) -> Any:
    """Returns OpenAI's reason. `called` is whether the whole answer has a call, of which `choice` may be a delta."""
    return "tool_calls" if called and choice.finish_reason == "stop" else choice.finish_reason


def _tool_call(request_id: str, index: int, call: CallPiece) -> ToolCall:
    function = FunctionCall(call.name or "", call.arguments)
    return ToolCall(call_id("call_", request_id, index, call.index), "function", function)


def _tool_call_delta(request_id: str, index: int, call: CallPiece) -> ToolCallDelta:
    if call.name is None:
        return ToolCallDelta(call.index, FunctionCallDelta(call.arguments))
    whole = _tool_call(request_id, index, call)
    return ToolCallDelta(call.index, FunctionCallDelta(call.arguments, call.name), whole.id, whole.type)


PROTOCOL = ApiProtocol(
    kind="chat",
    path="/v1/chat/completions",
    id_prefix="chatcmpl-",
    parse=parse,
    render=render,
    stream=ChatStream,
    error=rendering.render_error,
    media=MediaFields(file_ids=conversation.file_ids, replace=conversation.replace_media),
    summary="Answer a conversation",
    example={
        "model": "a name from /v1/models",
        "messages": [{"role": "user", "content": "Name three rivers."}],
        "max_tokens": 64,
    },
    body_type=ChatRequest,
    response_type=ChatCompletion,
    event_type=ChatCompletionChunk,
    error_type=rendering.Error,
    end_marker=rendering.END_MARKER,
)
