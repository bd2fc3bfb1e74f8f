"""Shares each step's token budget: normal priority before low, and the least served owner first.

There is no prefill or decode phase. Chunking, a cache hit, preemption and resuming all come down to computing a
sequence's tokens from `computed` on. The cache holds at least one whole context, so some sequence always advances.
Running sequences get the blocks for their next chunks before any is scheduled, so none is preempted once in a step.
"""

from engine.scheduling.cache import CacheManager
from engine.scheduling.queue import FairQueue, OwnerQueue
from engine.scheduling.sequence import Chunk, Sequence

LOW_PRIORITY_SHARE = 1 / 8  # of the budget, in a step that normal-priority sequences are waiting on
MAX_PASSED_OVER = 32  # steps that pass low-priority sequences by before one of them gets normal priority
SLICE = 32  # tokens that a sequence gets to generate when it has taken an owner's last slot
SLICE_SHARE = 1 / 8  # of its length, on top, so that recomputing it stays the smaller part of the work


class Scheduler:
    """Decides which sequences run in each step, and preempts some when slots or KV blocks run out."""

    def __init__(self, cache: CacheManager, *, token_budget: int, max_sequences: int) -> None:
        self.cache = cache
        self.preemptions = 0
        self.last_chunks: list[Chunk] = []
        self._normal_priority, self._low_priority = FairQueue(), FairQueue()
        self._token_budget = token_budget
        self._max_sequences = max_sequences
        self._promoted: Sequence | None = None
        self._passed_by = 0
        self._sliced: Sequence | None = None  # the one that has a time slice
        self._slice_end = 0.0  # its length by then

    @property
    def running(self) -> list[Sequence]:
        return self._normal_priority.running + self._low_priority.running

    @property
    def waiting(self) -> list[Sequence]:
        return self._normal_priority.waiting + self._low_priority.waiting

    def add(self, sequence: Sequence) -> None:
        self._tier(sequence).queue_of(sequence).wait(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence that has ended, and releases its blocks."""
        self._tier(sequence).remove(sequence)
        self._release(sequence)
        if sequence is self._promoted:
            self._promoted = None

    def schedule(self) -> list[Chunk]:
        """Plans a step, and counts its tokens as computed. The step must then run, before any later one."""
        self.cache.settle(chunk.sequence for chunk in self.last_chunks)
        if self._passed_by >= MAX_PASSED_OVER and self._promoted is None and self._low_priority.queues:
            self._promote()
        for sequence in self.running:
            if sequence.length > sequence.room:
                self._grow(sequence)
        chunks = self._share(self._normal_priority, self._token_budget)
        if self._low_priority.queues:
            chunks += self._share(self._low_priority, self._left_beside(chunks))
        passed = self._low_priority.queues and not any(chunk.sequence.low_priority for chunk in chunks)
        self._passed_by = self._passed_by + 1 if passed else 0
        self.last_chunks = chunks
        return chunks

    def record(self, sequence: Sequence, token: int) -> None:
        """Appends the oldest of the sequence's tokens in flight, now that its id is known."""
        sequence.in_flight -= 1
        sequence.tokens.append(token)
        self.cache.publish(sequence)

    def _tier(self, sequence: Sequence) -> FairQueue:
        return self._low_priority if sequence.low_priority and sequence is not self._promoted else self._normal_priority

    def _left_beside(self, chunks: list[Chunk]) -> int:
        """Returns the budget that the normal tier's chunks leave to the low one."""
        left = self._token_budget - sum(chunk.rows for chunk in chunks)
        if any(not chunk.sequence.low_priority for chunk in chunks):
            return min(left, max(1, int(self._token_budget * LOW_PRIORITY_SHARE)))
        return left

    def _promote(self) -> None:
        """Gives the oldest sequence of the least served low-priority owner normal priority, until it ends."""
        queue = self._low_priority.least_served_first()[0]
        self._promoted = sequence = queue.running[0] if queue.running else queue.next
        queue.served += sequence.length  # so that the next one is another owner's
        self._low_priority.remove(sequence)
        if sequence.is_running:
            self._normal_priority.queue_of(sequence).running.append(sequence)
        else:
            self._normal_priority.queue_of(sequence).wait(sequence, first=True)

    def _grow(self, sequence: Sequence) -> None:
        """Preempts until a running sequence has a block for its next token.

        Among equals it is preempted itself, unless it has the time slice.
        """
        if sequence.is_running and not sequence.is_ending and self.cache.is_outgrown(sequence):
            self._preempt(sequence)
        while sequence.is_running and not sequence.is_ending and not self.cache.extend(sequence, sequence.length):
            equals = (self._low_priority if self._low_priority.used_slots else self._normal_priority).youngest()
            self._preempt(min(equals, key=lambda one: (one is self._sliced, one is not sequence)))

    def _share(self, tier: FairQueue, budget: int) -> list[Chunk]:
        """Shares a budget among a tier's owners, by serving each in turn.

        Each owner not yet served has one token reserved for each of its running sequences, up to an equal share.
        """
        if budget <= 0:
            return []
        queues, chunks = tier.least_served_first(), []
        if len(queues) > 1:
            self._rebalance(tier, queues)
        kept = [min(len(queue.running), budget // len(queues)) for queue in queues]
        budget -= sum(kept)
        for queue, own in zip(queues, kept, strict=True):
            served = queue.served
            chunks += self._serve(tier, queue, budget + own)
            budget += own - (queue.served - served)
        return chunks

    def _serve(self, tier: FairQueue, queue: OwnerQueue, budget: int) -> list[Chunk]:
        """Spends a budget on one owner's running sequences, oldest first, and then on those that it can start."""
        chunks: list[Chunk] = []
        place = 0
        while budget > 0 and (place < len(queue.running) or self._admit(tier, queue)):
            sequence = queue.running[place]
            place += 1
            if chunk := self._advance(sequence, budget):
                budget -= chunk.end - chunk.start
                queue.served += chunk.end - chunk.start
                chunks.append(chunk)
        return chunks

    def _admit(self, tier: FairQueue, queue: OwnerQueue) -> bool:
        """Starts the queue's next sequence if there is room. At normal priority, it preempts low-priority ones."""
        if not queue.waiting or (tier is self._low_priority and self._normal_priority.has_waiting):
            return False
        if self.cache.should_wait(queue.next):
            return False
        while not self._start(queue):
            if tier is self._low_priority or not self._low_priority.used_slots:
                return False
            self._preempt(self._low_priority.youngest()[0])
        return True

    def _rebalance(self, tier: FairQueue, queues: list[OwnerQueue]) -> None:
        """Starts one sequence that has no room, by preempting owners that have more running than its own then would.

        An owner with nothing running may even take the others' last slots, for a time slice, one owner at a time.
        """
        if self._normal_priority.has_waiting if tier is self._low_priority else self._low_priority.used_slots:
            return
        if self._sliced and self._sliced.length >= self._slice_end:
            self._sliced = None
        for queue in queues:
            if not queue.waiting or any(one.computed < one.length - 1 for one in queue.running):
                continue  # its next may share the prompt that is being read
            sequence, may_slice = queue.next, not queue.running and not self._sliced
            victims = tier.preemptible(queue, keep=0 if may_slice else len(queue.running) + 1)
            if victims and not self._has_room(sequence, []) and self._has_room(sequence, victims):
                for victim in victims:
                    self._preempt(victim)
                    if not tier.queue_of(victim).running:
                        self._sliced, self._slice_end = sequence, sequence.length * (1 + SLICE_SHARE) + SLICE
                    if self._start(queue):
                        return

    def _has_room(self, sequence: Sequence, without: list[Sequence]) -> bool:
        return self._free_slots + len(without) > 0 and self.cache.would_fit(sequence, without)

    @property
    def _free_slots(self) -> int:
        return self._max_sequences - self._normal_priority.used_slots - self._low_priority.used_slots

    def _start(self, queue: OwnerQueue) -> bool:
        """Starts the queue's next sequence if a slot and its blocks are free, and returns whether it did."""
        if not self._free_slots or not self.cache.start(sequence := queue.next):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            sequence.cacheable_tokens = self.cache.cacheable(sequence)
        # Without a slice to make up for lost work, another owner's next request could undo it again, for ever.
        lost = sequence.reached - sequence.computed
        if lost >= self.cache.block_size and not queue.running and not self._sliced:
            self._sliced, self._slice_end = sequence, sequence.length + lost * SLICE_SHARE
        queue.start(sequence)
        return True

    def _preempt(self, victim: Sequence) -> None:
        """Releases a running sequence's blocks, and puts it at the front of its owner's queue."""
        queue = self._tier(victim).queue_of(victim)
        queue.running.remove(victim)
        queue.wait(victim, first=True)
        victim.reached = victim.computed
        self._release(victim)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        if sequence is self._sliced:
            self._sliced = None

    def _advance(self, sequence: Sequence, budget: int) -> Chunk | None:
        """Returns a sequence's next chunk, and counts it as computed. It has none once its last token is in flight."""
        start, length = sequence.computed, sequence.length
        if length == sequence.max_length:
            return None
        sequence.computed = end = self.cache.plan_chunk(
            sequence, length if length - start <= budget else start + budget
        )
        if samples := end == length:
            sequence.in_flight += 1
        self.cache.publish(sequence)
        return Chunk(sequence, start, end, samples)
