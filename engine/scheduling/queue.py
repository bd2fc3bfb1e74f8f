"""The queues of running and waiting sequences, and the rules by which owners share sequence slots and blocks."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

from engine.scheduling.sequence import Sequence

TURN = 16  # sequences of one group that start in a row while others wait
MAX_LEAD = 2048  # tokens by which one owner can be ahead of another, so that none saves up a claim to the whole engine


class WaitingLine:
    """Sequences in the order in which they start: by priority, lowest first, and then by arrival."""

    def __init__(self) -> None:
        self._levels: dict[float, OrderedDict[Sequence, None]] = {}  # by priority; none is empty
        self._level_of: dict[Sequence, float] = {}

    def __len__(self) -> int:
        return len(self._level_of)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._level_of

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for level in sorted(self._levels) for sequence in self._levels[level])

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        """Queues a sequence behind those of its priority, or ahead of all if it is `first`."""
        self._level_of[sequence] = level = -math.inf if first else sequence.priority
        equals = self._levels.setdefault(level, OrderedDict())
        equals[sequence] = None
        equals.move_to_end(sequence, last=not first)

    def remove(self, sequence: Sequence) -> None:
        level = self._level_of.pop(sequence)
        del self._levels[level][sequence]
        if not self._levels[level]:
            del self._levels[level]


class OwnerQueue:
    """One owner's sequences, in the order in which they are served."""

    def __init__(self, served: int) -> None:
        self.served = served  # tokens computed for it, of prompts and answers alike: a virtual token counter
        self.running: list[Sequence] = []  # oldest first
        self.waiting = WaitingLine()
        self._turn = ("", 0)  # the group that last started a sequence, and how many it has started in a row

    @property
    def next(self) -> Sequence:
        return next(iter(self.waiting))

    def wait(self, sequence: Sequence, *, first: bool = False) -> None:
        """Queues a sequence by its priority, or at the front if it is `first`, as a preempted one is."""
        self.waiting.add(sequence, first=first)

    def start(self, sequence: Sequence) -> None:
        """Moves a sequence from waiting to running. A group that has had its turn goes behind its equals."""
        self.waiting.remove(sequence)
        self.running.append(sequence)
        group = sequence.group
        started = self._turn[1] + 1 if group == self._turn[0] else 1
        self._turn = group, started % TURN
        if group and started == TURN:
            for waiter in list(takewhile(lambda waiter: waiter.group == group, self.waiting)):
                self.waiting.remove(waiter)
                self.waiting.add(waiter)


class FairQueue:
    """The sequences of one priority tier, normal or low, in a queue for each owner that has any."""

    def __init__(self) -> None:
        self.queues: dict[str, OwnerQueue] = {}

    @property
    def running(self) -> list[Sequence]:
        return [sequence for queue in self.queues.values() for sequence in queue.running]

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for queue in self.queues.values() for sequence in queue.waiting]

    @property
    def used_slots(self) -> int:
        return sum(len(queue.running) for queue in self.queues.values())

    @property
    def has_waiting(self) -> bool:
        return any(queue.waiting for queue in self.queues.values())

    def queue_of(self, sequence: Sequence) -> OwnerQueue:
        """Returns its owner's queue. A new one starts level with the least served, since being idle earns nothing."""
        if sequence.owner not in self.queues:
            self.queues[sequence.owner] = OwnerQueue(min((queue.served for queue in self.queues.values()), default=0))
        return self.queues[sequence.owner]

    def remove(self, sequence: Sequence) -> None:
        queue = self.queues[sequence.owner]
        if sequence in queue.waiting:
            queue.waiting.remove(sequence)
        else:
            queue.running.remove(sequence)
        if not queue.waiting and not queue.running:
            del self.queues[sequence.owner]

    def least_served_first(self) -> list[OwnerQueue]:
        """Returns the queues in the order of their claim to this step, and leaves none over `MAX_LEAD` behind."""
        floor = max((queue.served for queue in self.queues.values()), default=0) - MAX_LEAD
        for queue in self.queues.values():
            queue.served = max(queue.served, floor)
        return sorted(self.queues.values(), key=lambda queue: (queue.served, len(queue.running)))

    def youngest(self) -> list[Sequence]:
        """Returns the last sequence to have started, of each owner that has the most running."""
        most = max(len(queue.running) for queue in self.queues.values())
        return [queue.running[-1] for queue in self.queues.values() if len(queue.running) == most]

    def preemptible(self, queue: OwnerQueue, keep: int) -> list[Sequence]:
        """Returns what a queue may preempt, in order: all but `keep` sequences of each owner that is served as much."""
        others = [other for other in self.queues.values() if other is not queue and other.served >= queue.served]
        spare = [(place, other.served, one) for other in others for place, one in enumerate(other.running[keep:])]
        return [one for *_, one in sorted(spare, key=lambda entry: entry[:2], reverse=True)]
