"""A tiny protocol that shares no field, struct or error shape with OpenAI's. `test_new_protocol.py` installs it."""

from msgspec import Struct, json

from engine.types import SamplingParams
from inference_site.jobs.spec import RawText, RequestSpec
from inference_site.protocols.base import ApiProtocol, ParsedRequest
from inference_site.protocols.fields import Body, ignored_fields, read_fields


class NoteRequest(Body):
    writer: str
    topic: str
    live: bool = False


class Note(Struct, forbid_unknown_fields=True):
    ref: str
    words: str


class NoteEvent(Struct, forbid_unknown_fields=True):
    more: str


class NoteFault(Struct, forbid_unknown_fields=True):
    fault: str


def parse(values, history=None):
    body = read_fields(NoteRequest, values)
    return ParsedRequest(
        body=values,
        spec=RequestSpec(sources=[RawText(body.topic, True)], params=SamplingParams(), prompt_field="topic"),
        model_name=body.writer,
        stream=body.live,
        store=True,
        background=False,
        ignored_fields=ignored_fields(body, values),
    )


def event(content):
    return b"data: " + json.encode(content) + b"\n\n"


class NoteStream:
    def __init__(self, request):
        pass

    def start(self, prompt_tokens):
        return b""

    def add(self, delta, prompt_tokens):
        return event(NoteEvent(delta.added.text))

    def end(self, result):
        return b""

    def fail(self, failure):
        return event(NoteFault(failure.code))


PROTOCOL = ApiProtocol(
    kind="note",
    path="/v1/notes",
    id_prefix="note_24",  # which Django's admin would unquote to "note$", as it would some ids that begin "msg_"
    parse=parse,
    render=lambda request: Note(request.id, request.output[0].text),
    stream=NoteStream,
    error=lambda failure: NoteFault(failure.code),
    summary="Write a note",
    example={"writer": "a model's name", "topic": "rivers"},
    body_type=NoteRequest,
    response_type=Note,
    event_type=NoteEvent,
    error_type=NoteFault,
)
