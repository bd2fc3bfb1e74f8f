"""Paginates lists as OpenAI does: by time of creation, with the parameters `after` and `limit`."""

from typing import Any, Generic, Literal, TypeVar

from django.db.models import Q, QuerySet
from django.http import HttpResponse
from rest_framework.request import Request

from engine.types import InvalidRequest
from inference_site.api.http.json_responses import json_response
from inference_site.protocols.rendering import ApiObject, Response

Rows = TypeVar("Rows", bound=QuerySet[Any])
Item = TypeVar("Item")


class Page(ApiObject, Generic[Item], tag="list"):
    """One page of a list."""

    data: list[Item]
    has_more: bool
    first_id: str | None
    last_id: str | None


class Deleted(Response):
    """The response to a DELETE."""

    id: str
    object: Literal["request.deleted", "chat.completion.deleted", "response.deleted", "file"]
    deleted: bool


def page_limit(request: Request, default: int = 20, most: int = 100) -> int:
    """Returns the query's `limit`, or raises `InvalidRequest`."""
    given = request.query_params.get("limit", str(default))
    if not (given.isdecimal() and len(given) < 10 and 1 <= int(given) <= most):
        raise InvalidRequest(f"limit must be an integer from 1 to {most}.", "limit")
    return int(given)


def after_cursor(request: Request, rows: Rows, noun: str, *, ascending: bool = False) -> Rows:
    """Returns the rows that follow the one that the query's `after` names, sorted. Errors call them `noun`."""
    if after := request.query_params.get("after"):
        at = rows.filter(pk=after).values_list("created_at", flat=True).first() if after.isprintable() else None
        if at is None:
            raise InvalidRequest(f"after must be the id of one of this key's {noun}.", "after")
        past = "gt" if ascending else "lt"
        rows = rows.filter(Q(**{f"created_at__{past}": at}) | Q(created_at=at, **{f"id__{past}": after}))
    return rows.order_by("created_at", "id") if ascending else rows.order_by("-created_at", "-id")


def list_page(request: Request, items: list[Any], default_order: str) -> HttpResponse:
    """Returns the page that the query's `order`, `after` and `limit` ask for, of items that are listed oldest first."""
    limit, order = page_limit(request), request.query_params.get("order", default_order)
    if order not in ("asc", "desc"):
        raise InvalidRequest('order must be "asc" or "desc".', "order")
    items = items if order == "asc" else items[::-1]
    if after := request.query_params.get("after"):
        if after not in (ids := [item.id for item in items]):
            raise InvalidRequest("after must be the id of an item of this list.", "after")
        items = items[ids.index(after) + 1 :]
    return page_response(items[:limit], has_more=len(items) > limit)


def page_response(data: list[Any], *, has_more: bool) -> HttpResponse:
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return json_response(Page(data=data, has_more=has_more, first_id=first, last_id=last))
