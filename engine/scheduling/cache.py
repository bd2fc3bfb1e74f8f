"""Gives sequences their KV blocks and state slots, and finds their prefixes in the prefix cache.

A running sequence holds all that its next chunk reads and writes. A sliding table holds only the blocks from its
window on, and a chunk's worth ahead. What a step used is given away only when the next one is planned.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from engine.models.cache_spec import CacheSize, TableSpec
from engine.scheduling.blocks import BlockPool
from engine.scheduling.digests import block_digest
from engine.scheduling.sequence import NEVER, Sequence
from engine.scheduling.states import StateCache

LEFT_BEHIND = 0  # stands in a table for a block before the window: any valid block, since it isn't read
REWIND = 4  # blocks before a prompt's end, or a branch, from which a later prompt can also start


class CacheManager:
    """The scheduler's view of a model's cache, which must have room for one sequence of the longest context.

    A sequence longer than `short_context` rotates all its tokens by other angles, as longrope does.
    """

    def __init__(
        self,
        size: CacheSize,
        block_size: int,
        *,
        tables: Iterable[TableSpec] = (TableSpec(),),
        longest_chunk: int = NEVER,
        short_context: int | None = None,
        caching: bool = True,
    ) -> None:
        self.block_size = block_size
        self.pools = [BlockPool(count) for count in size.blocks]
        self.states = StateCache(size.states, block_size, caching=caching) if size.states else None
        self._tables = [(self.pools[table.pool], table) for table in tables]
        self._most_held = [table.most_held(NEVER, longest_chunk, block_size) for _, table in self._tables]
        self._whole = [i for i, (_, table) in enumerate(self._tables) if table.window is None]
        self._sliding = [i for i, (_, table) in enumerate(self._tables) if table.window is not None]
        self._short_context = short_context or NEVER
        self._caching = caching

    @property
    def usage(self) -> float:
        """The share of its blocks that sequences hold, in the fullest pool."""
        return max(1 - pool.available / pool.count for pool in self.pools)

    def cacheable(self, sequence: Sequence) -> int:
        """Returns how many of a prompt's tokens the prefix cache keeps for a later one."""
        blocks = self.states.prompt_landmark(sequence) if self.states else sequence.prompt_length // self.block_size
        return blocks * self.block_size if self._caching else 0

    def capacity(self, sequence: Sequence) -> int:
        """Returns the length that a running sequence could be extended to now."""
        spare = min(pool.available // tables for pool, tables in Counter(pool for pool, _ in self._tables).items())
        return self._length_in(sequence, min(map(len, sequence.tables)) + spare)

    def is_outgrown(self, sequence: Sequence) -> bool:
        """Tells whether a sequence has just become longer than the short context, so that it must start again."""
        return sequence.length > self._short_context and not sequence.rope_offset

    def should_wait(self, sequence: Sequence) -> bool:
        """Tells whether this step writes a checkpoint that lets a waiting sequence start further on in the next."""
        if not (states := self.states) or not states.being_written:
            return False
        found, shared = self._find_prefix(sequence)
        return any(states.key(sequence, later) in states.being_written for later in range(found + 1, shared + 1))

    def would_fit(self, sequence: Sequence, without: Iterable[Sequence] = ()) -> bool:
        """Tells whether a waiting sequence could start, if these running ones were released."""
        return self._fits(sequence, self._find_prefix(sequence)[0], without)

    def start(self, sequence: Sequence) -> bool:
        """Gives a sequence its cached prefix and blocks for the rest, or changes nothing and returns False."""
        found, shared = self._find_prefix(sequence)
        if not self._fits(sequence, found):
            return False
        for i, (pool, _) in enumerate(self._tables):
            prefix = [pool.share(key) for key in self._prefix_keys(sequence, i, found)]
            sequence.tables.append([LEFT_BEHIND] * (found - len(prefix)) + prefix)
        sequence.settled = sequence.published = found
        sequence.computed, sequence.shared_blocks = found * self.block_size, shared
        if self.states:
            self.states.start(sequence, found)
        return self.extend(sequence, sequence.length)

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Makes room for the sequence's first `length` tokens, or changes nothing and returns False."""
        if length <= sequence.room:
            return True
        ends = [self._reach(i, sequence.settled, length) for i in range(len(self._tables))]
        spare = [pool.available for pool in self.pools]
        for (_, table), blocks, end in zip(self._tables, sequence.tables, ends, strict=True):
            spare[table.pool] -= max(end - len(blocks), 0)
        if min(spare) < 0:
            return False
        for (pool, _), blocks, end in zip(self._tables, sequence.tables, ends, strict=True):
            while len(blocks) < end:
                blocks.append(pool.take())
        sequence.room = self._length_in(sequence, min(ends))
        return True

    def plan_chunk(self, sequence: Sequence, wanted: int) -> int:
        """Returns where a sequence's next chunk ends, which is near `wanted`, and gives it any checkpoint's slot."""
        if not self.states:
            return sequence.chunk_end(wanted) if sequence.bidirectional else wanted
        end = sequence.chunk_end(self.states.chunk_end(sequence, wanted))
        self.states.plan_checkpoint(sequence, end)
        return end

    def publish(self, sequence: Sequence) -> None:
        """Offers the sequence's full blocks to others, as soon as they are scheduled.

        Steps run in order, and each layer stores all its keys before it attends, so even a sequence in the same step
        may read them. That is how requests that arrive together compute their common prefix once.
        """
        if sequence.computed // self.block_size == sequence.published or not self._caching:
            return
        while sequence.published < min(sequence.computed, len(sequence.tokens)) // self.block_size:
            for i, (pool, _) in enumerate(self._tables):
                pool.publish(self._key(sequence, i, sequence.published), sequence.tables[i][sequence.published])
            sequence.published += 1

    def settle(self, sequences: Iterable[Sequence]) -> None:
        """Takes back what these sequences needed only for steps that have been launched."""
        if self.states:
            self.states.being_written.clear()
        for sequence in (one for one in sequences if one.is_running) if self.states or self._sliding else ():
            if self.states:
                self.states.settle(sequence)
            # It keeps the window of the boundary that it would restart from, if it were preempted.
            if (boundary := (sequence.computed - 1) // self.block_size) > sequence.settled:
                self._slide(sequence, boundary)

    def release(self, sequence: Sequence) -> None:
        """Takes back all that a sequence holds. What was published stays cached until it is evicted."""
        for pool, blocks in self._held_blocks(sequence):
            for block in reversed(blocks):  # a prefix outlives its continuations
                pool.release(block)
        if self.states and sequence.state:
            self.states.release(sequence)
        sequence.tables, sequence.room, sequence.computed, sequence.published = [], 0, 0, 0

    def _slide(self, sequence: Sequence, boundary: int) -> None:
        """Releases the blocks before the windows of a boundary.

        They are evicted first, unless a later prompt is likely to start just after them, or they are all there is.
        """
        self.publish(sequence)
        landmarks = sequence.shared_blocks, sequence.prompt_length // self.block_size
        for i in self._sliding:
            (pool, _), blocks = self._tables[i], sequence.tables[i]
            kept = [range(self._first(i, landmark - REWIND), landmark) for landmark in landmarks]
            for index in range(self._first(i, sequence.settled), self._first(i, boundary)):
                pool.release(blocks[index], keep=not self._whole or any(index in some for some in kept))
                blocks[index] = LEFT_BEHIND
        sequence.settled = boundary

    def _find_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """Returns how many blocks a waiting sequence can skip, and how many it has in common with earlier ones.

        Both stop short of any token whose logits it needs. To skip, it also needs the windows and the state there.
        """
        if self.is_outgrown(sequence):
            sequence.rope_offset, sequence.digests = self._short_context, []
        first_with_logits = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        shared = first_with_logits // self.block_size if self._caching else 0
        for i in self._whole:
            shared = next(self._uncached(sequence, i, range(shared)), shared)
        found = shared
        while found:
            windows = ((i, reversed(range(self._first(i, found), found))) for i in self._sliding)
            if self.states and self.states.key(sequence, found) not in self.states.pool.cached:
                found -= 1
            elif (gap := next((one for both in windows for one in self._uncached(sequence, *both)), None)) is not None:
                found = gap
            else:
                break
        return found, shared

    def _fits(self, sequence: Sequence, found: int, without: Iterable[Sequence] = ()) -> bool:
        """Tells whether there is room for a sequence that skips `found` blocks, if these others were released."""
        losses: defaultdict[BlockPool, Counter[int]] = defaultdict(Counter)
        for one in without:
            for pool, blocks in self._held_blocks(one):
                losses[pool].update(blocks)
            if self.states and one.state:
                losses[self.states.pool].update(one.state.held)
        needs: Counter[BlockPool] = Counter()
        for pool, keys, new in self._wants(sequence, found):
            prefix = (pool.cached[key] for key in keys)
            needs[pool] += new + sum(pool.holders[block] == losses[pool][block] for block in prefix)
        return all(
            count <= pool.available + sum(pool.holders[block] == lost for block, lost in losses[pool].items())
            for pool, count in needs.items()
        )

    def _wants(self, sequence: Sequence, found: int) -> Iterator[tuple[BlockPool, Iterable[object], int]]:
        """Yields what a sequence takes from a pool as it starts: the keys of cached blocks, and a count of new ones."""
        for i, (pool, _) in enumerate(self._tables):
            yield pool, self._prefix_keys(sequence, i, found), self._reach(i, found, sequence.length) - found
        if self.states:
            yield self.states.pool, [self.states.key(sequence, found)] if found else [], 1

    def _held_blocks(self, sequence: Sequence) -> Iterator[tuple[BlockPool, list[int]]]:
        for i in self._sliding + self._whole if sequence.is_running else ():
            yield self._tables[i][0], sequence.tables[i][self._first(i, sequence.settled) :]

    def _length_in(self, sequence: Sequence, blocks: int) -> int:
        """Returns the length that a sequence can reach in so many blocks, without outgrowing the short context."""
        length = blocks * self.block_size
        return length if sequence.rope_offset else min(length, self._short_context)

    def _first(self, table: int, boundary: int) -> int:
        return self._tables[table][1].first_needed(boundary, self.block_size)

    def _reach(self, table: int, boundary: int, length: int) -> int:
        """Returns how long a table is for a sequence of this length, whose next chunk starts after `boundary`."""
        return min(-(-length // self.block_size), self._first(table, boundary) + self._most_held[table])

    def _key(self, sequence: Sequence, table: int, index: int) -> tuple[int, bytes]:
        return table, block_digest(sequence, index, self.block_size)

    def _prefix_keys(self, sequence: Sequence, table: int, found: int) -> Iterator[tuple[int, bytes]]:
        return (self._key(sequence, table, index) for index in range(self._first(table, found), found))

    def _uncached(self, sequence: Sequence, table: int, indices: Iterable[int]) -> Iterator[int]:
        return (index for index in indices if self._key(sequence, table, index) not in self._tables[table][0].cached)
