"""What a model's layers keep of a sequence, and how that is laid out in blocks. Needs no torch.

A sequence has a block table for each group of layers that keep the same tokens. Where all layers have the same heads,
the groups are of one size, so their tables take blocks from one pool and the memory goes to whichever needs it.
Otherwise each window has one table, with a pool of its own.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from engine.kernels.interface import BLOCK_SIZE, Heads, Kernels, LayerCache
from engine.kernels.operands import DeltaHeads, LayerStates
from engine.models.layers.spec import KvSpec, OwnCache

TABLE_COST = 0.02  # another table is worth its upkeep if it saves this share of the cache


class TableSpec(NamedTuple):
    """Where one of a sequence's block tables gets its blocks, and how many of the last tokens it keeps, if not all."""

    pool: int = 0
    window: int | None = None

    def first_needed(self, boundary: int, block_size: int) -> int:
        """Returns the first block that is read by the tokens after the first `boundary` blocks."""
        return 0 if self.window is None else max(boundary - -(-self.window // block_size), 0)

    def most_held(self, length: int, longest_chunk: int, block_size: int) -> int:
        """Returns the most blocks that a sequence of this length holds at once."""
        whole = -(-length // block_size)
        if self.window is None:
            return whole
        return min(whole, -(-self.window // block_size) + 1 + -(-longest_chunk // block_size))


class CacheSize(NamedTuple):
    """The number of KV blocks in each pool, and of slots for recurrent states."""

    blocks: tuple[int, ...]
    states: int = 0


class CacheSpec:
    """The layout of the cache of these layers, of which at least one attends."""

    def __init__(self, layers: Sequence[OwnCache]) -> None:
        self.states = [one for one in layers if isinstance(one, DeltaHeads)]
        self._layers = layers
        self._attending = {i: one for i, one in enumerate(self._layers) if isinstance(one, KvSpec)}
        counts = Counter(one.window for one in self._attending.values())
        shares_pool = len({one.heads for one in self._attending.values()}) == 1
        size = _group_size(counts) if shares_pool else len(self._layers)
        self.tables: list[TableSpec] = []
        self.table_of = [0] * len(self._layers)  # by layer
        self._groups: list[list[int]] = []  # the layers of each table
        self._pools: dict[int, list[Heads]] = {}  # the layers that a block of each pool has room for
        for kind, window in enumerate(counts):
            alike, pool = [i for i, one in self._attending.items() if one.window == window], 0 if shares_pool else kind
            for group in (alike[start : start + size] for start in range(0, len(alike), size)):
                for layer in group:
                    self.table_of[layer] = len(self.tables)
                self.tables.append(TableSpec(pool, window))
                self._groups.append(group)
                self._pools[pool] = max(self._pools.get(pool, []), [self._attending[i].heads for i in group], key=len)

    @property
    def smallest(self) -> CacheSize:
        return CacheSize((1,) * len(self._pools), int(bool(self.states)))

    @property
    def mostly_slides(self) -> bool:
        """Whether some layers keep every token, and more of them keep a window."""
        return 0 < 2 * sum(one.window is None for one in self._attending.values()) < len(self._attending)

    def pool_bytes(self, of_layers: Callable[[int, Heads], int]) -> list[int]:
        """Returns the size of a block of each pool, given what a block of so many layers of one kind takes."""
        kinds = map(Counter, self._pools.values())
        return [sum(of_layers(count, heads) for heads, count in counts.items()) for counts in kinds]

    def block_bytes(self, of_layers: Callable[[int, Heads], int]) -> int:
        """Returns the size of one block in every table, which is what a short sequence takes for so many tokens."""
        sizes = self.pool_bytes(of_layers)
        return sum(sizes[table.pool] for table in self.tables)

    def tokens(self, size: CacheSize) -> int:
        """Returns how many tokens a cache holds in sequences no longer than the windows. Longer ones take less."""
        tables = Counter(table.pool for table in self.tables)
        return min(size.blocks[pool] // count for pool, count in tables.items()) * BLOCK_SIZE

    def span_rows(self, kernels: Kernels) -> int:
        """Returns the most rows that a span may have in every layer."""
        return min(kernels.span_rows(one.heads) for one in self._attending.values())

    def allocate(self, kernels: Kernels, size: CacheSize) -> list[LayerCache | LayerStates]:
        """Returns a new cache for each layer. Layers of different tables may get the same, and use different blocks."""
        pools = [_new_pool(kernels, *both) for both in zip(self._pools.values(), size.blocks, strict=True)]
        caches: dict[int, LayerCache] = {}
        for table, group in zip(self.tables, self._groups, strict=True):
            caches.update(zip(group, pools[table.pool], strict=False))
        states = {one: iter(kernels.new_states(n, one, size.states)) for one, n in Counter(self.states).items()}
        return [next(states[one]) if isinstance(one, DeltaHeads) else caches[i] for i, one in enumerate(self._layers)]


def _new_pool(kernels: Kernels, layers: list[Heads], blocks: int) -> list[LayerCache]:
    """Allocates blocks for these layers. Those of one kind share an allocation."""
    made: dict[Heads, Iterator[LayerCache]] = {
        heads: iter(kernels.new_cache(count, heads, blocks)) for heads, count in Counter(layers).items()
    }
    return [next(made[heads]) for heads in layers]


def _group_size(counts: Counter[int | None]) -> int:
    """Returns the number of layers to a table that wastes least, given how many layers have each window.

    A window's last group may leave some of its blocks' layers unused. That counts double if it keeps every token.
    """

    def cost(size: int) -> float:
        unused = sum(-count % size / count * (1 if window else 2) for window, count in counts.items())
        return unused + TABLE_COST * sum(-(-count // size) for count in counts.values())

    return min(range(1, max(counts.values()) + 1), key=cost)
