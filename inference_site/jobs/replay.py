"""Runs a stored request again, with its media and its seed, as a new request of another key."""

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs import dispatch
from inference_site.jobs.models import Kind, Request
from inference_site.media.models import Link

NO_BODY = Failure(409, "not_stored", "This request's body isn't stored, so it can't be run again.")
DELIVERY = ("stream", "stream_options", "background", "store")


def repeatable_body(request: Request) -> dict:
    """What it asked for, with the seed that it was given, and without how the answer was to be delivered."""
    if request.body is None:
        raise ApiError(NO_BODY)
    seeds = {item.params.seed for item in request.inputs or ()}
    body = {name: value for name, value in request.body.items() if name not in DELIVERY}
    return body | ({"seed": seeds.pop()} if len(seeds) == 1 else {})


def replay(request: Request, model_name: str, key: ApiKey) -> Request:
    """Raises `ApiError`."""
    again = Request(
        id=Kind(request.kind).new_id(),
        kind=request.kind,
        key=key,
        model_name=model_name,
        background=True,
        has_media=request.has_media,
        ignored_fields=request.ignored_fields,
        body=repeatable_body(request) | {"model": model_name},
    )
    links = [lent for link in request.links if (lent := link.lend(key.pk))]
    try:
        return dispatch.submit(again, links)
    finally:
        Link.objects.among(links).held().release()
