"""KV blocks and the prefix cache. A block is always exactly one of: free, held by sequences, or cached and idle."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterable

from engine.scheduling.sequence import Sequence


class BlockPool:
    """Lends KV blocks to sequences, and keeps full ones by their digests so that later sequences can reuse them."""

    def __init__(self, count: int, block_size: int, *, caching: bool = True) -> None:
        self.count = count
        self.block_size = block_size
        self._caching = caching
        self._free = list(reversed(range(count)))  # a stack, so memory already touched is used first
        self._holders = [0] * count
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def cacheable(self, tokens: int) -> int:
        """Returns how many of a sequence's first tokens the prefix cache keeps, which is those in full blocks."""
        return tokens - tokens % self.block_size if self._caching else 0

    def would_fit(self, sequence: Sequence, without: Iterable[Sequence] = ()) -> bool:
        """Tells whether a waiting sequence could start, if these running ones were released."""
        losses = Counter(block for one in without for block in one.blocks)
        freed = sum(self._holders[block] == count for block, count in losses.items())
        shared = sum(self._holders[block] > losses[block] for block in self._cached_prefix(sequence))
        return self._blocks_for(sequence.length) - shared <= self.available + freed

    def start(self, sequence: Sequence) -> bool:
        """Gives a sequence its cached prefix and blocks for the rest, or changes nothing and returns False."""
        if not self.would_fit(sequence):
            return False
        prefix = self._cached_prefix(sequence)
        for block in prefix:
            self._idle.pop(block, None)
            self._holders[block] += 1
        sequence.blocks, sequence.published = prefix, len(prefix)
        sequence.computed = len(prefix) * self.block_size
        return self.extend(sequence, sequence.length)

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Makes room for the sequence's first `length` tokens, or changes nothing and returns False."""
        missing = self._blocks_for(length) - len(sequence.blocks)
        if missing > self.available:
            return False
        for _ in range(missing):
            block = self._free.pop() if self._free else self._evict()
            self._holders[block] = 1
            sequence.blocks.append(block)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers the sequence's full blocks to others, as soon as they are scheduled.

        Steps run in order, and each layer stores all its keys before it attends, so even a sequence in the same step
        may read them. That is how requests that arrive together compute their common prefix once.
        """
        full = min(sequence.computed, len(sequence.tokens)) // self.block_size
        while self._caching and sequence.published < full:
            digest, block = self._digest(sequence, sequence.published), sequence.blocks[sequence.published]
            if self._by_digest.setdefault(digest, block) == block:
                self._digests[block] = digest
            sequence.published += 1

    def release(self, sequence: Sequence) -> None:
        """Takes back a sequence's blocks. Those that were published stay cached until they are evicted."""
        for block in reversed(sequence.blocks):  # a prefix outlives its continuations
            self._holders[block] -= 1
            if self._holders[block] == 0 and block in self._digests:
                self._idle[block] = None
            elif self._holders[block] == 0:
                self._free.append(block)
        sequence.blocks, sequence.computed, sequence.published = [], 0, 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """Returns the cached blocks that the sequence can begin with, short of any token whose logits it needs."""
        prefix: list[int] = []
        first_with_logits = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        for index in range(first_with_logits // self.block_size):
            if (block := self._by_digest.get(self._digest(sequence, index))) is None:
                break
            prefix.append(block)
        return prefix

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        """Returns a block's key in the prefix cache.

        It covers the salt, every token up to the block's end, every picture or clip that has begun by then, and the
        later tokens that any of those see.
        """
        digests = sequence.digests
        while len(digests) <= index:
            parent = digests[-1] if digests else self._root(sequence)
            start = len(digests) * self.block_size
            end = start + self.block_size
            media = "".join(f"{item.digest}@{item.offset}" for item in sequence.media if start <= item.offset < end)
            content = sequence.tokens[start:end].tobytes() + media.encode() + sequence.lookahead(start, end)
            digests.append(hashlib.sha256(parent + content).digest())
        return digests[index]

    def _root(self, sequence: Sequence) -> bytes:
        """Returns the digest that the first block's follows from."""
        return hashlib.sha256(sequence.cache_salt.encode()).digest()
