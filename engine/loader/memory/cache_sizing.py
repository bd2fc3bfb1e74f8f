"""How many blocks a model's KV cache needs in each of its pools, and their bytes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from engine.kernels.interface import BLOCK_SIZE, Heads
from engine.models.cache_spec import CacheSpec

SLIDING_POOL_SHARE = 1 / 2  # of the bytes of the layers that keep every token


@dataclass(frozen=True, kw_only=True)
class CacheSizing:
    """The arithmetic of one model's KV cache on one device."""

    spec: CacheSpec
    of_layers: Callable[[int, Heads], int]  # the bytes of a block of so many layers of one kind
    longest_chunk: Callable[[int], int]  # by context

    @property
    def block_bytes(self) -> int:
        return self.spec.block_bytes(self.of_layers)

    def blocks(self, context: int, sequences: int, spare: int = 0) -> tuple[int, ...]:
        """Returns each pool's blocks: for one whole context, and `spare` more for each table.

        A sliding table with a pool of its own can't borrow from a long context's blocks. So that short sequences
        aren't starved beside those, it gets a share of their size.
        """
        sizes, chunk, counts = self.spec.pool_bytes(self.of_layers), self.longest_chunk(context), Counter[int]()
        whole, keeping_all = -(-context // BLOCK_SIZE), {one.pool for one in self.spec.tables if one.window is None}
        share = SLIDING_POOL_SHARE * whole * sum(sizes[pool] for pool in keeping_all)
        for table in self.spec.tables:
            held = table.most_held(context, chunk, BLOCK_SIZE)
            if table.pool not in keeping_all:
                held = max(held, min(int(share / sizes[table.pool]), held * sequences, whole))
            counts[table.pool] += held + spare
        return tuple(counts.values())

    def least_bytes(self, context: int, sequences: int) -> int:
        sizes = self.spec.pool_bytes(self.of_layers)
        return sum(count * size for count, size in zip(self.blocks(context, sequences), sizes, strict=True))
