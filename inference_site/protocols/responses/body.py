"""The body of `POST /v1/responses`. Items, parts and tools have one struct each, with the fields of all their types."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine.types import InvalidRequest, Validator
from engine.validation import MAX_MESSAGES, MAX_NAME, MAX_TOOLS
from inference_site.protocols.base import Json
from inference_site.protocols.fields import (
    B,
    Body,
    Unsupported,
    UnsupportedFlag,
    UnsupportedList,
    about,
    only,
    read_fields,
)
from inference_site.protocols.openai.chat import ChatRequest
from inference_site.protocols.openai.sampling import TokenLimit

MAX_ITEMS = 3 * MAX_MESSAGES  # thinking, text and a call make one message
AS_IN_A_CHAT = (
    *("model", "stream", "store", "cache_salt", "priority", "parallel_tool_calls"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids", "bad_words"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "structured_outputs", "response_format"),
    *("max_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids", "include_stop_str_in_output"),
    *("skip_special_tokens", "spaces_between_special_tokens", "top_logprobs"),
    *("reasoning_effort", "include_reasoning", "thinking_token_budget"),
    *("chat_template", "chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"),
    *("moderation", "watermarking", "kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
)

_check = Validator(InvalidRequest)


class InputPart(Body):
    """Text, a picture or a clip in an item's content."""

    type: Annotated[str, about("input_text, output_text, refusal, input_image, input_file or video_url.")]
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | Json | None = None
    video_url: str | Json | None = None
    file_id: str | None = None
    detail: str | None = None


class Tool(Body):
    """A tool that the client runs. Hosted tools are refused."""

    type: Annotated[str, about("function, custom, namespace, or tool_search with the execution client.")]
    name: Annotated[str, Meta(max_length=MAX_NAME)] | None = None
    description: str | None = None
    parameters: Annotated[Any, about("A JSON schema.", extra_json_schema={"type": ["object", "null"]})] = None
    strict: bool | None = None
    defer_loading: bool = False
    format: Json | None = None
    execution: str | None = None
    tools: Annotated[list["Tool"], Meta(max_length=MAX_TOOLS)] | None = None


class InputItem(Body):
    """A message, thinking, a call, a call's output, or a reference to an item of a stored response."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart | str] | None = None
    summary: list[InputPart | str] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[InputPart | str] | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Body):
    effort: str | None = None


_ChatFields: Any = msgspec.defstruct(
    "_ChatFields",
    [
        (one.name, one.type, msgspec.field(default=one.default, default_factory=one.default_factory))  # type: ignore[call-overload]
        for one in msgspec.structs.fields(ChatRequest)
        if one.name in AS_IN_A_CHAT
    ],
    bases=(Body,),
    kw_only=True,
)


class ResponseRequest(_ChatFields, kw_only=True):  # type: ignore[call-arg]
    """What to respond to, and how."""

    input: str | Annotated[list[InputItem], Meta(max_length=MAX_ITEMS)] | None = None
    instructions: Annotated[str, about("A system message for this response alone.")] | None = None
    previous_response_id: Annotated[str, about("Its input and output come before this input.")] | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: TokenLimit | None = None
    include: Annotated[list[str], about("message.output_text.logprobs asks for logprobs.")] | None = None
    truncation: Annotated[Literal["auto", "disabled"], about("auto drops turns that don't fit.")] = "disabled"
    background: Annotated[bool, about("Return at once. The response runs on if its stream is closed.")] = False
    metadata: Json | None = None

    n: Annotated[Any, only(1)] = None
    conversation: Annotated[Any, only(instead="Use previous_response_id.")] = None
    prompt: Unsupported = None
    context_management: UnsupportedList = None
    previous_input_messages: UnsupportedList = None
    enable_response_messages: UnsupportedFlag = None


def read_object(kind: type[B], given: Any, field: str, *lists: str) -> B:
    """Reads one object. The fields in `lists` keep their items unread, so that an error can name the very item."""
    if not isinstance(given, dict):
        _check.refuse(field, given, "an object")
    unread = {name: given[name] for name in lists if isinstance(given.get(name), list)}
    found = read_fields(kind, given | dict.fromkeys(unread), f"{field}." if field else "")
    return msgspec.structs.replace(found, **unread)


def require(value: Any, field: str, expected: str = "text") -> Any:
    """Returns a field that this type of item needs, or raises `InvalidRequest` if it is missing."""
    if value is None:
        _check.refuse(field, value, expected)
    return value
