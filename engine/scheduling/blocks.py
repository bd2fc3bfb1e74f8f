"""A pool of KV blocks, or of slots for states. Each is always exactly one of: free, held, or cached and idle."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    """Lends blocks to sequences, and keeps published ones by their keys so that later sequences can reuse them."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.holders = [0] * count
        self.cached: dict[Hashable, int] = {}  # by key
        self._keys: dict[int, Hashable] = {}
        self._free = list(reversed(range(count)))  # a stack, so memory already touched is used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        """Lends a free block, or else evicts an idle one."""
        block = self._free.pop() if self._free else self._evict(next(iter(self._idle)))
        self.holders[block] = 1
        return block

    def share(self, key: Hashable) -> int:
        """Lends the cached block that has this key."""
        block = self.cached[key]
        self._idle.pop(block, None)
        self.holders[block] += 1
        return block

    def publish(self, key: Hashable, block: int) -> None:
        """Caches a held block. It replaces an idle one with the same key, which would be evicted sooner."""
        if (older := self.cached.get(key, block)) in self._idle:
            self._free.append(self._evict(older))
        if self.cached.setdefault(key, block) == block:
            self._keys[block] = key

    def release(self, block: int, *, keep: bool = True) -> None:
        """Takes back a block. A published one stays cached, but is the first to be evicted unless it is to `keep`."""
        self.holders[block] -= 1
        if self.holders[block] == 0 and block in self._keys:
            self._idle[block] = None
            self._idle.move_to_end(block, last=keep)
        elif self.holders[block] == 0:
            self._free.append(block)

    def reorder(self, key: Hashable, *, keep: bool) -> None:
        """Makes a block the last to be evicted, or the first, if it is still cached."""
        if key in self.cached:
            self.release(self.share(key), keep=keep)

    def _evict(self, block: int) -> int:
        del self._idle[block], self.cached[self._keys.pop(block)]
        return block
