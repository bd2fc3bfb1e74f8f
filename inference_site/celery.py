"""Celery, set up to carry request ids and nothing else. Recovery belongs to the database, so its own is turned off."""

from celery import Celery
from django.conf import settings

GENERATE = "generate"  # the task's name: the web process sends it without importing its code
REDIS_TIMEOUT_SECONDS = 3


def make_celery() -> Celery:
    app = Celery("inference_site", set_as_current=False, fixups=[])
    app.conf.update(
        broker_url=settings.REDIS_URL.replace("unix://", "redis+socket://", 1).replace("?db=", "?virtual_host=", 1),
        broker_use_ssl={"ssl_cert_reqs": "required"} if settings.REDIS_URL.startswith("rediss:") else False,
        broker_transport_options={
            "ack_emulation": False,
            "max_retries": 0,
            "socket_timeout": REDIS_TIMEOUT_SECONDS,
            "socket_connect_timeout": REDIS_TIMEOUT_SECONDS,
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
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
