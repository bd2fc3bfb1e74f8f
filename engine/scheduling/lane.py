"""Sequences of one urgency, in the order in which they are served."""

from collections import OrderedDict
from itertools import takewhile

from engine.scheduling.sequence import Sequence

TURN = 16  # sequences of one group that start in a row while others wait


class Lane:
    def __init__(self) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._turn = ("", 0)  # the group that last started a sequence, and how many it has started in a row

    def wait(self, sequence: Sequence, *, first: bool = False) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not first)

    def start(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self.running.append(sequence)
        group = sequence.group
        started = self._turn[1] + 1 if group == self._turn[0] else 1
        self._turn = group, started % TURN
        if group and started == TURN:
            for waiter in list(takewhile(lambda waiter: waiter.group == group, self.waiting)):
                self.waiting.move_to_end(waiter)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
