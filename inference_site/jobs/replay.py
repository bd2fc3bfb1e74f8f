"""Runs a stored request again, with its media and its seed, as a new request of another key."""

from msgspec.structs import replace

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs import dispatch
from inference_site.jobs.models import Request
from inference_site.media.models import Link

NO_BODY = Failure(409, "not_stored", "This request's body isn't stored, so it can't be run again.")
DELIVERY = ("stream", "stream_options", "background", "store")


def repeatable_body(request: Request) -> dict:
    """Returns its body, with the seed that it was given and without how the answer was to be delivered."""
    if request.body is None or request.spec is None:
        raise ApiError(NO_BODY)
    body = {name: value for name, value in request.body.items() if name not in DELIVERY}
    return body | ({} if (seed := _seed(request)) is None else {"seed": seed})


def replay(request: Request, new_id: str, model_name: str, key: ApiKey) -> Request:
    """Submits the same spec as a background request, and returns that. Raises `ApiError`."""
    body, asked = repeatable_body(request) | {"model": model_name}, request.spec.params
    seeded = asked.for_prompt(_seed(request), asked.max_tokens)
    again = Request(
        id=new_id,
        kind=request.kind,
        key=key,
        model_name=model_name,
        background=True,
        has_media=request.has_media,
        ignored_fields=request.ignored_fields,
        body=body,
        spec=request.spec if request.spec.pooling else replace(request.spec, params=seeded),
    )
    links = [lent for link in request.links if (lent := link.lend(key.pk))]
    try:
        return dispatch.submit(again, links)
    finally:
        Link.objects.held(links).release()


def _seed(request: Request) -> int | None:
    """Returns the seed that all its prompts ran with, or else the one that it asked for."""
    seeds = set(request.inputs.seeds if request.inputs else ())
    return seeds.pop() if len(seeds) == 1 else request.spec.params.seed
