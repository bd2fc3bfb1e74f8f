"""Authenticates callers by their API keys. A request with no valid key is refused before its view runs."""

from collections.abc import Mapping

from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from inference_site.accounts import console_keys
from inference_site.accounts.models import ApiKey
from inference_site.common.errors import ApiError, Failure

MISSING = Failure(401, "invalid_api_key", "Send an API key, in the header `Authorization: Bearer KEY` or `x-api-key`.")
WRONG = Failure(401, "invalid_api_key", "This API key is unknown, revoked or expired.")
METRICS_ONLY = Failure(403, "metrics_only", "This key may read /metrics, and do nothing else.")


class BearerKey(BaseAuthentication):
    """DRF's authentication for every route, from the header `Authorization: Bearer KEY` or `x-api-key: KEY`."""

    def authenticate(self, request: Request) -> tuple[None, ApiKey]:
        return None, find_key(*key_headers(request.META))


def key_headers(meta: Mapping[str, str]) -> tuple[str, str]:
    """Returns the two headers that may hold a key, from a request's `META`."""
    return meta.get("HTTP_AUTHORIZATION", ""), meta.get("HTTP_X_API_KEY", "")


def find_key(authorization: str, x_api_key: str = "") -> ApiKey:
    """Returns the caller's key. A key for metrics is refused here, so that no route admits one by oversight."""
    if (key := find_any_key(authorization, x_api_key)).metrics_only:
        raise ApiError(METRICS_ONLY)
    return key


def find_any_key(authorization: str, x_api_key: str = "") -> ApiKey:
    """Returns the first valid key in these headers, even one for metrics. Raises `ApiError`.

    Either header may hold a gateway's own credentials, or those that a client has for another service.
    """
    scheme, _, token = authorization.partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    secrets = [secret for given in (bearer, x_api_key) if (secret := given.strip())]
    for secret in secrets:
        if key := ApiKey.find(secret) or console_keys.key_of(secret):
            return key
    raise ApiError(WRONG if secrets else MISSING)


def caller(request: Request) -> ApiKey:
    """Returns the key of an authenticated request."""
    assert isinstance(request.auth, ApiKey)
    return request.auth
