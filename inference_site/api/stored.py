"""A caller's stored requests and their media. Every query starts from the caller's key, so another's isn't found."""

import asyncio
from collections.abc import Callable
from itertools import accumulate

from asgiref.sync import sync_to_async
from django.db.models.functions import Coalesce, Length
from django.http import HttpResponse, HttpResponseBase
from rest_framework.request import Request as HttpRequest
from rest_framework.views import APIView

from inference_site.api.http.auth import caller
from inference_site.api.http.json_responses import json_response, large_json_response
from inference_site.api.http.pages import Deleted, after_cursor, page_limit, page_response
from inference_site.api.http.views import AsyncView
from inference_site.common.errors import NO_SUCH_REQUEST, ApiError, Failure
from inference_site.jobs import dispatch
from inference_site.jobs.models import Request
from inference_site.jobs.pooling import JSON_GROWTH
from inference_site.media.models import MediaFile
from inference_site.protocols.stored import request_object

PAGE_CHARACTERS = 4 * 2**20  # a page ends early once its bodies and answers come to this
STORED_SIZE = Coalesce(Length("body"), 0) + Coalesce(Length("output"), 0) + Coalesce(Length("pooled"), 0) * JSON_GROWTH
CANCEL_WAITS = (0.02, 0.05, 0.1, 0.3, 0.5, 1, 1, 2)  # seconds, for the worker to store what it had
NO_SUCH_MEDIA = Failure(404, "media_not_found", "No stored request of this key has a picture or clip with that digest.")


class RequestList(APIView):
    """Lists the caller's requests, newest first."""

    def get(self, request: HttpRequest) -> HttpResponse:
        limit, rows = page_limit(request), after_cursor(request, caller(request).requests.all(), "requests")
        sizes = list(rows.annotate(size=STORED_SIZE).values_list("id", "size")[: limit + 1])
        page = fitting_page(sizes[:limit])
        data = [request_object(row) for row in rows.filter(pk__in=page)]
        return page_response(data, has_more=len(sizes) > len(page))


class RequestDetail(APIView):
    """Returns one request, and deletes it."""

    def get(self, request: HttpRequest, request_id: str) -> HttpResponse:
        return json_response(request_object(_find(request, request_id)))

    def delete(self, request: HttpRequest, request_id: str) -> HttpResponse:
        dispatch.delete(_find(request, request_id))
        return json_response(Deleted(request_id, "request.deleted", deleted=True))


class RequestCancel(AsyncView):
    """Cancels a request, and returns it once its worker has stored what was generated."""

    async def post(self, request: HttpRequest, request_id: str) -> HttpResponse:
        row = await sync_to_async(_find)(request, request_id)
        return await large_json_response(request_object, await cancel_and_wait(row, lambda: _find(request, request_id)))


class MediaContent(AsyncView):
    """Downloads a picture or clip of one of the caller's requests."""

    async def get(self, request: HttpRequest, digest: str) -> HttpResponseBase:
        if file := await MediaFile.objects.owned_by(caller(request).pk).filter(digest=digest).afirst():
            return await asyncio.to_thread(file.download)
        raise ApiError(NO_SUCH_MEDIA)


async def cancel_and_wait(row: Request, find_again: Callable[[], Request]) -> Request:
    """Cancels a request, and returns its row once it has ended, or after a few seconds."""
    await sync_to_async(dispatch.cancel)(row)
    for seconds in CANCEL_WAITS:
        if row.finished:
            break
        await asyncio.sleep(seconds)
        row = await sync_to_async(find_again)()
    return row


def fitting_page(sizes: list[tuple[str, int]]) -> list[str]:
    """Returns the ids of the first of these requests, as far as a page has room for their sizes."""
    before = accumulate((size for _, size in sizes), initial=0)
    return [pk for (pk, _), so_far in zip(sizes, before, strict=False) if so_far < PAGE_CHARACTERS]


def _find(request: HttpRequest, request_id: str) -> Request:
    if row := caller(request).requests.filter(pk=request_id).first():
        return row
    raise ApiError(NO_SUCH_REQUEST)
