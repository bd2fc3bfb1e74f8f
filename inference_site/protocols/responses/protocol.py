"""Parses the body of `POST /v1/responses`, and declares the protocol."""

from typing import Any

from msgspec.structs import replace

from engine.types import InvalidRequest
from inference_site.protocols import rendering
from inference_site.protocols.base import ApiProtocol, Json, MediaFields, ParsedRequest
from inference_site.protocols.fields import ignored_fields
from inference_site.protocols.history import NO_HISTORY, History
from inference_site.protocols.responses import parts, segments
from inference_site.protocols.responses.body import AS_IN_A_CHAT, MAX_ITEMS, ResponseRequest, TextOptions, read_object
from inference_site.protocols.responses.inputs import InputReader
from inference_site.protocols.responses.output import RepeatedFields, ResponseObject, render
from inference_site.protocols.responses.stream import ResponseEvent, ResponseStream
from inference_site.protocols.responses.tools import Toolbox
from inference_site.protocols.translation import Translation

LOGPROBS = "message.output_text.logprobs"


def parse(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    body = read_object(ResponseRequest, values, "", "input", "tools")
    if body.background and not body.store:
        raise InvalidRequest("A background response is fetched later, so it needs store to be true.", "background")
    chat, toolbox = Translation("input"), Toolbox()
    toolbox.declare(body.tools)
    reader = _read_input(body, chat, toolbox, history)
    toolbox.write(chat, body.tool_choice)
    _set_options(chat, body, values)
    ignored = [*ignored_fields(body, values), *toolbox.ignored, *reader.ignored]
    reply = _repeated_fields(body, values) | toolbox.reply_fields
    parsed = chat.parse(values, ignored, keeps_steps=True, drops_turns=body.truncation == "auto", reply_fields=reply)
    return replace(parsed, background=body.background)


def _read_input(body: ResponseRequest, chat: Translation, toolbox: Toolbox, history: History) -> InputReader:
    reader = InputReader(chat, toolbox, history)
    if body.instructions:
        chat.add_message({"role": "system", "content": body.instructions}, "instructions")
    if body.previous_response_id:
        reader.add_previous(body.previous_response_id)
    if isinstance(body.input, str):
        chat.add_message({"role": "user", "content": body.input}, "input")
    elif len(body.input or ()) > MAX_ITEMS:
        raise InvalidRequest(f"input must have at most {MAX_ITEMS} items.", "input")
    else:
        reader.add_items(body.input or [])
    if not chat.messages:
        raise InvalidRequest("input must be text, or a list of items with at least one message.", "input")
    chat.set("continue_final_message", reader.continues, "input")
    return reader


def _set_options(chat: Translation, body: ResponseRequest, values: Json) -> None:
    """Sets the chat's other fields. Where both spellings of one are given, that of Responses wins."""
    for name in AS_IN_A_CHAT:
        chat.set(name, values.get(name))
    chat.set("logprobs", bool(body.top_logprobs) or LOGPROBS in (body.include or ()))
    if body.max_output_tokens is not None or body.max_tokens is None:
        chat.set("max_tokens", body.max_output_tokens, "max_output_tokens")
    if body.reasoning and body.reasoning.effort:
        chat.set("reasoning_effort", body.reasoning.effort, "reasoning.effort")
    text = body.text or TextOptions()
    chat.set("verbosity", text.verbosity, "text.verbosity")
    if text.format:
        if text.format.type == "json_schema" and text.format.schema is None:
            raise InvalidRequest("text.format.schema must be a JSON schema.", "text.format.schema")
        described = {"json_schema": {"schema": text.format.schema}} if text.format.type == "json_schema" else {}
        chat.set("response_format", {"type": text.format.type, **described}, "text.format")
        chat.names["response_format.json_schema"] = "text.format"
    chat.names["truncate_prompt_tokens"] = "truncation"


def _repeated_fields(body: ResponseRequest, values: Json) -> Json:
    """Returns what the response repeats of its request: numbers as they were read, and objects as they were sent."""
    repeated: dict[str, Any] = {}
    for name in RepeatedFields.__struct_fields__:
        if (sent := values.get(name)) is not None:
            repeated[name] = sent if isinstance(sent, dict | list) else getattr(body, name, sent)
    return repeated | {"text": {"format": {"type": "text"}} | repeated.get("text", {})}


PROTOCOL = ApiProtocol(
    kind=segments.KIND,
    path="/v1/responses",
    id_prefix=segments.ID_PREFIX,
    parse=parse,
    render=render,
    stream=ResponseStream,
    error=rendering.render_error,
    media=MediaFields(file_ids=parts.file_ids, replace=parts.replace_media),
    has_status=True,
    summary="Respond to text or to a list of items",
    example={"model": "a name from /v1/models", "input": "Name three rivers.", "max_output_tokens": 64},
    body_type=ResponseRequest,
    response_type=ResponseObject,
    event_type=ResponseEvent,
    error_type=rendering.Error,
)
