"""Slots for recurrent states: one for each running sequence, and checkpoints in the others.

A state covers all the tokens before it, so a prefix can be reused only at a block boundary where a copy was kept. A
chunk writes at most one such checkpoint, which others can read from the next step on. Boundaries are counted in blocks.
"""

from engine.kernels.interface import NO_SLOT
from engine.scheduling.blocks import BlockPool
from engine.scheduling.digests import block_digest
from engine.scheduling.sequence import Sequence, StateSlots

REWRITTEN_TOKENS = 20  # at a prompt's end, which a template may leave out of the next turn, as with an opened thought
ROOMY = 2 / 3  # while so many of the slots aren't held, checkpoints are also kept between landmarks


class StateCache:
    """Lends state slots, and decides where checkpoints are kept.

    A sequence's landmarks are where others are likely to branch off: just before its prompt's end, and where it
    branched off an earlier one itself. Apart from those, each of its checkpoints supersedes the last.
    """

    def __init__(self, count: int, block_size: int, *, caching: bool) -> None:
        self.pool = BlockPool(count)
        self.being_written: set[bytes] = set()  # the keys of this step's checkpoints
        self._block_size = block_size
        self._caching = caching

    def key(self, sequence: Sequence, boundary: int) -> bytes:
        return block_digest(sequence, boundary - 1, self._block_size)

    def prompt_landmark(self, sequence: Sequence) -> int:
        """Returns the boundary from which a chat's next turn can start."""
        stable = max(sequence.prompt_length - REWRITTEN_TOKENS, 0) // self._block_size
        return stable or (sequence.prompt_length - 1) // self._block_size

    def start(self, sequence: Sequence, boundary: int) -> None:
        """Gives a sequence its slot, and lends it the checkpoint that it starts from."""
        source = self.pool.share(self.key(sequence, boundary)) if boundary else NO_SLOT
        branch = sequence.shared_blocks if sequence.shared_blocks > boundary + 1 else 0  # one block isn't worth a slot
        landmarks = sorted({branch, self.prompt_landmark(sequence)}) if self._caching else []
        sequence.state = StateSlots(self.pool.take(), source, landmarks)

    def chunk_end(self, sequence: Sequence, wanted: int) -> int:
        """Returns where the next chunk must end, so that it reaches no more than one landmark."""
        landmarks = self._landmarks(sequence, wanted)
        return landmarks[1] * self._block_size - 1 if len(landmarks) > 1 else wanted

    def plan_checkpoint(self, sequence: Sequence, end: int) -> None:
        """Gives the next chunk a slot for a checkpoint, if it reaches a boundary that is worth one."""
        state, pool, landmarks = sequence.state, self.pool, self._landmarks(sequence, end)
        assert state is not None
        boundary = landmarks[0] if landmarks else end // self._block_size
        position = boundary * self._block_size
        if self._caching and position > sequence.computed and pool.available > (0 if landmarks else ROOMY * pool.count):
            state.checkpoint, state.checkpoint_at = pool.take(), position
            if position <= len(sequence.tokens):
                self.being_written.add(self.key(sequence, boundary))

    def settle(self, sequence: Sequence) -> None:
        """Gives back the checkpoints that a sequence's last chunk read and wrote."""
        state = sequence.state
        assert state is not None
        if state.source not in (NO_SLOT, state.own):
            self.pool.release(state.source)
        if state.checkpoint != NO_SLOT:
            if state.checkpoint_at <= len(sequence.tokens):  # it may have ended before its last token was read
                boundary = state.checkpoint_at // self._block_size
                self.pool.reorder(state.latest, keep=False)
                self.pool.publish(key := self.key(sequence, boundary), state.checkpoint)
                state.latest = None if boundary in state.landmarks else key
            self.pool.release(state.checkpoint)
        state.source, state.checkpoint = state.own, NO_SLOT

    def release(self, sequence: Sequence) -> None:
        """Takes back a sequence's slots. Its checkpoints count as used now, since its next turn is yet to come."""
        self.settle(sequence)
        state, sequence.state = sequence.state, None
        assert state is not None
        self.pool.release(state.own)
        self.pool.reorder(state.latest, keep=True)
        for boundary in filter(None, reversed(state.landmarks)):
            self.pool.reorder(self.key(sequence, boundary), keep=True)

    def _landmarks(self, sequence: Sequence, end: int) -> list[int]:
        """Returns the landmarks that a sequence's next chunk reaches, if it ends at `end`."""
        assert sequence.state is not None
        return [one for one in sequence.state.landmarks if sequence.computed < one * self._block_size <= end]
