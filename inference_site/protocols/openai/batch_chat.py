"""vLLM's chat with several conversations, which are answered in one request, and share every other field."""

import dataclasses
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from engine.types import InvalidRequest, Validator
from engine.validation import MAX_MESSAGES, media_parts
from inference_site.jobs.models import Request
from inference_site.jobs.spec import as_sent
from inference_site.protocols.base import Json, ParsedRequest
from inference_site.protocols.fields import Body, Unsupported, UnsupportedFlag, UnsupportedList, read_fields
from inference_site.protocols.history import NO_HISTORY, History
from inference_site.protocols.openai import chat
from inference_site.protocols.openai.conversation import Message, read_conversation
from inference_site.protocols.openai.sampling import MAX_TOTAL_CHOICES, check_totals

MAX_REPEATED_BYTES = 2**23  # conversations times the template's settings, which are stored with each

_check = Validator(InvalidRequest)


class _OneChat(Body):
    messages: Annotated[list[Message], Meta(min_length=1)]


class BatchChatRequest(chat.ChatRequest, kw_only=True):
    """Conversations of text to answer, and how. Choices are numbered conversation by conversation."""

    messages: Annotated[list[list[Message]], Meta(min_length=1, max_length=MAX_TOTAL_CHOICES)]  # type: ignore[assignment]
    # These have one place in an answer, or a grammar that is checked for one prompt.
    tools: UnsupportedList = None
    stream: UnsupportedFlag = None
    prompt_logprobs: Unsupported = None
    return_prompt_text: UnsupportedFlag = None


def parse(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    read_fields(BatchChatRequest, values | {"messages": [[]]})  # for the fields that only a single chat may have
    given = values.get("messages")
    if not isinstance(given, list) or not given or not all(isinstance(one, list) for one in given):
        _check.refuse("messages", given, "a list of conversations, each a list of messages")
    if len(given) > MAX_TOTAL_CHOICES or sum(map(len, given)) > MAX_MESSAGES:
        message = f"messages must have at most {MAX_TOTAL_CHOICES} conversations, and {MAX_MESSAGES} messages in all."
        raise InvalidRequest(f"{message} Split the request, or send it to /v1/batches.", "messages")
    first = chat.parse(values | {"messages": [{"role": "user", "content": ""}]})
    shared = first.spec.conversation
    assert shared is not None
    check_totals(len(given), first.spec.params)
    if len(given) * len(msgspec.json.encode(shared)) > MAX_REPEATED_BYTES:
        message = f"Conversations times the size of chat_template_kwargs must be at most {MAX_REPEATED_BYTES} bytes."
        raise InvalidRequest(f"{message} Split the request.", "chat_template_kwargs")
    sources = [
        replace(shared, messages=_read_messages(one, f"messages[{index}]", continued=shared.continue_final_message))
        for index, one in enumerate(given)
    ]
    return replace(first, body=values, spec=replace(first.spec, sources=sources))


def _read_messages(given: list[Any], field: str, *, continued: bool) -> list[Json]:
    """Returns one conversation's messages, checked as a chat's are. `field` is its place in the body."""
    try:
        _, conversation = read_conversation(_OneChat, {"messages": given, "continue_final_message": continued})
        if part := next(media_parts(conversation.messages), None):
            message = f"{part.field} isn't text. Send pictures and clips to /v1/chat/completions, or to /v1/batches."
            raise InvalidRequest(message, part.field, "unsupported_parameter")
    except InvalidRequest as error:
        raise as_sent(error, {"messages": field}) from error
    return conversation.messages


def render(request: Request) -> chat.ChatCompletion:
    return replace(chat.render(request), prompt_token_ids=None)  # which would be the first conversation's alone


PROTOCOL = dataclasses.replace(
    chat.PROTOCOL,
    kind="batch_chat",
    path="/v1/chat/completions/batch",
    parse=parse,
    render=render,
    media=None,
    operation_id="createBatchChatCompletion",
    summary="Answer several conversations",
    example=chat.PROTOCOL.example | {"messages": [chat.PROTOCOL.example["messages"]]},
    body_type=BatchChatRequest,
)
