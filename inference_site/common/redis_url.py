"""Parses REDIS_URL in one place, so that Celery and our own clients reach the same Redis in the same way."""

from inspect import signature
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from redis.asyncio import Redis
from redis.connection import parse_url

REDIS_TIMEOUT_SECONDS = 3
ADDRESS = {"host", "port", "path", "db", "username", "password", "client_name"}
# The asyncio client's, which the blocking client takes too.
TLS = {name for name in signature(Redis).parameters if name.startswith("ssl_")}
# Each of our connections sets these for its own job: one that waits for messages can't have a timeout, for instance.
IGNORED = {
    *("socket_timeout", "socket_connect_timeout", "timeout", "socket_keepalive", "socket_read_size"),
    *("health_check_interval", "retry_on_timeout", "retry_on_error", "max_connections"),
    *("protocol", "legacy_responses", "decode_responses", "encoding", "encoding_errors"),
}


def redis_address() -> dict[str, Any]:
    """Returns where Redis is and how to log in, under redis-py's names. Raises `ImproperlyConfigured`."""
    try:
        given = parse_url(settings.REDIS_URL)
    except ValueError as error:
        # redis-py's messages are safe to show. urllib's quotes a mistyped port, which may be a part of the password.
        cause = error if "connection URL" in str(error) else "Check its host and port, and percent-encode its password."
        raise ImproperlyConfigured(f"REDIS_URL can't be read. {cause}") from None
    given.pop("connection_class", None)
    secure = settings.REDIS_URL.startswith("rediss:")
    if unknown := given.keys() - ADDRESS - IGNORED - (TLS if secure else set()):
        advice = "TLS needs rediss://" if min(unknown).startswith("ssl") and not secure else "Remove it"
        raise ImproperlyConfigured(f"REDIS_URL has the option {min(unknown)!r}, which can't be used. {advice}.")
    if secure:
        given["ssl_cert_reqs"] = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")  # as in Celery
        if given["ssl_cert_reqs"] not in ("required", "optional", "none"):
            raise ImproperlyConfigured("REDIS_URL's ssl_cert_reqs must be required, optional or none.")
    return {name: value for name, value in given.items() if name not in IGNORED}


def client_options(timeout: float | None = REDIS_TIMEOUT_SECONDS) -> dict[str, Any]:
    """Returns the arguments for one of redis-py's clients, blocking or not. It never retries a command."""
    address = redis_address()
    return {
        "unix_socket_path": address.pop("path", None),
        "ssl": "ssl_cert_reqs" in address,
        **address,
        "socket_timeout": timeout,
        "socket_connect_timeout": REDIS_TIMEOUT_SECONDS,
        "retry": None,
        "protocol": 2,
    }
