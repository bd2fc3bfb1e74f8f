"""The bodies of `/v1/messages` and of its `count_tokens`, and how they are read."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, inspect
from msgspec.structs import fields, replace

from engine.types import MAX_COUNT, MAX_STOPS, InvalidRequest
from engine.validation import MAX_MESSAGES, MAX_TOOLS
from inference_site.protocols.base import Json
from inference_site.protocols.fields import Body, Unsupported, UnsupportedList, about, only, read_fields
from inference_site.protocols.lax import coerce
from inference_site.protocols.messages.blocks import Effort, TextBlockParam, ToolParam, Turn
from inference_site.protocols.openai.chat import ChatRequest
from inference_site.protocols.openai.sampling import StopString, TokenLimit

# Fields that mean what they do in a chat, and are passed on as they were sent. The first shape the prompt.
PROMPT_FIELDS = ("model", "chat_template_kwargs", "mm_processor_kwargs")
ANSWER_FIELDS = (
    *("stream", "temperature", "top_p", "top_k", "min_tokens", "seed", "cache_salt", "store", "priority"),
    *("watermarking", "kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
)
MAX_QUOTED = 200  # characters of a problem, which may quote the client's value
ADVICE = {  # by how the field of an unsupported value ends
    r"(tools\[\d+\]|definition)\.type": "This server runs no tools. Send tools that have an input_schema.",
    r"source\.type": "A picture comes as base64, a url or a file, and a document as text or content. PDFs aren't read.",
    r"\.role": 'A role is "user", "assistant" or "system".',
    r"edits\[\d+\]\.type": "Only thinking can be cleared. Shorten the messages before sending them.",
}


class ToolChoiceParam(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: Annotated[str, about('The tool to call, with the type "tool".')] | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Body):
    """Whether a model that can think does. Without it, the chat template decides."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, about('Needed with "enabled".', ge=0, le=MAX_COUNT)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class JsonOutputFormat(Body):
    schema: Json
    type: Literal["json_schema"] | None = None


class OutputConfig(Body):
    format: JsonOutputFormat | None = None
    effort: Effort | None = None


class ThreadParam(Body):
    """With "continue", the messages follow a stored message, whose system prompt and tools are kept."""

    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class ThinkingTurns(Body, tag="thinking_turns"):
    value: Annotated[int, Meta(ge=1, le=MAX_COUNT)]


class AllThinkingTurns(Body, tag="all"):
    pass


class ClearThinking(Body, tag="clear_thinking_20251015"):
    keep: Literal["all"] | ThinkingTurns | AllThinkingTurns | None = None


class ContextManagement(Body):
    edits: list[ClearThinking] | None = None


class MessagesPrompt(Body, kw_only=True):
    """The fields of Anthropic's that hold further objects."""

    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[TextBlockParam] | None = None
    tools: Annotated[list[ToolParam], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: Annotated[JsonOutputFormat, about("The older place of output_config.format.")] | None = None
    context_management: ContextManagement | None = None
    thread: ThreadParam | None = None


def _with_chat_fields(base: type[Body], names: tuple[str, ...]) -> Any:
    shared = [(one.name, one.type, one.default) for one in fields(ChatRequest) if one.name in names]
    return msgspec.defstruct(f"{base.__name__}Base", shared, bases=(base,), kw_only=True)


class CountTokensRequest(_with_chat_fields(MessagesPrompt, PROMPT_FIELDS), kw_only=True):  # type: ignore[misc, call-arg]
    """A conversation whose prompt is to be counted."""

    mcp_servers: UnsupportedList = None


class MessagesRequest(_with_chat_fields(CountTokensRequest, ANSWER_FIELDS), kw_only=True):  # type: ignore[misc, call-arg]
    """A conversation to answer, and how."""

    max_tokens: Annotated[TokenLimit, about("Thinking counts too. 0 only reads the prompt.")]
    stop_sequences: Annotated[list[StopString], Meta(max_length=MAX_STOPS)] | None = None
    container: Unsupported = None
    compaction: Unsupported = None
    resumption: Annotated[Any, only({"type": "disabled"})] = None


def read_request(kind: Any, values: Json) -> Any:
    """Returns `values` as one of the two bodies, or raises `InvalidRequest` with the exact place of a problem."""
    nested = {one.name: _convert(one.name, values.get(one.name), one.type) for one in fields(MessagesPrompt)}
    rest = values | dict.fromkeys(nested) | {"messages": [{"role": "user", "content": ""}]}
    return replace(read_fields(kind, rest), **nested)


def _convert(name: str, value: Any, annotation: Any) -> Any:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, annotation)
    try:
        return msgspec.convert(coerce(value, inspect.type_info(annotation)), annotation)
    except msgspec.ValidationError as error:
        problem, _, place = re.fullmatch(r"(.*?)( - at `\$([\w.\[\]]*)`)?", str(error), re.DOTALL).groups("")  # type: ignore[union-attr]
        field, problem = name + place, problem[:MAX_QUOTED]
        if unknown := re.match(r"Invalid (?:enum )?value (.*)", problem):
            advice = next((text for ending, text in ADVICE.items() if re.search(f"{ending}$", field)), "")
            message = f"{field} {unknown[1]} is not supported. {advice or 'GET /docs lists what may stand there.'}"
            raise InvalidRequest(message, field, "unsupported_parameter") from None
        raise InvalidRequest(f"{field} isn't valid: {problem[0].lower()}{problem[1:]}.", field) from None
