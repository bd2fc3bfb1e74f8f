"""Seeded runs against a model of the device, in which each slot remembers the whole prefix that was written to it."""

import random
from collections import Counter

import pytest

from engine.kernels.interface import NO_SLOT
from engine.models.cache_spec import CacheSize, TableSpec
from engine.scheduling.cache import CacheManager
from engine.scheduling.scheduler import Scheduler
from tests.engine.scheduling.test_scheduler import SIZE, sequence

CONTEXT, GROUP = 56, 6
LAYOUTS = {  # each table's pool and whether it slides, and whether there are states
    "whole": ([(0, False)], False),
    "one pool": ([(0, True), (0, True), (0, False)], False),
    "two pools": ([(0, True), (1, False)], False),
    "only windows": ([(0, True)], False),
    "states": ([(0, False)], True),
    "windows and states": ([(0, False), (0, True)], True),
}


class Device:
    """Runs steps as the kernels would, and fails if a sequence reads anything but its own prefix."""

    def __init__(self, tables, short_context):
        self.tokens = {}  # of each unfinished sequence, with those in flight
        self._tables, self._short_context = tables, short_context or CONTEXT
        self._slots, self._states = {}, {}

    def run(self, chunks):
        for chunk in chunks:
            assert chunk.start < chunk.end == chunk.sequence.chunk_end(chunk.end)
            for table in range(len(self._tables)):
                self._slots.update(self._places(chunk.sequence, table, chunk.start, chunk.end))
        for chunk in chunks:
            for table, (_, window) in enumerate(self._tables):
                seen = self._places(chunk.sequence, table, max(chunk.start + 1 - (window or CONTEXT), 0), chunk.end)
                assert all(self._slots[place] == written for place, written in seen)
        self._run_states([chunk for chunk in chunks if chunk.sequence.state])

    def _run_states(self, chunks):
        users = Counter(slot for chunk in chunks for slot in chunk.sequence.state.held)
        for chunk in chunks:
            one, state = chunk.sequence, chunk.sequence.state
            assert self._states.get(state.source) == (self._prefix(one, chunk.start) if chunk.start else None)
            assert users[state.own] == 1
            self._states[state.own] = self._prefix(one, chunk.end)
            if state.checkpoint != NO_SLOT:
                assert users[state.checkpoint] == 1 and state.checkpoint not in (state.own, state.source)
                assert chunk.start < state.checkpoint_at <= chunk.end
                self._states[state.checkpoint] = self._prefix(one, state.checkpoint_at)

    def _prefix(self, one, length):
        is_long = len(self.tokens[one]) > self._short_context
        assert one.rope_offset == is_long * self._short_context
        return one.cache_salt, is_long, bytes(self.tokens[one][:length])

    def _places(self, one, table, start, stop):
        for i in range(start, stop):
            place = self._tables[table].pool, one.tables[table][i // SIZE], i % SIZE
            yield place, (table, self._prefix(one, i + 1))


def random_sequences(chooser, seed):
    stems, made = [[chooser.randrange(2) for _ in range(44)] for _ in range(2)], []
    for _ in range(16):
        own = [chooser.randrange(2) for _ in range(chooser.choice([0, 0, 14]))]
        prompt = chooser.choice(stems)[: chooser.randint(1, 44 - len(own))] + own
        made.append(one := sequence(prompt, chooser.randint(1, 12), chooser.choice("aab")))
        one.group, one.low_priority = "all", chooser.random() < seed % 3 / 3
        one.owner = chooser.choice("wxyz"[: 1 + seed // 3 % 4])
        if len(prompt) > 10 + GROUP and chooser.random() < 0.2:
            one.bidirectional = (((10, 10 + GROUP),),)
    return made


def check_holdings(cache, tables, sequences, chunk):
    """The pools have lent just what the sequences hold, which in a sliding table is about a window and a chunk."""
    held = [Counter() for _ in cache.pools]
    for one in sequences:
        for table, blocks in zip(tables, one.tables, strict=False):
            kept = blocks[table.first_needed(one.settled, SIZE) :]
            assert len(kept) * SIZE < (table.window or CONTEXT) + chunk + 3 * SIZE
            held[table.pool].update(kept)
    pools = list(cache.pools)
    if cache.states:
        pools.append(cache.states.pool)
        held.append(Counter(slot for one in sequences if one.state for slot in one.state.held))
    for pool, counts in zip(pools, held, strict=True):
        assert pool.holders == [counts[block] for block in range(pool.count)]
        assert pool.available == pool.count - len(counts)


def simulate(layout, seed):
    chooser, (kinds, has_states) = random.Random(seed), LAYOUTS[layout]
    budget, max_sequences, lag = chooser.randint(1, 30), chooser.randint(1, 6), chooser.randint(0, 1)
    tables = [TableSpec(pool, chooser.randint(1, 14) if slides else None) for pool, slides in kinds]
    blocks, caching, short_context = Counter(), chooser.random() < 0.8, chooser.choice([None, None, 30, 32])
    for table in tables:
        blocks[table.pool] += table.most_held(CONTEXT, budget + GROUP, SIZE) + chooser.choice([0, 0, 3, 20])
    size = CacheSize(tuple(blocks.values()), has_states * (max_sequences + caching * chooser.choice([1, 4, 20])))
    cache = CacheManager(
        size, SIZE, tables=tables, longest_chunk=budget + GROUP, short_context=short_context, caching=caching
    )
    scheduler = Scheduler(cache, token_budget=budget, max_sequences=max_sequences)
    device, sequences = Device(tables, short_context), random_sequences(chooser, seed)
    arriving, truth, unread, steps = list(sequences), device.tokens, [], 0

    def end(one):
        scheduler.remove(one)
        del truth[one]

    while arriving or truth:
        while arriving and chooser.random() < 0.4:
            scheduler.add(new := arriving.pop())
            truth[new] = list(new.tokens)
        if truth and chooser.random() < 0.03:
            end(chooser.choice(list(truth)))
        chunks = scheduler.schedule()
        assert chunks or any(unread) or not truth
        assert sum(chunk.rows for chunk in chunks) <= budget + GROUP * any(one.bidirectional for one in truth)
        assert len(scheduler.running) <= max_sequences
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        assert (steps := steps + 1) < 10_000, "it makes no progress"
        check_holdings(cache, tables, truth, budget + GROUP)
        device.run(chunks)
        unread.append([chunk.sequence for chunk in chunks if chunk.samples])
        for one in unread[-1]:
            assert one.computed == len(truth[one]) < one.max_length
            truth[one].append(chooser.randrange(2))
        for one in unread.pop(0) if len(unread) > lag else []:
            if one in truth:
                scheduler.record(one, truth[one][len(one.tokens)])
                if len(one.tokens) == one.max_length:
                    end(one)
    check_holdings(cache, tables, [], 0)
    return scheduler.preemptions, sum(one.cached_tokens or 0 for one in sequences)


@pytest.mark.parametrize(
    "seeds", [range(36), pytest.param(range(36, 600), marks=pytest.mark.long)], ids=["some", "many"]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_sequence_reads_exactly_its_own_prefix_and_ends_and_nothing_leaks(layout, seeds):
    preemptions, cached = map(sum, zip(*(simulate(layout, seed) for seed in seeds), strict=True))
    assert preemptions > len(seeds) and cached > 10 * len(seeds)
