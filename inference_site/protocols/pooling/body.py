"""The fields that all pooling routes share, and how they become a request spec."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from engine.types import MAX_POOLING_INPUTS, PRIORITIES, InvalidRequest, PoolingParams
from inference_site.jobs.pooling import PoolingRequestSpec
from inference_site.jobs.spec import RequestSpec
from inference_site.protocols.base import Json, ParsedRequest
from inference_site.protocols.fields import (
    Body,
    Unsupported,
    UnsupportedFlag,
    UnsupportedObject,
    about,
    ignored_fields,
    only,
)
from inference_site.protocols.openai.sampling import KeptTokens, ModelName, TokenId
from inference_site.protocols.rendering import ApiObject, Count, Response, UnixTime

MAX_CHARACTERS = 2**25  # of a request, where a query counts once for each of its documents
A_MODEL = "a name from /v1/models"
DROPPED_SIDES = {True: "right", "END": "right", "START": "left"}  # by the value of `truncate`
IDS_ARE_AMBIGUOUS = (
    "input holds token ids, which mean something only with this model's own tokenizer, and some clients send "
    "tiktoken's. Send text: in LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False. If the ids are this "
    "model's, set add_special_tokens: true to add tokens such as [CLS] and [SEP], or false if the ids have them."
)

TokenIds = Annotated[list[TokenId], Meta(min_length=1)]


class PoolingBody(Body, kw_only=True):
    """The base of the body of every pooling route."""

    model: ModelName | None = None
    use_activation: (
        Annotated[bool, about("False gives raw vectors or logits, with no normalizing, sigmoid or softmax.")] | None
    ) = None
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Annotated[Literal["left", "right"], about("The side that is dropped.")] | None = None
    truncate: Annotated[
        bool | Literal["NONE", "START", "END"], about("As Jina and Cohere spell a truncate_prompt_tokens of -1.")
    ] = False
    priority: Annotated[
        int, about("Among this key's waiting requests, a lower one starts earlier.", ge=PRIORITIES[0], le=PRIORITIES[1])
    ] = 0
    store: Annotated[bool, about("False erases the content once it is delivered.")] = True
    background: Annotated[bool, about("Return the stored request at once, to be polled.")] = False

    messages: Annotated[Any, only(instead="This route takes text. Chats go to /v1/chat/completions.")] = None
    normalize: Annotated[Any, only(instead="Use use_activation instead.")] = None
    normalized: Annotated[Any, only(instead="Use use_activation instead.")] = None
    raw_scores: Annotated[Any, only(False, instead="For logits, set use_activation to false.")] = None
    truncation_direction: Annotated[Any, only("right", "Right", instead="Use truncation_side instead.")] = None
    padding: Annotated[Any, only("do_not_pad")] = None
    stream: UnsupportedFlag = None
    chat_template: Unsupported = None
    mm_processor_kwargs: UnsupportedObject = None
    media_io_kwargs: UnsupportedObject = None


class InputBody(PoolingBody, kw_only=True):
    """The base of the bodies whose inputs stand alone. The input is text, a list of token ids, or a list of either."""

    input: str | Annotated[list[TokenId | str | TokenIds], Meta(min_length=1)]
    add_special_tokens: (
        Annotated[bool, about("Add the tokenizer's own, such as [CLS]. Token ids are refused unless it is set.")] | None
    ) = None
    prompt_name: Annotated[str, about("One of the model's prompts, such as query.", max_length=256)] | None = None
    input_type: Annotated[str, about("Another name for prompt_name.", max_length=256)] | None = None
    task: Annotated[Any, only("embed", "classify", instead="Use prompt_name to pick a prompt.")] = None
    instruction: Annotated[Any, only("", instead="Use prompt_name, or begin each input with it.")] = None
    chat_template_kwargs: UnsupportedObject = None


class PoolingUsage(Response):
    prompt_tokens: Count
    total_tokens: Count
    completion_tokens: Literal[0] = 0


class PoolingAnswer(ApiObject):
    """The fields that begin the answer of every pooling route."""

    id: str
    created: UnixTime
    model: str
    usage: PoolingUsage

    @classmethod
    def of(cls, request: Any, items: list[Any]) -> Any:
        usage = PoolingUsage(request.prompt_tokens, request.prompt_tokens)
        return cls(request.id, int(request.created_at.timestamp()), request.model_name, usage, items)  # type: ignore[call-arg]


def refuse_chat(values: Json) -> None:
    """Tells the sender of a chat where it belongs, before a missing field would be blamed."""
    given = values.get("input")
    in_input = isinstance(given, list) and any(isinstance(one, dict) and "role" in one for one in given[:1])
    if in_input or values.get("messages") is not None:
        field = "input" if in_input else "messages"
        message = f"{field} holds a chat, and this route takes plain text. Chats go to /v1/chat/completions."
        raise InvalidRequest(message, field, "unsupported_parameter")


def read_inputs(
    task: Literal["embed", "classify"], body: InputBody, dimensions: int | None = None
) -> PoolingRequestSpec:
    """Returns what a body asks of inputs that stand alone."""
    kinds = {str} if isinstance(body.input, str) else set(map(type, body.input))
    if len(kinds) > 1:
        raise InvalidRequest("input must be all text or all token ids, not a mix.", "input")
    if kinds != {str} and body.add_special_tokens is None:
        raise InvalidRequest(IDS_ARE_AMBIGUOUS, "input")
    name = body.input_type if body.prompt_name is None else body.prompt_name
    if body.input_type not in (None, name):
        raise InvalidRequest("input_type is another name for prompt_name. Send only one of them.", "input_type")
    if name is not None and kinds != {str}:
        raise InvalidRequest("A prompt can be put only before text, and input holds token ids.", "prompt_name")
    inputs: Any = [body.input] if isinstance(body.input, str) or kinds == {int} else body.input
    params = PoolingParams(dimensions=dimensions, use_activation=body.use_activation)
    return PoolingRequestSpec(
        task=task, inputs=inputs, params=params, prompt_name=name, add_special_tokens=body.add_special_tokens
    )


def parse_pooling(
    body: PoolingBody, values: Json, pooling: PoolingRequestSpec, field: str, **spec_fields: Any
) -> ParsedRequest:
    """Makes the checks that span several fields, and builds the spec. `field` is the client's name for the inputs."""
    if (count := len(pooling.inputs)) > MAX_POOLING_INPUTS:
        message = f"{field} has {count} items, and the limit is {MAX_POOLING_INPUTS}. Split the request."
        raise InvalidRequest(message, field)
    if (size := pooling.size) > MAX_CHARACTERS:
        message = f"With the query counted once for each, {field} has {size} characters. The limit is {MAX_CHARACTERS}."
        raise InvalidRequest(f"{message} Split the request.", field)
    if body.truncate_prompt_tokens == 0:
        raise InvalidRequest("truncate_prompt_tokens must keep at least one token, or be -1.", "truncate_prompt_tokens")
    if body.background and not body.store:
        raise InvalidRequest("A background request is fetched later, so it must be stored.", "background")
    side = DROPPED_SIDES.get(body.truncate)
    spec = RequestSpec(
        pooling=pooling,
        truncate_prompt_tokens=body.truncate_prompt_tokens or (-1 if side else None),
        truncation_side=body.truncation_side or side,
        prompt_field=field,
        **spec_fields,
    )
    return ParsedRequest(
        body=values,
        spec=spec,
        model_name=body.model or "",
        stream=False,
        store=body.store,
        background=body.background,
        priority=body.priority,
        ignored_fields=ignored_fields(body, values),
    )
