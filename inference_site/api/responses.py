"""The routes of a stored response: retrieve it, resume its stream, cancel it, delete it, and list its input."""

from asgiref.sync import sync_to_async
from django.http import HttpResponse, HttpResponseBase
from rest_framework.request import Request as HttpRequest
from rest_framework.views import APIView

from engine.types import InvalidRequest
from inference_site.api.http.auth import caller
from inference_site.api.http.events import event_response, follow_events
from inference_site.api.http.json_responses import json_response, large_json_response
from inference_site.api.http.pages import Deleted, Page, list_page
from inference_site.api.http.views import AsyncView
from inference_site.api.stored import cancel_and_wait
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs import dispatch
from inference_site.jobs.delivery.waiter import Waiter
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import Ended
from inference_site.protocols.responses.input_items import ListedItem, input_items
from inference_site.protocols.responses.output import render
from inference_site.protocols.responses.segments import KIND
from inference_site.protocols.responses.stream import ResponseStream

NO_SUCH_RESPONSE = Failure(404, "request_not_found", "This key has no stored response with that id.")


class ItemPage(Page[ListedItem], tag="list"):
    """One page of a response's input."""


class ResponseDetail(AsyncView):
    """Returns a response whole or as a stream, and deletes it."""

    async def get(self, request: HttpRequest, response_id: str) -> HttpResponseBase:
        stream, after = _stream_options(request)
        row = await sync_to_async(_find)(request, response_id)
        if not stream:
            return await large_json_response(render, row)
        return event_response(follow_events(await self._follow(row), ResponseStream(row, after), []))

    async def delete(self, request: HttpRequest, response_id: str) -> HttpResponse:
        await sync_to_async(dispatch.delete)(await sync_to_async(_find)(request, response_id))
        return json_response(Deleted(response_id, "response.deleted", deleted=True))

    async def _follow(self, row: Request) -> Waiter:
        """Returns a waiter that gives the answer from its start. A batch's row gives it once it has ended."""
        relay, cleanup = self.request.scope["relay"], self.request.scope["cleanup"]
        if not row.finished and row.batch_id is None:
            return await cleanup.enter_async_context(relay.resume(row))
        waiter = Waiter(row, is_original=True)
        waiter.step_aside()
        if row.finished:
            waiter.hear(Ended(row.id))
        return await cleanup.enter_async_context(relay.follow(waiter))


class ResponseCancel(AsyncView):
    """Cancels a response. A background one that has already ended is returned as it is."""

    async def post(self, request: HttpRequest, response_id: str) -> HttpResponse:
        row = await sync_to_async(_find)(request, response_id)
        if row.status in (Status.COMPLETED, Status.FAILED) and not row.background:
            raise InvalidRequest("This response has ended, so it can't be cancelled.", "response_id")
        return await large_json_response(render, await cancel_and_wait(row, lambda: _find(request, response_id)))


class ResponseInputItems(APIView):
    """Lists what a response was given, newest first."""

    def get(self, request: HttpRequest, response_id: str) -> HttpResponse:
        return list_page(request, input_items(_find(request, response_id)), default_order="desc")


def _find(request: HttpRequest, response_id: str) -> Request:
    rows = caller(request).requests.filter(pk=response_id, kind=KIND, store=True, spec__isnull=False)
    if row := rows.defer("body", "inputs").first():
        return row
    raise ApiError(NO_SUCH_RESPONSE)


def _stream_options(request: HttpRequest) -> tuple[bool, int]:
    """Returns whether the query asks for a stream, and the number of the last event that its client has."""
    stream = request.query_params.get("stream", "false").lower()
    after = request.query_params.get("starting_after", "-1")
    if stream not in ("true", "false", "1", "0"):
        raise InvalidRequest("stream must be true or false.", "stream")
    if after != "-1" and not (after.isascii() and after.isdecimal() and len(after) < 19):
        raise InvalidRequest("starting_after must be the sequence_number of an event.", "starting_after")
    return stream in ("true", "1"), int(after)
