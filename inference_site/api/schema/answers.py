"""What we send. Every field is listed."""

from inference_site.api.batches import ENDINGS
from inference_site.api.schema.shapes import (
    COUNT,
    FLAG,
    NULL,
    NUMBER,
    OBJECT,
    TEXT,
    Schema,
    array,
    either,
    integer,
    mapping,
    maybe,
    noted,
    one_of,
    ref,
    sent,
)
from inference_site.batches.models import ENDPOINTS, Stage
from inference_site.files.models import Purpose
from inference_site.jobs.models import Status

SECONDS = noted(COUNT, "Unix time.")
REASON = noted(one_of("stop", "length", "tool_calls", "abort", "error"), "The last two are only in stored requests.")
CANDIDATE = {"token": TEXT, "logprob": NUMBER, "bytes": array(integer(0, 255))}
THINKING = {"reasoning": TEXT, "reasoning_content": noted(TEXT, "The same as reasoning.")}
SCORES = {"prompt_logprobs": ref("PromptLogprobs")}
ASSISTANT = one_of("assistant")


def _choice(logprobs: str, reason: Schema, **content: Schema) -> Schema:
    ending = {"finish_reason": reason, "stop_reason": either(TEXT, COUNT, NULL)}
    return sent(SCORES, index=COUNT, **content, logprobs=maybe(ref(logprobs)), **ending)


def _answer(kind: str, choice: Schema, *, chunk: bool = False, **more: Schema) -> Schema:
    head = {"id": TEXT, "object": one_of(kind), "created": SECONDS, "model": TEXT}
    usage = maybe(ref("Usage")) if chunk else ref("Usage")
    return sent([*more, "usage"] if chunk else more, **head, choices=array(choice), **more, usage=usage)


def _page(item: str) -> Schema:
    return sent(object=one_of("list"), data=array(ref(item)), has_more=FLAG, first_id=maybe(TEXT), last_id=maybe(TEXT))


MESSAGE = sent(
    [*THINKING, "tool_calls"],
    role=ASSISTANT,
    content=maybe(TEXT),
    refusal=NULL,
    **THINKING,
    tool_calls=array(sent(id=TEXT, type=one_of("function"), function=sent(name=TEXT, arguments=TEXT))),
)
CALL_PIECE = sent(
    ["id", "type"], index=COUNT, id=TEXT, type=one_of("function"), function=sent(["name"], name=TEXT, arguments=TEXT)
)
DELTA = sent(
    ["role", "content", *THINKING, "tool_calls"], role=ASSISTANT, content=TEXT, **THINKING, tool_calls=array(CALL_PIECE)
)

ANSWERS = {
    "Failure": sent(message=TEXT, type=TEXT, param=noted(maybe(TEXT), "The field to change."), code=TEXT),
    "Error": sent(error=ref("Failure")),
    "Usage": sent(
        ["prompt_tokens_details", "completion_tokens_details"],
        prompt_tokens=COUNT,
        completion_tokens=COUNT,
        total_tokens=COUNT,
        prompt_tokens_details=sent(cached_tokens=COUNT),
        completion_tokens_details=sent(reasoning_tokens=COUNT),
    ),
    "ChatLogprobs": sent(content=array(sent(**CANDIDATE, top_logprobs=array(sent(**CANDIDATE))))),
    "CompletionLogprobs": sent(
        tokens=array(TEXT),
        token_logprobs=array(maybe(NUMBER)),
        top_logprobs=array(maybe(mapping(NUMBER))),
        text_offset=array(COUNT),
    ),
    "PromptLogprobs": noted(
        array(maybe(mapping(sent(logprob=NUMBER, rank=COUNT, decoded_token=TEXT)))),
        "For each token of the prompt but the first, by token id.",
    ),
    "ChatCompletion": _answer(
        "chat.completion", _choice("ChatLogprobs", REASON, message=MESSAGE), chunk=False, **SCORES
    ),
    "ChatCompletionChunk": _answer(
        "chat.completion.chunk", _choice("ChatLogprobs", maybe(REASON), delta=DELTA), chunk=True, **SCORES
    ),
    "Completion": _answer("text_completion", _choice("CompletionLogprobs", REASON, text=TEXT, **SCORES)),
    "CompletionChunk": _answer(
        "text_completion", _choice("CompletionLogprobs", maybe(REASON), text=TEXT, **SCORES), chunk=True
    ),
    "Tokens": sent(count=COUNT, max_model_len=COUNT, tokens=array(COUNT), token_strs=maybe(array(TEXT))),
    "Text": sent(prompt=TEXT),
    "Model": sent(
        id=TEXT,
        object=one_of("model"),
        created=SECONDS,
        owned_by=TEXT,
        ready=FLAG,
        max_model_len=maybe(COUNT),
        input_modalities=maybe(array(one_of("text", "image", "video"))),
        media_limits=maybe(mapping(COUNT)),
    ),
    "ModelList": sent(object=one_of("list"), data=array(ref("Model"))),
    "Request": sent(
        id=TEXT,
        object=one_of("request"),
        model=TEXT,
        status=one_of(*Status.values),
        batch_id=maybe(TEXT),
        custom_id=maybe(TEXT),
        request=maybe(OBJECT),
        response=either(ref("ChatCompletion"), ref("Completion"), NULL),
        error=maybe(ref("Failure")),
        usage=ref("Usage"),
        ignored_fields=array(TEXT),
        seeds=array({"type": "integer"}),
        attempts=COUNT,
        created_at=NUMBER,
        **{f"{moment}_at": maybe(NUMBER) for moment in ("started", "first_token", "finished")},
    ),
    "RequestList": _page("Request"),
    "File": sent(
        id=TEXT,
        object=one_of("file"),
        bytes=COUNT,
        created_at=SECONDS,
        expires_at=SECONDS,
        filename=TEXT,
        purpose=one_of(*Purpose.values),
        status=one_of("processed"),
        status_details=NULL,
    ),
    "FileList": _page("File"),
    "Batch": sent(
        id=TEXT,
        object=one_of("batch"),
        status=one_of(*Stage.values),
        endpoint=one_of(*ENDPOINTS),
        model=maybe(TEXT),
        completion_window=TEXT,
        input_file_id=TEXT,
        output_file_id=maybe(TEXT),
        error_file_id=maybe(TEXT),
        errors=maybe(
            sent(object=one_of("list"), data=array(sent(code=TEXT, message=TEXT, line=maybe(COUNT), param=maybe(TEXT))))
        ),
        request_counts=sent(total=COUNT, completed=COUNT, failed=COUNT),
        usage=maybe(
            sent(
                input_tokens=COUNT,
                input_tokens_details=sent(cached_tokens=COUNT),
                output_tokens=COUNT,
                output_tokens_details=sent(reasoning_tokens=COUNT),
                total_tokens=COUNT,
            )
        ),
        metadata=maybe(mapping(TEXT)),
        created_at=SECONDS,
        expires_at=SECONDS,
        **{f"{stage}_at": maybe(SECONDS) for stage in ("in_progress", "finalizing", "cancelling", *ENDINGS)},
    ),
    "BatchList": _page("Batch"),
    "Deleted": sent(id=TEXT, object=one_of("request.deleted", "file"), deleted=FLAG),
    "Health": sent(status=one_of("ok", "ready")),
}
