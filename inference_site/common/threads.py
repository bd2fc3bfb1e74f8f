"""Lets a coroutine query the database, however long it has been waiting."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.db import close_old_connections

P = ParamSpec("P")
T = TypeVar("T")


async def on_database_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls a function as `sync_to_async` does, after dropping a database connection that has died.

    Django checks a connection only when a request begins, which may be long ago.
    """

    def run() -> T:
        close_old_connections()
        return function(*args, **kwargs)

    return await sync_to_async(run)()
