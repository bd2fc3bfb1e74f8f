"""Shares each step's token budget: running sequences first, oldest first, then those that wait.

There is no prefill or decode phase. Chunking, a cache hit, preemption and resuming all come down to computing a
sequence's tokens from `computed` on. The pool holds at least one whole context, so the oldest sequence always advances.
"""

from collections import OrderedDict
from itertools import takewhile

from engine.scheduling.blocks import BlockPool
from engine.scheduling.sequence import Chunk, Sequence

TURN = 16  # sequences of one group that start in a row while others wait


class Scheduler:
    def __init__(self, pool: BlockPool, *, token_budget: int, max_sequences: int) -> None:
        self.pool = pool
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = 0
        self._token_budget = token_budget
        self._max_sequences = max_sequences
        self._turn = ("", 0)  # the group that last started a sequence, and how many it has started in a row

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self.pool.release(sequence)

    def schedule(self) -> list[Chunk]:
        """Plan a step, and count its tokens as computed. The step must then run, before any later one."""
        chunks: list[Chunk] = []
        budget, preemptions, place = self._token_budget, self.preemptions, 0
        # A step that had to preempt admits no one: it would only take back what it has just freed.
        while budget and (place < len(self.running) or (preemptions == self.preemptions and self._admit())):
            sequence = self.running[place]
            place += 1
            if sequence.length == sequence.max_length:  # its last token is in flight
                continue
            end = min(sequence.length, sequence.computed + budget)
            if self._make_room(sequence, end):
                budget -= end - sequence.computed
                chunks.append(self._advance(sequence, end))
        return chunks

    def record(self, sequence: Sequence, token: int) -> None:
        """Take in the oldest of the sequence's tokens in flight."""
        sequence.in_flight -= 1
        sequence.tokens.append(token)
        self.pool.publish(sequence)

    def _admit(self) -> bool:
        sequence = next(iter(self.waiting), None)
        if sequence is None or len(self.running) == self._max_sequences or not self.pool.start(sequence):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        del self.waiting[sequence]
        self.running.append(sequence)
        self._take_turns(sequence.group)
        return True

    def _take_turns(self, group: str) -> None:
        started = self._turn[1] + 1 if group == self._turn[0] else 1
        self._turn = group, started % TURN
        if group and started == TURN:
            for sequence in list(takewhile(lambda waiter: waiter.group == group, self.waiting)):
                self.waiting.move_to_end(sequence)

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Preempt the youngest sequences, none of which is in this step yet, and at worst this one."""
        while not self.pool.extend(sequence, length):
            victim = self.running.pop()
            self.pool.release(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _advance(self, sequence: Sequence, end: int) -> Chunk:
        chunk = Chunk(sequence, sequence.computed, end, samples=end == sequence.length)
        sequence.computed = end
        sequence.in_flight += chunk.samples
        self.pool.publish(sequence)
        return chunk
