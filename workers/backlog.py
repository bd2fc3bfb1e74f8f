"""Bounds the pixels that an engine has been sent and hasn't encoded, which it keeps in memory until then."""

import threading

from workers.attempt import Attempt

MAX_BYTES = 2**30


class Backlog:
    def __init__(self, limit: int = MAX_BYTES) -> None:
        self._limit = limit
        self._sizes: dict[Attempt, int] = {}
        self._changed = threading.Condition()
        self._turn = threading.Lock()  # so that small requests can't keep passing a large one

    def enter(self, attempt: Attempt, size: int) -> None:
        """Wait until there is room, or the attempt has ended. One request alone always has room."""

        def may_go() -> bool:
            return attempt.ended.is_set() or not self._sizes or sum(self._sizes.values()) + size <= self._limit

        with self._turn, self._changed:
            self._changed.wait_for(may_go)
            if not attempt.ended.is_set():
                self._sizes[attempt] = size

    def leave(self, attempt: Attempt) -> None:
        """At its first delta, and again once it has ended."""
        with self._changed:
            self._sizes.pop(attempt, None)
            self._changed.notify_all()
