"""A least-recently-used cache that is bounded in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

ENTRY_BYTES = 1024  # for its key and its bookkeeping, so that tiny values are bounded too


class Cache(Generic[T]):
    """Holds at most `capacity` bytes, and evicts what was used longest ago. Safe to share between threads."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        """Stores a value of `size` bytes, unless the key is there already. One that could never fit evicts nothing."""
        size += ENTRY_BYTES
        with self._lock:
            if size > self._capacity or key in self._entries:
                return
            self._entries[key] = value, size
            self.size += size
            while self.size > self._capacity:
                self.size -= self._entries.popitem(last=False)[1][1]
