"""OpenAI's routes for stored chats. Every query starts from the caller's key, and reads an index in its own order."""

import re
from collections.abc import Sequence
from typing import Any

from asgiref.sync import sync_to_async
from django.db.models import Exists, OuterRef, QuerySet
from django.db.models.functions import Coalesce, Length
from django.http import HttpResponse
from rest_framework.request import Request as HttpRequest
from rest_framework.views import APIView

from engine.types import InvalidRequest, Validator
from inference_site.api.generation import Generation
from inference_site.api.http.auth import caller
from inference_site.api.http.json_responses import json_response
from inference_site.api.http.pages import Deleted, page_limit, page_response
from inference_site.api.stored import fitting_page
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs import dispatch
from inference_site.jobs.labels import Label, label_digests
from inference_site.jobs.models import LISTED_CHATS, Request, Status
from inference_site.protocols.fields import read_fields
from inference_site.protocols.openai.stored_chats import StoredChatUpdate, stored_chat, stored_messages
from inference_site.protocols.reading.body import read_body
from inference_site.registry.names import find_target, look_up

MAX_SEARCHED = 10_000  # requests with one pair of metadata that a page checks against the other filters
SPEC_EXPANSION = 4  # about how many times a spec has been compressed
STORED_SIZE = SPEC_EXPANSION * Coalesce(Length("spec"), 0) + Coalesce(Length("output"), 0)
METADATA_FILTER = re.compile(r"metadata\[(.*)\]", re.DOTALL)
NO_SUCH_CHAT = Failure(404, "request_not_found", "This key has no stored chat with that id.")
DAMAGED = Failure(409, "not_stored", "This chat's request was damaged before an upgrade, so it can't have metadata.")

_check = Validator(InvalidRequest)


class Chats(Generation):
    """Answers a chat, and lists those that the caller has stored."""

    async def get(self, request: HttpRequest) -> HttpResponse:
        return await sync_to_async(_list)(request)


class ChatDetail(APIView):
    """Returns a stored chat, replaces its metadata, and deletes it."""

    def get(self, request: HttpRequest, completion_id: str) -> HttpResponse:
        return json_response(stored_chat(_completed(request, completion_id)))

    def post(self, request: HttpRequest, completion_id: str) -> HttpResponse:
        if "metadata" not in (values := read_body(request.body)):
            raise InvalidRequest("metadata must be given, since nothing else of a chat can change.", "metadata")
        if (row := _completed(request, completion_id)).spec is None:
            raise ApiError(DAMAGED)
        row.set_metadata(read_fields(StoredChatUpdate, values).metadata or {})
        return json_response(stored_chat(row))

    def delete(self, request: HttpRequest, completion_id: str) -> HttpResponse:
        dispatch.delete(_find(request, completion_id))
        return json_response(Deleted(completion_id, "chat.completion.deleted", deleted=True))


class ChatMessages(APIView):
    """Lists the messages that a stored chat was sent."""

    def get(self, request: HttpRequest, completion_id: str) -> HttpResponse:
        limit, ascending = page_limit(request), _is_ascending(request)
        messages = stored_messages(_completed(request, completion_id))[:: 1 if ascending else -1]
        if after := request.query_params.get("after"):
            if after not in (ids := [message.id for message in messages]):
                raise InvalidRequest("after must be the id of one of this chat's messages.", "after")
            messages = messages[ids.index(after) + 1 :]
        return page_response(messages[:limit], has_more=len(messages) > limit)


def _list(request: HttpRequest) -> HttpResponse:
    limit, query = page_limit(request), request.query_params
    rows = caller(request).requests.filter(LISTED_CHATS)
    if name := query.get("model"):
        if target := find_target(name):
            own = {"model_name": name} if target.adapter else {"adapter__isnull": True}
            rows = rows.filter(model=target.model, **own)
        else:
            rows = rows.filter(alias=name) if look_up(name) else rows.none()
    pairs = {found[1]: value for field, value in query.items() if (found := METADATA_FILTER.fullmatch(field))}
    if digests := label_digests(read_fields(StoredChatUpdate, {"metadata": pairs}).metadata or {}):
        ids, has_more = _labelled(request, rows, digests, limit + 1)
    else:
        ids, has_more = list(_after(request, rows, "id").values_list("id", flat=True)[: limit + 1]), False
    sizes = dict(Request.objects.filter(pk__in=ids).annotate(size=STORED_SIZE).values_list("id", "size"))
    page = fitting_page([(pk, sizes.get(pk, 0)) for pk in ids[:limit]])
    found_rows = Request.objects.defer("body", "inputs").in_bulk(page)
    data = [stored_chat(found_rows[pk]) for pk in page if pk in found_rows]
    return page_response(data, has_more=has_more or len(ids) > len(page))


def _labelled(
    request: HttpRequest, rows: QuerySet[Request], digests: Sequence[str], most: int
) -> tuple[list[str], bool]:
    """Returns the ids of the next rows that have all these labels, and whether the search stopped short."""
    labels = Label.objects.filter(key=caller(request))
    each = (_after(request, labels.filter(digest=digest), "request_id") for digest in digests)
    rarest = min(each, key=lambda same: same.values("pk")[: MAX_SEARCHED + 1].count())
    edge = rarest.values_list("created_at", flat=True)[MAX_SEARCHED : MAX_SEARCHED + 1].first()
    searched = (
        rarest.filter(**{"created_at__lte" if _is_ascending(request) else "created_at__gte": edge}) if edge else rarest
    )
    searched = searched.filter(Exists(rows.filter(pk=OuterRef("request_id"))))
    for digest in digests if len(digests) > 1 else ():
        searched = searched.filter(Exists(Label.objects.filter(request=OuterRef("request_id"), digest=digest)))
    ids = list(searched.values_list("request_id", flat=True)[:most])
    if edge and not ids:  # the SDK would take an empty page for the end of the list
        message = f"None of the next {MAX_SEARCHED} chats with one of these pairs fits the other filters. Use fewer."
        raise InvalidRequest(message, "metadata")
    return ids, edge is not None


def _after(request: HttpRequest, rows: QuerySet[Any], id_column: str) -> QuerySet[Any]:
    """Sorts requests or their labels, and leaves those that follow the request that the query's `after` names."""
    sign, onward, back = ("", "gte", "lte") if _is_ascending(request) else ("-", "lte", "gte")
    if after := request.query_params.get("after"):
        own = caller(request).requests.filter(pk=after if after.isprintable() else "")
        if (at := own.values_list("created_at", flat=True).first()) is None:
            raise InvalidRequest("after must be the id of one of this key's chats.", "after")
        rows = rows.filter(**{f"created_at__{onward}": at}).exclude(created_at=at, **{f"{id_column}__{back}": after})
    return rows.order_by(f"{sign}created_at", sign + id_column)


def _is_ascending(request: HttpRequest) -> bool:
    _check.choice("order", order := request.query_params.get("order", "asc"), ("asc", "desc"))
    return bool(order == "asc")


def _find(request: HttpRequest, completion_id: str) -> Request:
    if (
        row := caller(request)
        .requests.filter(pk=completion_id, kind="chat", store=True)
        .defer("body", "inputs")
        .first()
    ):
        return row
    raise ApiError(NO_SUCH_CHAT)


def _completed(request: HttpRequest, completion_id: str) -> Request:
    if (row := _find(request, completion_id)).status != Status.COMPLETED:
        message = f"This chat is {row.status}, so it has no whole answer. GET /v1/requests/{row.id} shows it."
        raise ApiError(Failure(404, "request_not_found", message))
    return row
