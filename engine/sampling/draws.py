"""Each row's sampling settings. The noise comes from (seed, choice, position), never from a shared generator."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from engine.kernels.interface import Draw
from engine.scheduling.sequence import Sequence

COLDEST = 1e-5  # a lower temperature is greedy
NOISE_BYTES = 3  # as many bits as a float32 holds

_SETTINGS = struct.Struct("=4fx")  # a `Draw` but for its noise, whose bytes then make a big-endian 32-bit number
_POSITION = struct.Struct("<q")


class Draws:
    """Makes each step's `Draw`s, and keeps the part of them that stays the same for a sequence."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._kept: dict[Sequence, tuple[bytes, hashlib.blake2b | None]] = {}

    def of(self, sequences: list[Sequence]) -> NDArray[np.float32]:
        """Returns a row for each sequence: its sampling settings, and the noise for its next token."""
        packed = bytearray()
        for sequence in sequences:
            settings, seeded = self._kept.get(sequence.origin or sequence) or self._keep(sequence.origin or sequence)
            packed += settings
            if seeded:
                noise = seeded.copy()
                noise.update(_POSITION.pack(sequence.length))
                packed += noise.digest()
        draws = np.frombuffer(packed, np.float32).reshape(-1, len(Draw._fields))
        draws[:, -1] = draws[:, -1].view(">u4") / 256**NOISE_BYTES
        return draws

    def free(self, sequence: Sequence) -> None:
        self._kept.pop(sequence, None)

    def _keep(self, sequence: Sequence) -> tuple[bytes, hashlib.blake2b | None]:
        """Returns a sequence's packed settings, and unless it is greedy, a hash that lacks only the position."""
        params = sequence.params
        assert params.temperature is not None and params.top_p is not None and params.top_k is not None
        if params.temperature < COLDEST:
            self._kept[sequence] = _SETTINGS.pack(0, 0, 0, 1) + bytes(NOISE_BYTES), None
        else:
            top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
            seeded = hashlib.blake2b(struct.pack("<2q", params.seed, sequence.index), digest_size=NOISE_BYTES)
            self._kept[sequence] = _SETTINGS.pack(params.temperature, params.min_p or 0, top_k, params.top_p), seeded
        return self._kept[sequence]
