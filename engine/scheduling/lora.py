"""Shares the slots for LoRA adapters. The scheduler itself only sees sequences whose adapter is loaded.

An adapter that finds every slot in use closes one to new sequences, and takes it when those that it has have ended. If
that takes past its deadline, they are preempted, and wait for a slot in their turn. Time is counted in steps.
"""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from engine.types.errors import LoadError
from engine.types.lora import LoraAdapter

PATIENCE = 128  # steps that a sequence waits before it preempts, and as many more for each slot that its owner uses
LOW_PRIORITY_PATIENCE = 512  # on top of that
TURN = 32  # steps in which an adapter's sequences get a token before they can be preempted
COPYING_SECONDS = 0.02  # of a step, for copying an adapter into its slot
IDLE_SECONDS = 0.005  # that a step with nothing to run waits for an adapter's files


class LoraStore(Protocol):
    """The slots on a device."""

    count: int
    rank: int  # the highest that they hold

    def read(self, adapter: LoraAdapter) -> "futures.Future[Any]":
        """Starts to read an adapter's files. The result may be a `LoadError`."""

    def grow(self, rank: int) -> None:
        """Replaces the slots with empty ones that hold this rank. After a `LoadError` the old ones may be gone."""

    def install(self, slot: int, adapter: LoraAdapter, weights: Any) -> Iterator[None]:
        """Copies what was read into a slot, a piece at a time."""


@dataclass(eq=False)
class LoadedAdapter:
    """An adapter in a slot, with its sequences that the scheduler has."""

    slot: int
    sequences: dict[Sequence, None] = field(default_factory=dict)
    steps: int = 0  # that have given one of them a token

    @property
    def is_low_priority(self) -> bool:
        return all(one.low_priority for one in self.sequences)


@dataclass(eq=False)
class IncomingAdapter:
    """The adapter that is loaded next: first read, then given a slot, and then copied."""

    adapter: LoraAdapter
    weights: "futures.Future[Any]"
    slot: int = 0
    copying: Iterator[None] | None = None


class LoraScheduler:
    """Passes sequences on to the scheduler, those with an adapter once it is in a slot."""

    def __init__(self, scheduler: Scheduler, store: LoraStore | None) -> None:
        self.waiting: dict[Sequence, int] = {}  # and since when
        self.loads = 0
        self._scheduler, self._store = scheduler, store
        self._loaded: dict[str, LoadedAdapter] = {}  # by digest, the least recently used first
        self._incoming: IncomingAdapter | None = None
        self._closed: str | None = None  # the digest of the one that takes no new sequences
        self._clock = 0

    def add(self, sequence: Sequence) -> None:
        if sequence.lora is None:
            self._scheduler.add(sequence)
        elif (digest := sequence.lora.digest) in self._loaded and digest != self._closed:
            self._loaded[digest] = loaded = self._loaded.pop(digest)
            loaded.sequences[sequence] = None
            self._scheduler.add(sequence)
        else:
            self.waiting[sequence] = self._clock

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence that has ended."""
        if self.waiting.pop(sequence, None) is None:
            self._scheduler.remove(sequence)
            if sequence.lora:
                del self._loaded[sequence.lora.digest].sequences[sequence]

    def advance(self) -> dict[Sequence, str]:
        """Does a step's share of loading. Returns the sequences whose adapter can't be loaded, which must be ended."""
        if not (self._loaded or self.waiting or self._incoming):
            return {}
        self._clock += 1
        sampled = (chunk.sequence.lora for chunk in self._scheduler.last_chunks if chunk.samples)
        for digest in {one.digest for one in sampled if one} & self._loaded.keys():
            self._loaded[digest].steps += 1
        deadline = time.monotonic() + COPYING_SECONDS
        try:
            while self._load_next(deadline):
                pass
        except LoadError as error:
            assert self._incoming is not None
            failed, self._incoming = self._incoming.adapter.digest, None
            return {
                one: f"The LoRA adapter {one.lora.name} can't be loaded. {error}"
                for one in self.waiting
                if one.lora and one.lora.digest == failed
            }
        return {}

    def _load_next(self, deadline: float) -> bool:
        """Takes the next adapter as far as it can go now, and returns whether it is loaded."""
        if not ((self._incoming and self._incoming.copying) or self._start_copying()):
            return False
        assert self._incoming and self._incoming.copying
        for _ in self._incoming.copying:
            if time.monotonic() > deadline:
                return False
        digest = self._incoming.adapter.digest
        self._loaded[digest], self._incoming = LoadedAdapter(self._incoming.slot), None
        self.loads += 1
        self._release(digest)
        return True

    def _start_copying(self) -> bool:
        """Reads the adapter with the earliest deadline, and finds it a slot. Returns whether both are done."""
        deadlines = self._deadlines()
        first = min(deadlines, key=deadlines.__getitem__, default=None)
        adapter = first.lora if first else None
        if self._incoming and (adapter is None or adapter.digest != self._incoming.adapter.digest):
            self._incoming.weights.cancel()
            self._incoming = None
        if self._incoming is None:
            self._reopen()
        if first is None or adapter is None:
            return False
        assert self._store is not None
        self._incoming = incoming = self._incoming or IncomingAdapter(adapter, self._store.read(adapter))
        if not futures.wait([incoming.weights], 0 if self._scheduler.last_chunks else IDLE_SECONDS).done:
            return False
        weights = incoming.weights.result()
        if adapter.rank > self._store.rank:
            self._grow(self._store, adapter.rank)
        if (slot := self._free_slot(self._store.count, first, deadlines[first])) is None:
            return False
        incoming.slot, incoming.copying = slot, self._store.install(slot, adapter, weights)
        self._reopen()
        return True

    def _deadlines(self) -> dict[Sequence, int]:
        """Returns the step at which each sequence whose adapter isn't loaded may preempt."""
        if not self.waiting:
            return {}
        used = self._slots_by_owner()
        return {
            one: since + PATIENCE * (1 + used[one.owner]) + LOW_PRIORITY_PATIENCE * one.low_priority
            for one, since in self.waiting.items()
            if one.lora and one.lora.digest not in self._loaded
        }

    def _slots_by_owner(self) -> Counter[str]:
        return Counter(owner for one in self._loaded.values() for owner in {each.owner for each in one.sequences})

    def _grow(self, store: LoraStore, rank: int) -> None:
        old = store.rank
        try:
            store.grow(rank)
        finally:
            if store.rank != old:
                for digest in list(self._loaded):
                    self._unload(digest)

    def _free_slot(self, count: int, waiter: Sequence, deadline: int) -> int | None:
        """Returns an empty slot, or one that it has emptied. Otherwise it closes one, and returns None."""
        if empty := set(range(count)) - {one.slot for one in self._loaded.values()}:
            return min(empty)
        if idle := next((digest for digest, one in self._loaded.items() if not one.sequences), None):
            return self._unload(idle)
        digest = self._closed or self._easiest_to_empty()
        victim = self._loaded[digest]
        if waiter.low_priority and not victim.is_low_priority and self._clock < deadline - PATIENCE:
            return None
        self._closed = digest
        is_due = self._clock >= deadline or (victim.is_low_priority and not waiter.low_priority)
        return self._unload(digest) if is_due and victim.steps >= TURN else None

    def _easiest_to_empty(self) -> str:
        """Chooses an adapter: of low priority, then of the owners that use the most slots, then the nearest its end."""
        used = self._slots_by_owner()

        def cost(digest: str) -> tuple[bool, int, int]:
            loaded = self._loaded[digest]
            tokens_left = max(one.max_length - one.length for one in loaded.sequences)
            return not loaded.is_low_priority, -min(used[one.owner] for one in loaded.sequences), tokens_left

        return min(self._loaded, key=cost)

    def _unload(self, digest: str) -> int:
        """Preempts an adapter's sequences, and returns its slot."""
        loaded = self._loaded.pop(digest)
        for sequence in loaded.sequences:
            self._scheduler.preemptions += sequence.computed > 0
            self._scheduler.remove(sequence)
            self.waiting[sequence] = self._clock
        if digest == self._closed:
            self._closed = None
        return loaded.slot

    def _reopen(self) -> None:
        digest, self._closed = self._closed, None
        if digest:
            self._release(digest)

    def _release(self, digest: str) -> None:
        """Passes on the sequences that wait for an adapter which is loaded."""
        for sequence in [one for one in self.waiting if one.lora and one.lora.digest == digest]:
            del self.waiting[sequence]
            self.add(sequence)
