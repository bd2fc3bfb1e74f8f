"""The routes that apps call."""

from django.urls import path, re_path

from inference_site.api import (
    batches,
    catalog,
    count_tokens,
    files,
    generation,
    health,
    responses,
    stored,
    stored_chats,
    tokens,
)
from inference_site.api.schema import views as schema
from inference_site.protocols.messages.protocol import COUNT_TOKENS
from inference_site.protocols.table import POST_ROUTES

REQUEST = r"^v1/requests/(?P<request_id>[\w-]+)"
RESPONSE = r"^v1/responses/(?P<response_id>[\w-]+)"
CHAT = r"^v1/chat/completions/(?P<completion_id>[\w-]+)"
FILE = r"^v1/files/(?P<file_id>[\w-]+)"
BATCH = r"^v1/batches/(?P<batch_id>[\w-]+)"
VIEWS = {"chat": stored_chats.Chats}  # of the protocols whose route has more than a POST

urlpatterns = [
    *(
        path(route[1:], VIEWS.get(protocol.kind, generation.Generation).as_view(protocol=protocol))
        for route, protocol in POST_ROUTES.items()
    ),
    path(COUNT_TOKENS.path[1:], count_tokens.CountTokens.as_view(protocol=COUNT_TOKENS)),
    path("v1/models", catalog.ModelList.as_view()),
    path("v1/models/<path:name>", catalog.ModelDetail.as_view()),
    path("v1/requests", stored.RequestList.as_view()),
    re_path(rf"{REQUEST}\Z", stored.RequestDetail.as_view()),
    re_path(rf"{REQUEST}/cancel\Z", stored.RequestCancel.as_view()),
    re_path(r"^v1/media/(?P<digest>\w+)\Z", stored.MediaContent.as_view()),
    re_path(rf"{RESPONSE}\Z", responses.ResponseDetail.as_view()),
    re_path(rf"{RESPONSE}/cancel\Z", responses.ResponseCancel.as_view()),
    re_path(rf"{RESPONSE}/input_items\Z", responses.ResponseInputItems.as_view()),
    re_path(rf"{CHAT}\Z", stored_chats.ChatDetail.as_view()),
    re_path(rf"{CHAT}/messages\Z", stored_chats.ChatMessages.as_view()),
    path("v1/files", files.FileList.as_view()),
    re_path(rf"{FILE}\Z", files.FileDetail.as_view()),
    re_path(rf"{FILE}/content\Z", files.FileContent.as_view()),
    path("v1/batches", batches.BatchList.as_view()),
    re_path(rf"{BATCH}\Z", batches.BatchDetail.as_view()),
    re_path(rf"{BATCH}/cancel\Z", batches.BatchCancel.as_view()),
    path("tokenize", tokens.TokenizerView.as_view(parse=tokens.parse_tokenize)),
    path("detokenize", tokens.TokenizerView.as_view(parse=tokens.parse_detokenize)),
    path("tokenizer_info", tokens.TokenizerInfoView.as_view()),
    path("openapi.json", schema.schema),
    path("docs", schema.page),
    path("ready", health.ready),
]
