"""Authenticates callers by their API keys. A request with no valid key is refused before its view runs."""

from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from inference_site.accounts import console_keys
from inference_site.accounts.models import ApiKey
from inference_site.common.errors import ApiError, Failure

MISSING = Failure(401, "invalid_api_key", "Send an API key, in the header `Authorization: Bearer KEY`.")
WRONG = Failure(401, "invalid_api_key", "This API key is unknown, revoked or expired.")
METRICS_ONLY = Failure(403, "metrics_only", "This key may read /metrics, and do nothing else.")


class BearerKey(BaseAuthentication):
    """DRF's authentication for every route, from the header `Authorization: Bearer KEY`."""

    def authenticate(self, request: Request) -> tuple[None, ApiKey]:
        return None, find_key(request.META.get("HTTP_AUTHORIZATION", ""))


def find_key(authorization: str) -> ApiKey:
    """Returns the caller's key. A key for metrics is refused here, so that no route admits one by oversight."""
    if (key := find_any_key(authorization)).metrics_only:
        raise ApiError(METRICS_ONLY)
    return key


def find_any_key(authorization: str) -> ApiKey:
    """Returns the key that an Authorization header names, even one for metrics. Raises `ApiError`."""
    scheme, _, secret = authorization.partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        raise ApiError(MISSING)
    if key := ApiKey.find(secret := secret.strip()) or console_keys.key_of(secret):
        return key
    raise ApiError(WRONG)


def caller(request: Request) -> ApiKey:
    """Returns the key of an authenticated request."""
    assert isinstance(request.auth, ApiKey)
    return request.auth
