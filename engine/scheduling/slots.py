"""Numbered places for what a device keeps of each sequence between steps, and can rebuild from the sequence."""

from collections.abc import Container

from engine.scheduling.sequence import Sequence


class SequenceSlots:
    """Lends so many slots, which must be enough for the sequences of any one step.

    A sequence keeps its slot until it ends, or until another needs it while it is not in the step.
    """

    def __init__(self, count: int) -> None:
        self.held: dict[Sequence, int] = {}
        self._all = frozenset(range(count))

    def take(self, sequence: Sequence, in_step: Container[Sequence]) -> int:
        """Gives a sequence a slot. If none is free it takes another's, a preempted sequence's if it can."""
        if len(self.held) == len(self._all):
            del self.held[min((one for one in self.held if one not in in_step), key=lambda one: one.is_running)]
        self.held[sequence] = slot = min(self._all.difference(self.held.values()))
        return slot

    def free(self, sequence: Sequence) -> None:
        self.held.pop(sequence, None)
