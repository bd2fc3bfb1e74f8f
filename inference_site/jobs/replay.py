"""Copies a stored request, with its media and with the seeds and settings that were in force, for another key.

So a copy on the same model gives the same answer, whatever has become of the model's defaults.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from msgspec import structs

from engine.types import NEUTRAL
from inference_site.accounts.models import ApiKey, digest
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs import dispatch
from inference_site.jobs.models import Request
from inference_site.jobs.spec import RequestSpec
from inference_site.media.models import REFERENCE_PREFIX, Link

NO_BODY = Failure(409, "not_stored", "This request's body isn't stored, so it can't be run again.")
NO_MEDIA = Failure(409, "not_stored", "This request's pictures or clips aren't stored, so it can't be run again.")
DELIVERY = ("stream", "stream_options", "background", "store")


def obstacle(request: Request) -> Failure | None:
    """Returns why a request can't be run again, or None if it can."""
    if request.body is None or request.spec is None:
        return NO_BODY
    needed = {digest(part.source) for part in request.spec.media if part.source.startswith(REFERENCE_PREFIX)}
    kept = request.links.filter(file__digest__isnull=False).values_list("source", flat=True)
    return NO_MEDIA if needed and needed - set(kept) else None


def added_settings(request: Request) -> dict[str, Any]:
    """Returns the settings that were in force and that its body left out: the model's defaults, and its one seed."""
    if request.inputs is None:
        return {}
    added = _defaults(request)
    if request.spec.params.seed is None and len(seeds := set(request.inputs.seeds)) == 1 and seeds != {None}:
        added["seed"] = seeds.pop()
    return added


def repeatable_body(request: Request) -> dict[str, Any]:
    """Returns its body, with `added_settings` and without how the answer was to be delivered. Raises `ApiError`."""
    if failure := obstacle(request):
        raise ApiError(failure)
    body = {name: value for name, value in request.body.items() if name not in DELIVERY}
    return deepcopy(body) | added_settings(request)


def copy_of(request: Request, new_id: str, model_name: str, key: ApiKey) -> Request:
    """Returns an unsaved background request that asks the same of a model. Raises `ApiError`.

    Whoever stores it gives it the links from `lend_media`.
    """
    return Request(
        id=new_id,
        kind=request.kind,
        key=key,
        model_name=model_name,
        background=True,
        has_media=request.has_media,
        ignored_fields=request.ignored_fields,
        body=repeatable_body(request) | {"model": model_name},
        spec=_spec_in_force(request),
    )


def lend_media(request: Request, key: ApiKey) -> list[Link]:
    """Returns held links to a request's media, for a copy. The caller releases those that no stored row takes over."""
    return [lent for link in request.links if (lent := link.lend(key.pk))] if request.has_media else []


def replay(request: Request, new_id: str, model_name: str, key: ApiKey) -> Request:
    """Submits a copy of a request, and returns it. Raises `ApiError`."""
    again, links = copy_of(request, new_id, model_name, key), lend_media(request, key)
    try:
        return dispatch.submit(again, links)
    finally:
        Link.objects.held(links).release()


def _spec_in_force(request: Request) -> RequestSpec:
    if (inputs := request.inputs) is None:
        return request.spec
    params = replace(request.spec.params, **_defaults(request))
    return structs.replace(request.spec, params=params, pinned=list(zip(inputs.seeds, inputs.max_tokens, strict=True)))


def _defaults(request: Request) -> dict[str, Any]:
    return {name: value for name, value in request.inputs.defaults.items() if name in NEUTRAL}
