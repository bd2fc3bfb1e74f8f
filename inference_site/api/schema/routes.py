"""The routes that apps call, each with what it takes and gives. The operator's routes are not among them.

Where a schema belongs there stands a Python type, which `views.document` turns into one.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta

from inference_site.api import catalog, files, tokens
from inference_site.api.batches import BatchObject, BatchRequest
from inference_site.api.generation import MAX_IDEMPOTENCY_KEY_LENGTH
from inference_site.api.health import Health
from inference_site.api.http.pages import Deleted, Page
from inference_site.api.responses import ItemPage
from inference_site.files.models import Purpose
from inference_site.jobs.messaging.rpc import DetokenizeResponse, TokenizeResponse, TokenizerInfo
from inference_site.protocols.base import ApiProtocol, Json
from inference_site.protocols.messages.protocol import COUNT_TOKENS as COUNT
from inference_site.protocols.openai.stored_chats import StoredChatCompletion, StoredChatUpdate, StoredMessage
from inference_site.protocols.rendering import Error
from inference_site.protocols.stored import RequestObject
from inference_site.protocols.table import ENDPOINTS, GENERATION, POOLING

JSON = "application/json"
HEADERS = {"X-Request-Id": {"required": True, "schema": str, "description": "A completion's is its own id."}}
RATE_FACTS = {"limit": "that limit", "remaining": "what is left", "reset": "when all is back, as in 1.5s"}
RATE_LIMITS = {
    f"x-ratelimit-{fact}-{what}": {"schema": str, "description": f"If the key has a limit on {what} a minute: {note}."}
    for what in ("requests", "tokens")
    for fact, note in RATE_FACTS.items()
}
WAITS = {
    "Retry-After": {"schema": str, "description": "Seconds. Absent when the key's monthly budget is spent."},
    "retry-after-ms": {"schema": str, "description": "The same in milliseconds, at one of the key's rate limits."},
}
FAILURES = {
    "4XX": "The caller's mistake, or a limit. A 429 has Retry-After, unless the key's monthly budget is spent.",
    "5XX": "Our trouble. A 503 has Retry-After.",
}
DOWNLOAD = {"*/*": {"schema": {"type": "string", "format": "binary"}}}
FORM = {"multipart/form-data": {"schema": files.FileUpload, "encoding": {"expires_after": {"style": "deepObject"}}}}
PAGE: Json = {"after": str, "limit": Annotated[int, Meta(ge=1, le=100)]}
ORDER: Json = {"order": Literal["asc", "desc"]}
FILE_PAGE = PAGE | ORDER | {"purpose": Purpose, "limit": Annotated[int, Meta(ge=1, le=files.PAGE)]}


def _json(schema: Any, **example: Any) -> Json:
    shown = {"example": example} if example else {}
    return {JSON: {"schema": schema, **shown}}


def _response(description: str, content: Json, headers: Json | None = None) -> Json:
    return {"description": description, "headers": HEADERS | (headers or {}), "content": content}


def _operation(
    name: str, summary: str, gives: Any, takes: Json | None = None, query: Json | None = None, error: Any = Error
) -> Json:
    """Describes one method of a route. `gives` is a JSON response's type, or else the content by media type."""
    parameters = [{"name": field, "in": "query", "schema": kind} for field, kind in (query or {}).items()]
    body = {"requestBody": {"required": True, "content": takes}} if takes else {}
    responses = {"200": _response("Done.", gives if isinstance(gives, dict) else _json(gives))}
    responses |= {status: _response(description, _json(error)) for status, description in FAILURES.items()}
    return {"operationId": name, "summary": summary, "parameters": parameters, **body, "responses": responses}


def _answer(protocol: ApiProtocol) -> Json:
    """Returns the content of a protocol's answer, whole or as a stream."""
    if protocol.stream is None:
        return _json(protocol.response_type)
    data = {
        "type": "string",
        "contentMediaType": JSON,
        "contentSchema": {"anyOf": [protocol.event_type, protocol.error_type]},
    }
    marker = [{"const": protocol.end_marker}] if protocol.end_marker else []
    stream = {"text/event-stream": {"schema": {"properties": {"data": {"anyOf": [*marker, data]}}}}}
    return _json(protocol.response_type) | stream


def _generation(protocol: ApiProtocol) -> Json:
    name = protocol.operation_id or f"create{protocol.response_type.__name__}"
    takes = _json(protocol.body_type, **protocol.example)
    operation = _operation(name, protocol.summary, protocol.response_type, takes, error=protocol.error_type)
    once = Annotated[str, Meta(max_length=MAX_IDEMPOTENCY_KEY_LENGTH)]
    operation["parameters"] = [{"name": "Idempotency-Key", "in": "header", "schema": once}]
    events = "The whole answer, or a stream of events. One that fails ends with an error."
    operation["responses"] |= {
        "200": _response(events if protocol.stream else "The answer.", _answer(protocol), RATE_LIMITS),
        "429": _response("A limit of the key's, or a full queue.", _json(protocol.error_type), RATE_LIMITS | WAITS),
    }
    if "background" in protocol.body_type.__struct_fields__ and not protocol.has_status:
        operation["responses"]["202"] = _response(
            "With `background`: the stored request, to be polled.", _json(RequestObject), RATE_LIMITS
        )
    return operation


def _routes(protocols: list[ApiProtocol]) -> Json:
    """Describes the POST of each protocol, at each of its paths."""
    routes = {}
    for protocol in protocols:
        routes[f"POST {protocol.path}"] = operation = _generation(protocol)
        for path in protocol.other_paths:
            name = f"{operation['operationId']}At{path.title().replace('/', '')}"
            routes[f"POST {path}"] = operation | {"operationId": name, "summary": f"The same as {protocol.path}"}
    return routes


A_MODEL = "a name from /v1/models"
TOKENIZE = _json({"anyOf": [tokens.TokenizeTextRequest, tokens.TokenizeChatRequest]}, model=A_MODEL, prompt="Hello")
DETOKENIZE = _json(tokens.DetokenizeRequest, model=A_MODEL, tokens=[100, 200])
RESPONSE, RESPONSES = "/v1/responses/{response_id}", ENDPOINTS["/v1/responses"]
RESUME: Json = {"stream": bool, "starting_after": Annotated[int, Meta(ge=0, le=2**53)]}
CHAT = "/v1/chat/completions/{completion_id}"
ORDERED_PAGE = PAGE | {"order": Literal["asc", "desc"]}
BY_METADATA = {"name": "metadata", "in": "query", "style": "deepObject", "explode": True, "schema": dict[str, str]}
LIST_CHATS = _operation(
    "listChatCompletions", "List this key's chats", Page[StoredChatCompletion], query=ORDERED_PAGE | {"model": str}
)
NO_KEY: Json = {"security": []}

ROUTES = {  # by tag
    "Generation": _routes(GENERATION),
    "Embeddings and reranking": _routes(POOLING),
    "Responses": {
        f"GET {RESPONSE}": _operation("retrieveResponse", "Get a response", _answer(RESPONSES), query=RESUME),
        f"DELETE {RESPONSE}": _operation("deleteResponse", "Stop and remove a response", Deleted),
        f"POST {RESPONSE}/cancel": _operation("cancelResponse", "Stop a response", RESPONSES.response_type),
        f"GET {RESPONSE}/input_items": _operation("listInputItems", "List its input", ItemPage, query=PAGE | ORDER),
    },
    "Tokens": {
        "POST /tokenize": _operation("tokenize", "Text or a chat to ids", TokenizeResponse, TOKENIZE),
        "GET /tokenizer_info": _operation("tokenizerInfo", "Describe a tokenizer", TokenizerInfo, query={"model": str}),
        "POST /detokenize": _operation("detokenize", "Ids to text", DetokenizeResponse, DETOKENIZE),
        f"POST {COUNT.path}": _operation(
            "countTokens",
            COUNT.summary,
            COUNT.response_type,
            _json(COUNT.body_type, **COUNT.example),
            error=COUNT.error_type,
        ),
    },
    "Models": {
        "GET /v1/models": _operation("listModels", "List the models", catalog.ModelPage),
        "GET /v1/models/{name}": _operation("retrieveModel", "Get a model", catalog.ModelObject),
    },
    "Requests": {
        "GET /v1/requests": _operation("listRequests", "List this key's requests", Page[RequestObject], query=PAGE),
        "GET /v1/requests/{request_id}": _operation("retrieveRequest", "Get a request", RequestObject),
        "DELETE /v1/requests/{request_id}": _operation("deleteRequest", "Stop and remove a request", Deleted),
        "POST /v1/requests/{request_id}/cancel": _operation("cancelRequest", "Stop a request", RequestObject),
        "GET /v1/media/{digest}": _operation("downloadMedia", "Download a request's picture or clip", DOWNLOAD),
    },
    "Stored chats": {
        "GET /v1/chat/completions": LIST_CHATS | {"parameters": [*LIST_CHATS["parameters"], BY_METADATA]},
        f"GET {CHAT}": _operation("retrieveChatCompletion", "Get a chat's answer", StoredChatCompletion),
        f"POST {CHAT}": _operation(
            "updateChatCompletion", "Replace a chat's metadata", StoredChatCompletion, _json(StoredChatUpdate)
        ),
        f"DELETE {CHAT}": _operation("deleteChatCompletion", "Stop and remove a chat", Deleted),
        f"GET {CHAT}/messages": _operation(
            "listChatMessages", "List a chat's messages", Page[StoredMessage], query=ORDERED_PAGE
        ),
    },
    "Files": {
        "GET /v1/files": _operation("listFiles", "List this key's files", Page[files.FileObject], query=FILE_PAGE),
        "POST /v1/files": _operation("createFile", "Upload a file", files.FileObject, FORM),
        "GET /v1/files/{file_id}": _operation("retrieveFile", "Get a file's details", files.FileObject),
        "DELETE /v1/files/{file_id}": _operation("deleteFile", "Remove a file", Deleted),
        "GET /v1/files/{file_id}/content": _operation("downloadFile", "Download a file", DOWNLOAD),
    },
    "Batches": {
        "GET /v1/batches": _operation("listBatches", "List this key's batches", Page[BatchObject], query=PAGE),
        "POST /v1/batches": _operation("createBatch", "Run a file of requests", BatchObject, _json(BatchRequest)),
        "GET /v1/batches/{batch_id}": _operation("retrieveBatch", "Get a batch", BatchObject),
        "POST /v1/batches/{batch_id}/cancel": _operation("cancelBatch", "Stop a batch", BatchObject),
    },
    "Probes": {
        "GET /health": _operation("health", "Whether the process answers", Health) | NO_KEY,
        "GET /ready": _operation("ready", "Whether it can serve", Health, query={"model": str}) | NO_KEY,
    },
}
