"""Keeps a burst of requests from filling the queues of the threads that all requests share.

The burst waits on the event loop instead, where it costs nothing and delays no one else.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

PERMITS = 2  # for each caller. More would never let go of SQLite's write lock, which the workers need too

T = TypeVar("T")


class SingleFlight:
    """Shares one run of a call among all who ask for it while it is under way. Nothing is cached afterwards."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[Any]] = {}

    async def run(self, name: Hashable, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Returns the result of the running call of this name, and starts `call` if there is none."""
        if (task := self._running.get(name)) is None:
            task = self._running[name] = asyncio.create_task(call())
            task.add_done_callback(lambda _: self._running.pop(name))
        return await asyncio.shield(task)


class KeyedSemaphores:
    """A semaphore of `PERMITS` for each caller, which lasts only while it is in use."""

    def __init__(self) -> None:
        self._semaphores: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, caller: Hashable) -> asyncio.Semaphore:
        return self._semaphores.setdefault(caller, asyncio.Semaphore(PERMITS))
