"""Celery, set up to carry request ids and nothing else. Recovery belongs to the database, so its own is turned off."""

from typing import Any
from urllib.parse import quote

from celery import Celery

from inference_site.common.redis_url import REDIS_TIMEOUT_SECONDS, TLS, redis_address

GENERATE = "generate"  # the task's name: the web process sends it without importing its code


def make_celery() -> Celery:
    """Returns a Celery app whose broker is the Redis at REDIS_URL."""
    app, address = Celery("inference_site", set_as_current=False, fixups=[]), redis_address()
    app.conf.update(
        broker_url=_broker_url(address),
        broker_use_ssl={name: address[name] for name in TLS & address.keys()} or False,
        broker_transport_options={
            "ack_emulation": False,
            "max_retries": 0,
            "client_name": address.get("client_name"),
            "socket_timeout": REDIS_TIMEOUT_SECONDS,
            "socket_connect_timeout": REDIS_TIMEOUT_SECONDS,
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,  # a Redis that is full or read-only is waited for, like one that is down
        task_publish_retry=False,
        task_ignore_result=True,
        # Together, these two make a worker take no more than it has threads for.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_enable_prefetch_count_reduction=False,
        worker_enable_remote_control=False,
        worker_disable_rate_limits=True,
    )
    return app


def _broker_url(address: dict[str, Any]) -> str:
    """Returns the address as Celery's URL, which has another scheme for a socket and none of redis-py's options."""
    login = ":".join(quote(address.get(name, ""), safe="") for name in ("username", "password"))
    if "path" in address:
        return f"redis+socket://{login}@{quote(address['path'])}?virtual_host={address.get('db', 0)}"
    host = address.get("host", "localhost")
    return f"redis://{login}@{f'[{host}]' if ':' in host else host}:{address.get('port', 6379)}/{address.get('db', 0)}"
