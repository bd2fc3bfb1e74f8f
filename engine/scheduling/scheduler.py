"""Shares each step's token budget: live sequences before patient ones, and in each lane the running before the waiting.

There is no prefill or decode phase. Chunking, a cache hit, preemption and resuming all come down to computing a
sequence's tokens from `computed` on. The pool holds at least one whole context, so the oldest sequence always advances.
"""

from engine.scheduling.blocks import BlockPool
from engine.scheduling.lane import Lane
from engine.scheduling.sequence import Chunk, Sequence

PATIENT_SHARE = 1 / 8  # of the budget, in a step that live sequences are waiting on
PATIENCE = 32  # steps that pass patient sequences by before one of them counts as live


class Scheduler:
    def __init__(self, pool: BlockPool, *, token_budget: int, max_sequences: int) -> None:
        self.pool = pool
        self.preemptions = 0
        self._live, self._patient = Lane(), Lane()
        self._token_budget = token_budget
        self._max_sequences = max_sequences
        self._promoted: Sequence | None = None
        self._passed_by = 0

    @property
    def running(self) -> list[Sequence]:
        return self._live.running + self._patient.running

    @property
    def waiting(self) -> list[Sequence]:
        return [*self._live.waiting, *self._patient.waiting]

    def add(self, sequence: Sequence) -> None:
        self._lane(sequence).wait(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._lane(sequence).remove(sequence)
        self.pool.release(sequence)
        if sequence is self._promoted:
            self._promoted = None

    def schedule(self) -> list[Chunk]:
        """Plan a step, and count its tokens as computed. The step must then run, before any later one."""
        if self._passed_by >= PATIENCE and self._promoted is None:
            self._promote()
        chunks = self._serve(self._live, self._token_budget)
        left = self._token_budget - sum(chunk.rows for chunk in chunks)
        if any(not chunk.sequence.patient for chunk in chunks):
            left = min(left, max(1, int(self._token_budget * PATIENT_SHARE)))
        chunks += self._serve(self._patient, left)
        passed = (self._patient.running or self._patient.waiting) and not any(c.sequence.patient for c in chunks)
        self._passed_by = self._passed_by + 1 if passed else 0
        return chunks

    def record(self, sequence: Sequence, token: int) -> None:
        """Take in the oldest of the sequence's tokens in flight."""
        sequence.in_flight -= 1
        sequence.tokens.append(token)
        self.pool.publish(sequence)

    def _lane(self, sequence: Sequence) -> Lane:
        return self._patient if sequence.patient and sequence is not self._promoted else self._live

    def _promote(self) -> None:
        if self._patient.running:
            self._promoted = self._patient.running.pop(0)
            self._live.running.append(self._promoted)
        elif self._patient.waiting:
            self._promoted, _ = self._patient.waiting.popitem(last=False)
            self._live.wait(self._promoted, first=True)

    def _serve(self, lane: Lane, budget: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        place, running = 0, len(lane.running)
        # A lane that has just lost a sequence admits no one: it would only take back what it has freed.
        while budget > 0 and (place < len(lane.running) or (len(lane.running) == running and self._admit(lane))):
            running = max(running, len(lane.running))
            sequence = lane.running[place]
            place += 1
            if sequence.length == sequence.max_length:  # its last token is in flight
                continue
            end = max(min(sequence.length, sequence.computed + budget), sequence.unsplit)
            if self._make_room(sequence, end):
                budget -= end - sequence.computed
                chunks.append(self._advance(sequence, end))
        return chunks

    def _admit(self, lane: Lane) -> bool:
        if not lane.waiting or (lane is self._patient and self._live.waiting):
            return False
        sequence = next(iter(lane.waiting))
        while not (self._has_seat() and self.pool.start(sequence)):
            if lane is self._patient or not self._patient.running:
                return False
            self._preempt()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        lane.start(sequence)
        return True

    def _has_seat(self) -> bool:
        return len(self._live.running) + len(self._patient.running) < self._max_sequences

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Preempt others, and at worst this one."""
        while not self.pool.extend(sequence, length):
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        """The one that is served last, which therefore isn't in this step yet."""
        lane = self._patient if self._patient.running else self._live
        victim = lane.running.pop()
        self.pool.release(victim)
        lane.wait(victim, first=True)
        self.preemptions += 1
        return victim

    def _advance(self, sequence: Sequence, end: int) -> Chunk:
        chunk = Chunk(sequence, sequence.computed, end, samples=end == sequence.length)
        sequence.computed = end
        sequence.in_flight += chunk.samples
        self.pool.publish(sequence)
        return chunk
