"""The routes that apps call, each with what it takes and gives. The operator's routes are not among them."""

from collections.abc import Sequence

from inference_site.api import files
from inference_site.api.generation import MAX_IDEMPOTENCY_KEY_LENGTH
from inference_site.api.schema.shapes import TEXT, Schema, either, integer, one_of, ref
from inference_site.files.models import Purpose

JSON = "application/json"
HEADERS = {"X-Request-Id": {"required": True, "schema": TEXT, "description": "A completion's is its own id."}}
RATE_LIMITS = {
    f"x-ratelimit-{fact}-{what}": {"schema": TEXT, "description": f"If the key has a limit on {what} a minute: {note}."}
    for what in ("requests", "tokens")
    for fact, note in {
        "limit": "that limit",
        "remaining": "what is left",
        "reset": "when all is back, as in 1.5s",
    }.items()
}
WAITS = {
    "Retry-After": {"schema": TEXT, "description": "Seconds. Absent when the key's monthly budget is spent."},
    "retry-after-ms": {"schema": TEXT, "description": "The same in milliseconds, at one of the key's rate limits."},
}
FAILURES = {
    "4XX": "The caller's mistake, or a limit. A 429 has Retry-After, unless the key's monthly budget is spent.",
    "5XX": "Our trouble. A 503 has Retry-After.",
}
DOWNLOAD = {"*/*": {"schema": {**TEXT, "format": "binary"}}}


def response(description: str, content: Schema) -> Schema:
    return {"description": description, "headers": HEADERS, "content": content}


def _json(name: str) -> Schema:
    return {JSON: {"schema": ref(name)}}


ERRORS = {status: response(description, _json("Error")) for status, description in FAILURES.items()}


def _operation(
    tag: str, name: str, summary: str, gives: Schema, takes: Schema | None = None, given: Sequence[Schema] = ()
) -> Schema:
    head = {"tags": [tag], "operationId": name, "summary": summary, "parameters": list(given)}
    body = {"requestBody": {"required": True, "content": takes}} if takes else {}
    return {**head, **body, "responses": {"200": response("Done.", gives), **ERRORS}}


def _generation(name: str, summary: str, body: str, answer: str, **example: object) -> Schema:
    event = either(ref(f"{answer}Chunk"), ref("Error"))
    data = either({"const": "[DONE]"}, {**TEXT, "contentMediaType": JSON, "contentSchema": event})
    stream = {"text/event-stream": {"schema": TEXT, "x-event-data": data}}
    once = {"name": "Idempotency-Key", "in": "header", "schema": {**TEXT, "maxLength": MAX_IDEMPOTENCY_KEY_LENGTH}}
    operation = _operation("Generation", name, summary, _json(answer) | stream, _example(body, **example), [once])
    operation["description"] = (
        f"With `stream`, each event's data is a `{answer}Chunk`. The last is `[DONE]` or an `Error`."
    )
    operation["responses"]["202"] = response("With `background`: the stored request, to be polled.", _json("Request"))
    operation["responses"]["429"] = response("A limit of the key's, or a full queue.", _json("Error"))
    for status, more in {"200": RATE_LIMITS, "202": RATE_LIMITS, "429": RATE_LIMITS | WAITS}.items():
        operation["responses"][status]["headers"] = HEADERS | more
    return operation


def _example(name: str, **fields: object) -> Schema:
    return {JSON: {"schema": ref(name), "example": {"model": "a name from /v1/models", **fields}}}


def _query(name: str, schema: Schema = TEXT) -> Schema:
    return {"name": name, "in": "query", "schema": schema}


def _within(name: str, **operations: Schema) -> Schema:
    return {"parameters": [{"name": name, "in": "path", "required": True, "schema": TEXT}], **operations}


def _open(operation: Schema) -> Schema:
    return {**operation, "security": []}


PAGE = [_query("after"), _query("limit", integer(1, 100))]
FILE_PAGE = [
    _query("after"),
    _query("limit", integer(1, files.PAGE)),
    _query("order", one_of("asc", "desc")),
    _query("purpose", one_of(*Purpose.values)),
]
FORM = {"multipart/form-data": {"schema": ref("FileUpload")}}
HELLO = [{"role": "user", "content": "Name three rivers."}]

PATHS = {
    "/v1/chat/completions": {
        "post": _generation(
            "createChatCompletion",
            "Answer a conversation",
            "ChatRequest",
            "ChatCompletion",
            messages=HELLO,
            max_tokens=64,
        )
    },
    "/v1/completions": {
        "post": _generation(
            "createCompletion", "Continue or score text", "CompletionRequest", "Completion", prompt="Once upon a time"
        )
    },
    "/tokenize": {
        "post": _operation(
            "Tokens", "tokenize", "Text or a chat to ids", _json("Tokens"), _example("TokenizeRequest", prompt="Hello")
        )
    },
    "/detokenize": {
        "post": _operation(
            "Tokens", "detokenize", "Ids to text", _json("Text"), _example("DetokenizeRequest", tokens=[100, 200])
        )
    },
    "/v1/models": {"get": _operation("Models", "listModels", "List the models", _json("ModelList"))},
    "/v1/models/{name}": _within("name", get=_operation("Models", "retrieveModel", "Get a model", _json("Model"))),
    "/v1/requests": {
        "get": _operation("Requests", "listRequests", "List this key's requests", _json("RequestList"), given=PAGE)
    },
    "/v1/requests/{request_id}": _within(
        "request_id",
        get=_operation("Requests", "retrieveRequest", "Get a request", _json("Request")),
        delete=_operation("Requests", "deleteRequest", "Stop and remove a request", _json("Deleted")),
    ),
    "/v1/requests/{request_id}/cancel": _within(
        "request_id", post=_operation("Requests", "cancelRequest", "Stop a request", _json("Request"))
    ),
    "/v1/media/{digest}": _within(
        "digest", get=_operation("Requests", "downloadMedia", "Download a request's picture or clip", DOWNLOAD)
    ),
    "/v1/files": {
        "get": _operation("Files", "listFiles", "List this key's files", _json("FileList"), given=FILE_PAGE),
        "post": _operation("Files", "createFile", "Upload a file", _json("File"), FORM),
    },
    "/v1/files/{file_id}": _within(
        "file_id",
        get=_operation("Files", "retrieveFile", "Get a file's details", _json("File")),
        delete=_operation("Files", "deleteFile", "Remove a file", _json("Deleted")),
    ),
    "/v1/files/{file_id}/content": _within(
        "file_id", get=_operation("Files", "downloadFile", "Download a file", DOWNLOAD)
    ),
    "/v1/batches": {
        "get": _operation("Batches", "listBatches", "List this key's batches", _json("BatchList"), given=PAGE),
        "post": _operation("Batches", "createBatch", "Run a file of requests", _json("Batch"), _json("BatchRequest")),
    },
    "/v1/batches/{batch_id}": _within(
        "batch_id", get=_operation("Batches", "retrieveBatch", "Get a batch", _json("Batch"))
    ),
    "/v1/batches/{batch_id}/cancel": _within(
        "batch_id",
        post=_operation("Batches", "cancelBatch", "Stop a batch, and keep its finished rows", _json("Batch")),
    ),
    "/health": {"get": _open(_operation("Probes", "health", "Whether the process answers", _json("Health")))},
    "/ready": {
        "get": _open(_operation("Probes", "ready", "Whether it can serve", _json("Health"), given=[_query("model")]))
    },
}
