"""Queries from a coroutine that may have been waiting for a long time."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.db import close_old_connections

P = ParamSpec("P")
T = TypeVar("T")


async def on_database_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Django checks a connection only when a request begins, and this one may have died since."""

    def run() -> T:
        close_old_connections()
        return function(*args, **kwargs)

    return await sync_to_async(run)()
