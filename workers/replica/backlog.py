"""Bounds the pixels that an engine has been sent and hasn't encoded, which it keeps in memory until then."""

import threading

from workers.replica.attempt import Attempt

MAX_BYTES = 2**30


class Backlog:
    """Makes requests with media wait, in order, until the engine has room for their pixels."""

    def __init__(self, limit: int = MAX_BYTES) -> None:
        self._limit = limit
        self._sizes: dict[Attempt, int] = {}
        self._changed = threading.Condition()
        self._line: list[Attempt] = []  # so that small requests can't keep passing a large one

    def enter(self, attempt: Attempt, size: int) -> None:
        """Waits until there is room, or the attempt has ended. A key that has nothing here always has room."""

        def may_go() -> bool:
            if attempt.ended.is_set() or all(other.row.key_id != attempt.row.key_id for other in self._sizes):
                return True
            return self._line[0] is attempt and sum(self._sizes.values()) + size <= self._limit

        with self._changed:
            self._line.append(attempt)
            self._changed.wait_for(may_go)
            self._line.remove(attempt)
            if not attempt.ended.is_set():
                self._sizes[attempt] = size
            self._changed.notify_all()

    def leave(self, attempt: Attempt) -> None:
        """Frees an attempt's room. It is called at the attempt's first delta, and again once it has ended."""
        with self._changed:
            self._sizes.pop(attempt, None)
            self._changed.notify_all()
